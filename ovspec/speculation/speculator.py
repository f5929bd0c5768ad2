"""Has every drafter add to each sequence's tree, and cuts the trees down to the budget."""

import time
from collections.abc import Iterable

from ovspec.backends.costs import Load
from ovspec.speculation.budget import Budget, FixedBudget
from ovspec.speculation.drafter import Draft, Drafter, Text
from ovspec.speculation.tree import DraftTree


class Speculator:
    def __init__(self, drafters: list[Drafter], budget: Budget | FixedBudget, max_tree_context: int) -> None:
        """`drafters` take their turns in this order, and one may have several."""
        self.budget = budget
        self.drafters = list(dict.fromkeys(drafters))
        self._turns = drafters
        self._max_tree_context = max_tree_context
        self._drafts: list[Draft] = []

    def propose(self, texts: Iterable[Text], load: Load) -> tuple[dict[Text, DraftTree], int]:
        """The trees to verify, and the row count to pad the pass to."""
        started = time.perf_counter()
        max_nodes = self.budget.max_drafts(load)
        drafts = [self._start(text, max_nodes) for text in texts] if max_nodes else []
        self._drafts = [draft for draft in drafts if draft.max_depth > 0]
        if not self._drafts:
            return {}, 0
        prices = self.budget.prices(load)
        for drafter in self._turns:
            drafter.expand(self._drafts, prices)

        # A stable sort, so that a node stays after its ancestors.
        offers = [(draft, node) for draft in self._drafts if draft.tree.num_drafts for node in draft.candidates()]
        offers.sort(key=lambda offer: -offer[0].tree.probabilities[offer[1]])
        probabilities = [draft.tree.probabilities[node] for draft, node in offers]
        count = self.budget.choose(load, prices, probabilities, time.perf_counter() - started)
        chosen: dict[Draft, list[int]] = {}
        for draft, node in offers[:count]:
            chosen.setdefault(draft, []).append(node)
        return {draft.text: draft.tree.subtree(nodes) for draft, nodes in chosen.items()}, load.num_rows + count

    def learn(self, load: Load, num_rows: int, seconds: float) -> None:
        """From the step that has just been accepted, whose pass had `num_rows` and took `seconds`."""
        for drafter in self.drafters if self._drafts else ():
            drafter.learn(self._drafts)
        self.budget.observe(load, num_rows - load.num_rows, seconds)
        self._drafts = []

    def release(self, text: Text) -> None:
        for drafter in self.drafters:
            drafter.release(text)

    def reset(self) -> None:
        self._drafts = []
        for drafter in self.drafters:
            drafter.reset()

    def _start(self, text: Text, max_nodes: int) -> Draft:
        if text.max_drafts is not None:
            max_nodes = min(max_nodes, text.max_drafts)
        fits_tree = len(text.tokens) + max_nodes <= self._max_tree_context
        return Draft(text, max_nodes, self.budget.is_tree and fits_tree)
