"""An index of every substring of a growing text, built in amortised constant time for each token."""

import copy
from typing import NamedTuple


class Match(NamedTuple):
    """An end of some text that also occurs in the indexed one, with a token after it."""

    state: int
    length: int


NO_MATCH = Match(0, 0)


class _Borrowed(dict[int, dict[int, int]]):
    """Stands for another automaton's list of transitions. A state's are copied when they are first used."""

    def __init__(self, original: "list[dict[int, int]] | _Borrowed", size: int) -> None:
        self._original = original
        self._size = size

    def __missing__(self, state: int) -> dict[int, int]:
        self[state] = self._original[state].copy()
        return self[state]

    def append(self, following: dict[int, int]) -> None:
        self[self._size] = following
        self._size += 1


class SuffixAutomaton:
    """A state stands for the substrings that end in the same places. Its link leads to the next shorter ones."""

    def __init__(self) -> None:
        self.size = 0
        self._next: list[dict[int, int]] | _Borrowed = [{}]
        self._links = [-1]
        self._longest = [0]
        self._last = 0

    def branch(self) -> "SuffixAutomaton":
        """A cheap copy, to append to. This one must not change from now on."""
        twin = copy.copy(self)
        twin._next = _Borrowed(self._next, len(self._links))  # noqa: SLF001
        twin._links = self._links.copy()  # noqa: SLF001
        twin._longest = self._longest.copy()  # noqa: SLF001
        return twin

    def append(self, token: int) -> None:
        state = self._last
        new = self._add_state({}, 0, self._longest[state] + 1)
        while state >= 0 and token not in self._next[state]:
            self._next[state][token] = new
            state = self._links[state]
        if state >= 0:
            old = self._next[state].pop(token)
            self._next[state][token] = old  # last in its dict, as the most recent continuation
            is_whole = self._longest[old] == self._longest[state] + 1
            self._links[new] = old if is_whole else self._split(old, state, token)
        self._last = new
        self.size += 1

    def match(self) -> Match:
        """The longest end of the text that also occurs earlier in it."""
        return self._continued(self._last, self.size)

    def after(self, match: Match, token: int) -> Match:
        """The match once `token` has been added to the text that it is an end of."""
        state, length = match
        while state and token not in self._next[state]:
            state = self._links[state]
            length = self._longest[state]
        if token not in self._next[state]:
            return NO_MATCH
        return self._continued(self._next[state][token], length + 1)

    def continuations(self, match: Match) -> dict[int, int]:
        """Its keys are the tokens that have followed the match, the most recent last."""
        return self._next[match.state]

    def _add_state(self, following: dict[int, int], link: int, longest: int) -> int:
        self._next.append(following)
        self._links.append(link)
        self._longest.append(longest)
        return len(self._links) - 1

    def _split(self, old: int, state: int, token: int) -> int:
        """The shorter substrings of `old` now end in one more place, so they get a state of their own."""
        clone = self._add_state(self._next[old].copy(), self._links[old], self._longest[state] + 1)
        self._links[old] = clone
        while state >= 0 and self._next[state].get(token) == old:
            self._next[state][token] = clone
            state = self._links[state]
        return clone

    def _continued(self, state: int, length: int) -> Match:
        while state and not self._next[state]:
            state = self._links[state]
            length = self._longest[state]
        return Match(state, length)
