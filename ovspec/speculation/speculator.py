"""Has every drafter add to each sequence's tree, and cuts the trees down to the budget."""

import time
from collections.abc import Iterable

from ovspec.backends.runner import SequenceOutput
from ovspec.speculation.budget import Budget, FixedBudget
from ovspec.speculation.cost_model import BatchShape
from ovspec.speculation.drafter import Draft, Drafter, SequenceView
from ovspec.speculation.tree import DraftTree


class Speculator:
    def __init__(self, drafters: list[Drafter], budget: Budget | FixedBudget, max_tree_context: int) -> None:
        """`drafters` take their turns in this order, and one may have several."""
        self.budget = budget
        self.drafters = list(dict.fromkeys(drafters))
        self._turns = drafters
        self._max_tree_context = max_tree_context
        self._drafts: list[Draft] = []

    def propose(
        self, sequences: Iterable[SequenceView], shape: BatchShape
    ) -> tuple[dict[SequenceView, DraftTree], int]:
        """The trees to verify, and the row count to pad the pass to."""
        started = time.perf_counter()
        max_nodes = self.budget.max_drafts(shape)
        drafts = [self._start(sequence, max_nodes) for sequence in sequences] if max_nodes else []
        self._drafts = [draft for draft in drafts if draft.max_depth > 0]
        if not self._drafts:
            return {}, 0
        costs = self.budget.step_costs(shape)
        for drafter in self._turns:
            drafter.expand(self._drafts, costs)

        # A stable sort, so that a node stays after its ancestors.
        candidates = [(draft, node) for draft in self._drafts if draft.tree.num_drafts for node in draft.candidates()]
        candidates.sort(key=lambda candidate: -candidate[0].tree.probabilities[candidate[1]])
        probabilities = [draft.tree.probabilities[node] for draft, node in candidates]
        count = self.budget.choose(shape, costs, probabilities, time.perf_counter() - started)
        chosen: dict[Draft, list[int]] = {}
        for draft, node in candidates[:count]:
            chosen.setdefault(draft, []).append(node)
        return {draft.sequence: draft.tree.subtree(nodes) for draft, nodes in chosen.items()}, shape.num_rows + count

    def observe(self, sequence: SequenceView, tree: DraftTree, output: SequenceOutput) -> None:
        """What the target gave for a sequence that is decoding, before that is accepted."""
        for drafter in self.drafters if self._drafts else ():
            drafter.observe(sequence, tree, output)

    def learn(self, shape: BatchShape, num_rows: int, seconds: float) -> None:
        """From the step that has just been accepted, whose pass had `num_rows` and took `seconds`."""
        for drafter in self.drafters if self._drafts else ():
            drafter.learn(self._drafts)
        self.budget.observe(shape, num_rows - shape.num_rows, seconds)
        self._drafts = []

    def release(self, sequence: SequenceView) -> None:
        for drafter in self.drafters:
            drafter.release(sequence)

    def reset(self) -> None:
        self._drafts = []
        for drafter in self.drafters:
            drafter.reset()

    def _start(self, sequence: SequenceView, max_nodes: int) -> Draft:
        if sequence.max_drafts is not None:
            max_nodes = min(max_nodes, sequence.max_drafts)
        fits_tree = len(sequence.tokens) + max_nodes <= self._max_tree_context
        return Draft(sequence, max_nodes, self.budget.is_tree and fits_tree)
