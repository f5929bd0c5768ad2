"""Drafts with DFlash, which guesses every position of a block in one pass."""

from ovspec.backends.loading import LoadedModels
from ovspec.backends.runner import SequenceCache, SequenceInput, SequenceOutput
from ovspec.speculation.acceptance import expected_excess
from ovspec.speculation.cost_model import StepCosts
from ovspec.speculation.draft_model import Level
from ovspec.speculation.drafter import Draft, SequenceView
from ovspec.speculation.eagle3 import Eagle3Drafter
from ovspec.speculation.tree import ROOT

_SPARE_DEPTH = 1  # beyond the positions that can pay, for the steps in which it is surer than usual


class DFlashDrafter(Eagle3Drafter):
    """It caches a row for each of the target's features, as Eagle3 does. The block is the newest token, then masks."""

    name = "dflash"

    def __init__(self, models: LoadedModels) -> None:
        super().__init__(models)
        head = models.spec.bundle.dflash
        assert head is not None
        self._mask_token = head.mask_token_id
        self._unscored_rows = 0 if head.sample_from_anchor else 1
        self._max_depth = head.block_size - self._unscored_rows
        self._depths: dict[SequenceView, int] = {}  # of this step's blocks
        self._gains: list[float] = []  # by position in them

    def expand(self, drafts: list[Draft], costs: StepCosts) -> None:
        """On a CPU every row of the block costs time, so it ends where its guesses stop paying."""
        self._gains = self._gains_by_position(costs.min_probability)
        depth = min(len(self._gains) + _SPARE_DEPTH, self._max_depth)
        self._depths = {draft.sequence: min(depth, draft.max_depth) for draft in drafts}
        try:
            super().expand(drafts, costs)
        finally:
            self._depths = {}

    def _gains_by_position(self, min_probability: float) -> list[float]:
        """The tokens to expect from each position, for as long as it is reached often enough to pay for a row."""
        gains: list[float] = []
        reach = 1.0  # the usual chance that all guesses before this position are accepted
        rate = self._acceptance.first_rate
        while reach >= min_probability and len(gains) < self._max_depth:
            gains.append(expected_excess(reach, rate, min_probability))
            reach *= rate
            rate = self._acceptance.later_rate
        return gains

    def _gain_of_starting(self, draft: Draft, costs: StepCosts) -> float:
        return sum(self._gains[: draft.max_depth]) * (1 - draft.tree.children_probability(ROOT))

    def _lookahead_rows(self, sequence: SequenceView) -> int:
        return self._unscored_rows + self._depths[sequence]

    def _committed_input(self, sequence: SequenceView, cache: SequenceCache, stop: int) -> SequenceInput:
        entry = super()._committed_input(sequence, cache, stop)
        entry.lookahead = [sequence.tokens[stop]]
        if stop == len(sequence.tokens) - 1:  # before that, it only reads
            entry.lookahead = [sequence.tokens[stop]] + [self._mask_token] * (self._lookahead_rows(sequence) - 1)
            entry.num_scored = self._depths[sequence]
        return entry

    def _add_guesses(self, draft: Draft, nodes: list[int], output: SequenceOutput, costs: StepCosts) -> None:
        """A position's guesses do not depend on the tokens before it, so they can follow any node at that depth."""
        self._states[draft.sequence].num_committed = draft.start - self.shift
        while (node := self._likeliest_leaf(draft, costs)) is not None:
            self._add_children(draft, node, output, draft.tree.depths[node], costs)

    def _likeliest_leaf(self, draft: Draft, costs: StepCosts) -> int | None:
        """Of the nodes that it has yet to guess after, and whose children could still be verified."""
        tree = draft.tree
        guessed = self._states[draft.sequence].guesses
        for node in [ROOT, *draft.candidates()][: draft.max_nodes]:
            is_within_block = tree.depths[node] < self._depths[draft.sequence]
            if node not in guessed and is_within_block and tree.probabilities[node] > costs.min_probability:
                return node
        return None

    def _next_level(self, drafts: list[Draft], costs: StepCosts) -> Level:
        return []
