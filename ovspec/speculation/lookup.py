"""The lookup drafter: what followed the longest earlier match of the text's end, and how often that is right."""

from collections.abc import Sequence
from typing import NamedTuple

from ovspec.speculation.hit_rates import HitRates

_LENGTH_CLASSES = (0, 1, 2, 3, 4, 5, 5, 6, 6, 6, 7, 7, 7, 7, 7, 7, 8)


class Match(NamedTuple):
    state: int
    length: int


class SuffixAutomaton:
    """Every substring of a growing text, in amortised constant time for each token."""

    def __init__(self) -> None:
        self.size = 0
        self._next: list[dict[int, int]] = [{}]
        self._link, self._longest = [-1], [0]
        self._last = 0

    def append(self, token: int) -> None:
        following, link, longest = self._next, self._link, self._longest
        state, new = self._last, len(link)
        following.append({})
        link.append(0)
        longest.append(longest[state] + 1)
        while state >= 0 and token not in following[state]:
            following[state][token] = new
            state = link[state]
        if state >= 0:
            link[new] = old = following[state].pop(token)
            following[state][token] = old  # last in its dict, as the most recent continuation
            if longest[old] != longest[state] + 1:
                clone = len(link)
                following.append(following[old].copy())
                link.append(link[old])
                longest.append(longest[state] + 1)
                link[new] = link[old] = clone
                while state >= 0 and following[state].get(token) == old:
                    following[state][token] = clone
                    state = link[state]
        self._last, self.size = new, self.size + 1

    def match(self) -> Match:
        """The longest end of the text that also occurs earlier in it."""
        return self._continued(self._last, self.size)

    def after(self, match: Match, token: int) -> Match:
        """The match once `token` has been drafted."""
        state, length = match
        while state and token not in self._next[state]:
            state = self._link[state]
            length = self._longest[state]
        return self._continued(self._next[state][token], length + 1) if token in self._next[state] else Match(0, 0)

    def _continued(self, state: int, length: int) -> Match:
        while state and not self._next[state]:
            state = self._link[state]
            length = self._longest[state]
        return Match(state, length)

    def continuations(self, match: Match) -> dict[int, int]:
        return self._next[match.state]


class Lookup:
    """One sequence's index. It scores its own guess at every token, verified or not, so it always knows its odds."""

    def __init__(self, everywhere: HitRates) -> None:
        self.automaton = SuffixAutomaton()
        self._everywhere, self._here = everywhere, HitRates(memory=24, prior_weight=5)

    def catch_up(self, tokens: Sequence[int], prompt_length: int) -> Match:
        automaton = self.automaton
        for position in range(automaton.size, len(tokens)):
            if position >= prompt_length and (match := automaton.match()).length:
                token, kind = self._guess(match)
                self._everywhere.record(kind, token == tokens[position])
                self._here.record(kind, token == tokens[position])
            automaton.append(tokens[position])
        return automaton.match()

    def hint(self, match: Match) -> tuple[int, float] | None:
        """The next token, and the chance that it is right."""
        if not match.length:
            return None
        token, kind = self._guess(match)
        prior = min(match.length, 16) / (min(match.length, 16) + (5 if kind[1] else 3))
        return token, self._here.rate(kind, self._everywhere.rate(kind, prior))

    def _guess(self, match: Match) -> tuple[int, tuple[int, bool]]:
        choices = self.automaton.continuations(match)
        return next(reversed(choices)), (_LENGTH_CLASSES[min(match.length, 16)], len(choices) > 1)
