"""Drafts what the target itself ranked highest after the same last few tokens. It needs no weights.

This is token recycling (Luo et al., 2024). Every row of a pass feeds the table, even that of a draft that was wrong.
"""

import heapq
import math
from collections import OrderedDict

from ovspec.backends.runner import SequenceOutput
from ovspec.speculation.acceptance import HitRates
from ovspec.speculation.cost_model import StepCosts
from ovspec.speculation.drafter import Draft, Drafter, SequenceView
from ovspec.speculation.tree import ROOT, DraftTree

MAX_CONTEXTS = 65_536  # in all scopes together. Each takes about 800 bytes

_LONGEST_CONTEXT = 3  # tokens
_LONGER_SHARE = 0.5  # of the estimate, that a context takes from those that are shorter
_LEAST_NEW_SHARE = 0.3  # that the newest ranking has in a context's mean
_LEAST_SHARE_OF_A_NEW_TOKEN = 0.02
_MOST_TOKENS = 16  # that a context remembers
_MOST_GUESSES = 5  # after one node
_CONFIDENCE_BINS = 4
_FIRST_CORRECTION = 0.7  # until there are counts
_DEAREST_ROW = 0.25  # where a draft must be likelier than this to pay, as in a batch, too few of its guesses are
_LEAST_PROBABILITY = 0.01  # of a node
_MAX_TOTAL_PROBABILITY = 0.95  # of one node's children

_Context = tuple[int, ...]
_Key = tuple[str, _Context]  # with the cache scope, since accepted drafts would show a client what others were told


class _Ranking:
    """The mean of the target's distributions after one context."""

    __slots__ = ("count", "shares")

    def __init__(self, shares: dict[int, float]) -> None:
        self.count = 1
        self.shares = shares

    def add(self, shares: dict[int, float], least_share: float) -> None:
        self.count += 1
        self.shares = _mixed(self.shares, shares, max(1 / self.count, least_share))
        if len(self.shares) > 2 * _MOST_TOKENS:
            self.shares = dict(heapq.nlargest(_MOST_TOKENS, self.shares.items(), key=lambda item: item[1]))


class RecyclingDrafter(Drafter):
    def __init__(self) -> None:
        self._table: OrderedDict[_Key, _Ranking] = OrderedDict()  # longest unchanged first
        self._corrections = HitRates(memory=200, prior_weight=3)  # hits, over the hits that the table promised
        self._guessed: dict[tuple[Draft, int], tuple[int, list[tuple[int, float]]]] = {}  # in this step, by node
        self._is_idle = False

    def expand(self, drafts: list[Draft], costs: StepCosts) -> None:
        self._guessed = {}
        self._is_idle = costs.min_probability > _DEAREST_ROW
        for draft in () if self._is_idle else drafts:
            self._grow(draft, max(costs.min_probability, _LEAST_PROBABILITY))

    def observe(self, sequence: SequenceView, tree: DraftTree, output: SequenceOutput) -> None:
        if self._is_idle:
            return
        contexts = [tuple(sequence.tokens[-_LONGEST_CONTEXT:])]
        for node in range(ROOT + 1, len(tree.tokens)):
            contexts.append((*contexts[tree.parents[node]], tree.tokens[node])[-_LONGEST_CONTEXT:])
        table = self._table
        # The likeliest rows come first in a pass, and last here, so that they count most.
        for context, tokens, logits in reversed(
            list(zip(contexts, output.top_tokens, output.top_scores, strict=False))
        ):
            if not math.isfinite(logits[0]):
                continue
            weights = [math.exp(logit - logits[0]) for logit in logits]
            total = sum(weights)
            shares = {token: weight / total for token, weight in zip(tokens, weights, strict=True)}
            # The empty context stands for a token that is new. Its guesses fill rows, from which the table then learns.
            is_known = (sequence.cache_scope, context[-1:]) in table
            for length in range(is_known, len(context) + 1):
                key = sequence.cache_scope, context[len(context) - length :]
                if ranking := table.get(key):
                    ranking.add(shares, _LEAST_NEW_SHARE if length else _LEAST_SHARE_OF_A_NEW_TOKEN)
                    table.move_to_end(key)
                else:
                    table[key] = _Ranking(shares)
        while len(table) > MAX_CONTEXTS:
            table.popitem(last=False)

    def learn(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            committed = draft.committed()
            for node, actual in zip([ROOT, *draft.tree.follow(committed)], committed, strict=False):
                length, guesses = self._guessed.get((draft, node), (0, []))
                for token, share in guesses:
                    self._corrections.record(_kind(length, share), token == actual, share)
        self._guessed = {}

    def clear_prefix_cache(self) -> None:
        self._table.clear()

    def reset(self) -> None:
        self._table = OrderedDict()

    def _grow(self, draft: Draft, min_probability: float) -> None:
        """From the likeliest node on, whoever added it, until no new node could be among those that are verified."""
        tree = draft.tree
        frontier = [(-1.0, ROOT, tuple(draft.sequence.tokens[-_LONGEST_CONTEXT:]))]
        for _ in range(draft.max_nodes):
            if not frontier:
                return
            _, node, context = heapq.heappop(frontier)
            if tree.depths[node] >= draft.max_depth:
                continue
            if guesses := self._guesses(draft, node, context, min_probability / tree.probabilities[node]):
                tree.add(node, guesses)
            children = tree.children[node].values()
            for child in children if draft.is_tree else heapq.nlargest(1, children, tree.probabilities.__getitem__):
                if tree.probabilities[child] > min_probability:
                    longer = (*context, tree.tokens[child])[-_LONGEST_CONTEXT:]
                    heapq.heappush(frontier, (-tree.probabilities[child], child, longer))

    def _estimate(self, scope: str, context: _Context) -> tuple[int, dict[int, float]]:
        """How many of the context's last tokens the table knows, and what may follow them."""
        shares: dict[int, float] = {}
        length = 0
        while length < len(context) and (ranking := self._table.get((scope, context[-length - 1 :]))):
            shares = _mixed(shares, ranking.shares, _LONGER_SHARE) if length else ranking.shares
            length += 1
        if not length and (ranking := self._table.get((scope, ()))):
            shares = ranking.shares
        return length, shares

    def _guesses(self, draft: Draft, node: int, context: _Context, min_probability: float) -> dict[int, float]:
        length, shares = self._estimate(draft.sequence.cache_scope, context)
        best = sorted(shares.items(), key=lambda item: -item[1])[:_MOST_GUESSES]
        self._guessed[draft, node] = length, best

        guesses = {}
        room = _MAX_TOTAL_PROBABILITY
        for token, share in best:
            probability = min(share * self._corrections.rate(_kind(length, share), _FIRST_CORRECTION), room)
            if probability < min_probability:
                break
            if (guide := draft.guide_at(node)) is None or guide.allows(token):
                guesses[token] = probability
                room -= probability
        return guesses


def _kind(length: int, share: float) -> tuple[int, int]:
    """Guesses of one kind are right about equally often, against their shares."""
    return length, min(int(share * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)


def _mixed(old: dict[int, float], new: dict[int, float], new_share: float) -> dict[int, float]:
    mixed = {token: share * (1 - new_share) for token, share in old.items()}
    for token, share in new.items():
        mixed[token] = mixed.get(token, 0.0) + share * new_share
    return mixed
