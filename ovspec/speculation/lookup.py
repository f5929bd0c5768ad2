"""Drafts what followed the longest earlier match of the text's end."""

from ovspec.speculation.drafter import Draft, Drafter, Prices, Text
from ovspec.speculation.hit_rates import HitRates
from ovspec.text.suffix_automaton import Match, SuffixAutomaton

# Matches of these lengths are right about equally often. Longer ones count as the last.
_LENGTH_CLASSES = (0, 1, 2, 3, 4, 5, 5, 6, 6, 6, 7, 7, 7, 7, 7, 7, 8)
_LONGEST = len(_LENGTH_CLASSES) - 1
# Until there are counts: the length at which a match is right half the time, by whether it had rival continuations.
_EVEN_ODDS_LENGTH = {False: 3, True: 5}


class _Index:
    """One sequence's. It scores its own guess at every token, verified or not, so it always knows its odds."""

    def __init__(self, everywhere: HitRates) -> None:
        self.automaton = SuffixAutomaton()
        self.match = self.automaton.match()
        self._everywhere = everywhere
        self._here = HitRates(memory=24, prior_weight=5)

    def catch_up(self, text: Text) -> None:
        for position in range(self.automaton.size, len(text.tokens)):
            token = text.tokens[position]
            if position >= text.prompt_length and self.match.length:
                guess, kind = self._guess(self.match)
                self._everywhere.record(kind, guess == token)
                self._here.record(kind, guess == token)
            self.automaton.append(token)
            if position >= text.prompt_length - 1:
                self.match = self.automaton.match()

    def next_token(self, match: Match) -> tuple[int, float]:
        """With the probability that it is right."""
        token, kind = self._guess(match)
        length = min(match.length, _LONGEST)
        prior = length / (length + _EVEN_ODDS_LENGTH[kind[1]])
        return token, self._here.rate(kind, self._everywhere.rate(kind, prior))

    def _guess(self, match: Match) -> tuple[int, tuple[int, bool]]:
        choices = self.automaton.continuations(match)
        return next(reversed(choices)), (_LENGTH_CLASSES[min(match.length, _LONGEST)], len(choices) > 1)


class LookupDrafter(Drafter):
    name = "lookup"

    def __init__(self) -> None:
        self._rates = HitRates(memory=200, prior_weight=6)
        self._indexes: dict[Text, _Index] = {}

    def expand(self, drafts: list[Draft], prices: Prices) -> None:
        for draft in drafts:
            if draft.text not in self._indexes:
                self._indexes[draft.text] = _Index(self._rates)
            index = self._indexes[draft.text]
            index.catch_up(draft.text)
            self._extend(draft, index, prices.floor)

    def release(self, text: Text) -> None:
        self._indexes.pop(text, None)

    def _extend(self, draft: Draft, index: _Index, floor: float) -> None:
        tree = draft.tree
        node = draft.tip()
        if tree.probabilities[node] < floor:
            return
        match = index.match
        for token in draft.tokens_to(node):
            match = index.automaton.after(match, token)
        while match.length and tree.depths[node] < draft.max_depth:
            token, probability = index.next_token(match)
            if tree.probabilities[node] * probability < floor:
                return
            if (guide := draft.guide_at(node)) and not guide.allows(token):
                return
            node = tree.add_child(node, token, probability)
            match = index.automaton.after(match, token)
