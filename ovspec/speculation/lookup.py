"""Drafts what followed the longest match of the text's end, earlier in that text or in an earlier answer."""

from ovspec.speculation.acceptance import HitRates
from ovspec.speculation.answer_store import END, AnswerStores
from ovspec.speculation.cost_model import StepCosts
from ovspec.speculation.drafter import Draft, Drafter, SequenceView
from ovspec.speculation.suffix_automaton import NO_MATCH, Match, SuffixAutomaton

# Matches of these lengths are right about equally often. Longer ones count as the last.
_LENGTH_CLASSES = (0, 1, 2, 3, 4, 5, 5, 6, 6, 6, 7, 7, 7, 7, 7, 7, 8)
_LONGEST = len(_LENGTH_CLASSES) - 1
# Until there are counts: the length at which a match is right half the time, by whether it had rival continuations.
_EVEN_ODDS_LENGTH = {False: 3, True: 5}
_LEAST_STORED_MATCH = 3  # a shorter one in another answer says next to nothing

_Matches = tuple[Match, Match]  # in the text itself, and in the earlier answers
_Kind = tuple[int, bool, bool]  # the class of its length, whether it had rivals, and whether it is from the store


class _Index:
    """One sequence's. It scores its own guess at every token, verified or not, so it always knows its odds."""

    def __init__(self, everywhere: HitRates, prompt: SuffixAutomaton, stored: SuffixAutomaton) -> None:
        self.prompt = prompt  # which all the answers to it share
        self.matches: _Matches = prompt.match(), NO_MATCH
        self._own = prompt.branch()
        self._stored = stored
        self._everywhere = everywhere
        self._here = HitRates(memory=24, prior_weight=5)

    def catch_up(self, sequence: SequenceView) -> None:
        for token in sequence.tokens[self._own.size :]:
            self._score(token)
            self._own.append(token)
            self.matches = self._own.match(), self._stored.after(self.matches[1], token)

    def after(self, matches: _Matches, token: int) -> _Matches:
        own, stored = matches
        is_useful = stored.length >= _LEAST_STORED_MATCH
        return self._own.after(own, token), self._stored.after(stored, token) if is_useful else NO_MATCH

    def next_token(self, matches: _Matches) -> tuple[int, float] | None:
        """With the probability that it is right."""
        if not (guess := self._guess(matches)):
            return None
        token, length, kind = guess
        prior = length / (length + _EVEN_ODDS_LENGTH[kind[1]])
        return token, self._here.rate(kind, self._everywhere.rate(kind, prior))

    def _score(self, actual: int) -> None:
        if guess := self._guess(self.matches):
            token, _, kind = guess
            self._everywhere.record(kind, token == actual)
            self._here.record(kind, token == actual)

    def _guess(self, matches: _Matches) -> tuple[int, int, _Kind] | None:
        own, stored = matches
        is_stored = stored.length > own.length and stored.length >= _LEAST_STORED_MATCH
        match = stored if is_stored else own
        if not match.length:
            return None
        choices = (self._stored if is_stored else self._own).continuations(match)
        token = next(reversed(choices))
        length = min(match.length, _LONGEST)
        return None if token == END else (token, length, (_LENGTH_CLASSES[length], len(choices) > 1, is_stored))


class LookupDrafter(Drafter):
    name = "lookup"

    def __init__(self) -> None:
        self._rates = HitRates(memory=200, prior_weight=6)
        self._indexes: dict[SequenceView, _Index] = {}
        self._stores = AnswerStores()

    def expand(self, drafts: list[Draft], costs: StepCosts) -> None:
        for draft in drafts:
            sequence = draft.sequence
            if sequence not in self._indexes:
                stored = self._stores.of(sequence.cache_scope).automaton
                self._indexes[sequence] = _Index(self._rates, self._index_prompt(sequence), stored)
            index = self._indexes[sequence]
            index.catch_up(sequence)
            self._extend(draft, index, costs.min_probability)

    def release(self, sequence: SequenceView) -> None:
        self._indexes.pop(sequence, None)
        if sequence.finish_reason and len(sequence.tokens) - sequence.prompt_length > _LEAST_STORED_MATCH:
            self._stores.add(sequence.cache_scope, sequence.tokens[sequence.prompt_length :])

    def clear_prefix_cache(self) -> None:
        self._stores = AnswerStores()

    def reset(self) -> None:
        self._indexes = {}
        self._stores = AnswerStores()

    def _index_prompt(self, sequence: SequenceView) -> SuffixAutomaton:
        prompt = sequence.tokens[: sequence.prompt_length]
        for other, index in self._indexes.items():
            is_alike = other.cache_scope == sequence.cache_scope and other.prompt_length == len(prompt)
            if is_alike and other.tokens[: len(prompt)] == prompt:
                return index.prompt
        automaton = SuffixAutomaton()
        for token in prompt:
            automaton.append(token)
        return automaton

    def _extend(self, draft: Draft, index: _Index, min_probability: float) -> None:
        tree = draft.tree
        node = draft.tip()
        if tree.probabilities[node] < min_probability:
            return
        matches = index.matches
        for token in draft.tokens_to(node):
            matches = index.after(matches, token)
        while tree.depths[node] < draft.max_depth and (guess := index.next_token(matches)):
            token, probability = guess
            if tree.probabilities[node] * probability < min_probability:
                return
            if (guide := draft.guide_at(node)) and not guide.allows(token):
                return
            node = tree.add_child(node, token, probability)
            matches = index.after(matches, token)
