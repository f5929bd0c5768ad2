"""What a drafter is given, and what it does: it adds nodes to trees."""

from abc import ABC, abstractmethod
from typing import Protocol

from ovspec.backends.image_rows import ImageRows
from ovspec.backends.runner import Runner, SequenceCache, SequenceOutput
from ovspec.sampling.guide import Guide
from ovspec.sampling.sampler import Sampler
from ovspec.speculation.cost_model import StepCosts
from ovspec.speculation.prediction import Prediction
from ovspec.speculation.tree import ROOT, DraftTree


class SequenceView(Protocol):
    """The part of the engine's `Sequence` that drafters read. They keep their own state for each one."""

    tokens: list[int]
    prompt_length: int
    images: ImageRows
    sampler: Sampler
    cache: SequenceCache | None  # the target's
    cache_scope: str  # whatever is kept of one sequence may serve only those with the same scope
    prediction: Prediction | None
    max_drafts: int | None  # its own limit
    finish_reason: str | None

    @property
    def num_remaining(self) -> int: ...


class Draft:
    """One sequence's tree, while it grows in one step."""

    __slots__ = ("_guides", "is_tree", "max_depth", "max_nodes", "sequence", "start", "tree")

    def __init__(self, sequence: SequenceView, max_nodes: int, is_tree: bool) -> None:
        self.sequence = sequence
        self.start = len(sequence.tokens)
        self.tree = DraftTree(sequence.tokens[-1])
        self.max_nodes = max_nodes  # that will be verified; the tree may hold more
        self.max_depth = min(max_nodes, sequence.num_remaining - 1)
        self.is_tree = is_tree
        self._guides = {ROOT: sequence.sampler.guide}

    def candidates(self) -> list[int]:
        """The nodes that could be verified as things stand, likeliest first."""
        nodes = self.tree.ranked() if self.is_tree else self.tree.likeliest_path()
        return nodes[: self.max_nodes]

    def tip(self) -> int:
        """The end of the likeliest path, from which a drafter of chains goes on."""
        path = self.tree.likeliest_path()
        return path[-1] if path else ROOT

    def tokens_to(self, node: int) -> list[int]:
        return [self.tree.tokens[step] for step in self.tree.path_to(node)]

    def guide_at(self, node: int) -> Guide | None:
        """The place in the sequence's grammar after this node, if it has a grammar."""
        if node not in self._guides:
            before = self._guides[ROOT] and self.guide_at(self.tree.parents[node])
            self._guides[node] = before and before.after(self.tree.tokens[node])
        return self._guides[node]

    def committed(self) -> list[int]:
        """Once the step is over: the tokens that it added to the text."""
        return self.sequence.tokens[self.start :]


class Drafter(ABC):
    name: str | None = None  # for the engine's description
    runner: Runner | None = None  # of its model, if it has one

    @abstractmethod
    def expand(self, drafts: list[Draft], costs: StepCosts) -> None:
        """Add the nodes that are worth their cost. Each must be allowed by the grammar, and within `max_depth`."""

    def observe(self, sequence: SequenceView, tree: DraftTree, output: SequenceOutput) -> None:  # noqa: B027 (optional)
        """The target has scored this tree. The sequence's tokens still end at its root."""

    def learn(self, drafts: list[Draft]) -> None:  # noqa: B027 (optional)
        """Compare this step's guesses with what was committed."""

    def release(self, sequence: SequenceView) -> None:  # noqa: B027 (optional)
        """The sequence has ended, or has lost its place in the cache."""

    def clear_prefix_cache(self) -> None:  # noqa: B027 (optional)
        """Forget whatever earlier sequences left behind."""

    def reset(self) -> None:  # noqa: B027 (optional)
        """Forget every sequence and every cache, from whatever state Ctrl-C has left them in."""
