"""What the engine and the drafters ask of a loaded model and its KV cache."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ovspec.backends.image_rows import NO_IMAGES, GivenRows, ImageRows

DRAFT_TOP_K = 5  # the guesses that a draft model gives for each row
TARGET_TOP_K = 6  # those that a target gives, where its runners-up cost nothing to find
MAX_SCORED_ROWS = 33


@dataclass(eq=False)
class SequenceCache:
    """One sequence's share of a KV cache. Only its runner changes it, and a failed pass may shorten it."""

    tokens: list[int]  # whose rows are cached
    salt: Hashable = None  # whatever else those rows depend on
    prompt_length: int = 0
    block_table: list[int] = field(default_factory=list)
    prefix_ids: list[int] = field(default_factory=list)  # the prefix that each full block is known by
    images: ImageRows = NO_IMAGES  # its prompt's, whether their rows are cached yet or not

    @property
    def length(self) -> int:
        return len(self.tokens)


@dataclass(slots=True)
class SequenceInput:
    """Tokens to append to a cache, each in a row of its own. The last `num_scored` of them get an output."""

    cache: SequenceCache
    tokens: list[int]
    num_scored: int
    wants_logits: bool = False
    hidden: np.ndarray | None = None  # a head's input, one row a token
    # In a tree: the index of the token that each one follows, or -1 for the last cached one. None in a chain.
    parents: list[int] | None = None
    # DFlash's block: tokens after those, which see each other and are not cached. Its last rows are the scored ones.
    lookahead: Sequence[int] = ()

    def positions(self) -> Sequence[int]:
        start = self.cache.length
        if self.parents is None:
            return range(start, start + len(self.tokens) + len(self.lookahead))
        positions: list[int] = []
        for parent in self.parents:
            positions.append(start if parent < 0 else positions[parent] + 1)
        return positions

    def given_rows(self) -> GivenRows | None:
        images = self.cache.images
        return images.for_pass(self.cache.length, self.positions()) if images else None

    def tree_mask(self) -> np.ndarray:
        """For each of a tree's tokens, which of them it sees: its ancestors and itself."""
        assert self.parents is not None
        mask = np.eye(len(self.tokens), dtype=bool)
        for row, parent in enumerate(self.parents):
            if parent >= 0:
                mask[row] |= mask[parent]
        return mask


@dataclass(slots=True)
class SequenceOutput:
    """For each scored row. The arrays are valid until the runner's next pass."""

    top_tokens: list[list[int]]  # best first, in the target's ids. A target may give only one
    top_scores: list[list[float]]  # the target's logits, or a draft model's probabilities
    logits: np.ndarray | None
    state: np.ndarray | None  # a head's, which the row's children read


class Runner(ABC):
    max_sequences: int
    prefill_chunk: int  # the most rows that one pass should take
    capacity: int  # in tokens, for all sequences together
    block_size = 1  # sequences share a prefix in whole blocks of this many rows
    max_scored_rows = MAX_SCORED_ROWS  # for one sequence in one pass
    max_tree_context = sys.maxsize  # a tree must end within this many rows
    has_static_rows = False  # whether a pass costs the same, however few of its rows are used
    takes_any_width = False  # whether a change of row count costs nothing, so that no pass is ever padded
    target_ids: np.ndarray | None = None  # of each of a draft's logits in the last pass, unless it has them all
    infer_seconds = 0.0  # all the time spent on the model's own work

    @property
    def used_blocks(self) -> int:
        return 0

    @abstractmethod
    def open(
        self, tokens: Sequence[int], salt: Hashable = None, prompt_length: int = 0, images: ImageRows = NO_IMAGES
    ) -> SequenceCache | None:
        """A cache that holds as much of `tokens` as is still known, or None when there is no room."""

    @abstractmethod
    def reserve(self, cache: SequenceCache, length: int) -> bool:
        """Make room for `cache` to reach `length` rows, if there is any."""

    def next_chunk(self, cache: SequenceCache, count: int) -> int:
        """How many of the next `count` rows may share a pass."""
        return count

    @abstractmethod
    def forward(self, inputs: Sequence[SequenceInput], pad_to: int = 0) -> list[SequenceOutput]:
        """One pass over all the inputs, whose room has been reserved.

        A pass may be quicker when it has as many rows as the last, so any but a head's may be padded to `pad_to`.
        """

    @abstractmethod
    def rewind(self, cache: SequenceCache, length: int) -> None:
        """Drop the rows from `length` on."""

    def commit(self, cache: SequenceCache, length: int, path: Sequence[int] = ()) -> None:
        """Keep the first `length` rows and then those of `path`, for good: later sequences may reuse them."""
        end = length + len(path)
        if path and path[-1] != end - 1:  # it leaves the tree's first branch, which is already in place
            self._move_rows(cache, path, length)
            cache.tokens[length:end] = [cache.tokens[row] for row in path]
        self.rewind(cache, end)
        self._publish(cache)

    @abstractmethod
    def _move_rows(self, cache: SequenceCache, rows: Sequence[int], start: int) -> None:
        """Make these rows of the last pass, and their features, the rows from `start` on."""

    @abstractmethod
    def _publish(self, cache: SequenceCache) -> None:
        """Let `open` find the cache's rows."""

    @abstractmethod
    def release(self, cache: SequenceCache) -> None:
        """Give the cache up. What was last committed stays until its room is needed."""

    @abstractmethod
    def features(self, cache: SequenceCache, start: int, stop: int) -> np.ndarray:
        """What a head reads of the target's rows. They live as long as the rows, so a head can always catch up."""

    @abstractmethod
    def clear_prefix_cache(self) -> None:
        """Drop every cached prefix that no open cache uses."""

    @abstractmethod
    def reset(self) -> None:
        """Forget every cache, open ones too. It must work from whatever state an interrupted call has left."""

    def fill(self, cache: SequenceCache, length: int) -> None:
        """Lengthen `cache` with rows of no meaning, to time a pass at that context."""
        self.forward([SequenceInput(cache, [0] * (length - cache.length), 1)])
