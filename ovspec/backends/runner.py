"""What the engine and the drafters ask of a compiled model and its KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False, slots=True)
class Slot:
    """One sequence's share of a cache. Only its runner changes it, and a failed call may shorten it."""

    tokens: list[int]  # whose rows are cached
    salt: Hashable = None  # whatever else those rows depend on
    blocks: list[int] = field(default_factory=list)
    shared_as: list[int] = field(default_factory=list)  # the prefix that each full block is known by

    @property
    def length(self) -> int:
        return len(self.tokens)


@dataclass(slots=True)
class Feed:
    """Tokens to append to a slot. The last `scored` of them get a row of output."""

    slot: Slot
    tokens: Sequence[int]
    scored: int
    wants_logits: bool = False
    hidden: np.ndarray | None = None  # a head's input, one row a token
    is_prompt: bool = False  # many rows that are read together, not an answer's


@dataclass(slots=True)
class Rows:
    """A feed's scored rows. The arrays are valid until the runner's next call."""

    best: list[int]  # in the target's ids
    scores: list[float]  # of `best`: the target gives its logit, a draft its probability
    logits: np.ndarray | None
    state: np.ndarray | None


class Runner(ABC):
    max_sequences: int
    max_scored_rows: int  # for one sequence in one call
    prefill_chunk: int  # the most rows that one call should take
    capacity: int  # in tokens, for all sequences together
    reads_prompts_apart = False  # whether a prompt's rows must come two or more at a time, and without an answer's
    pads_freely = False  # whether a row of padding costs no attention, and leaves nothing in the cache
    takes_any_width = False  # whether a change of row count costs nothing, so that no pass is ever padded
    infer_seconds = 0.0  # all the time spent inside OpenVINO or the kernels

    @property
    def used_blocks(self) -> int:
        return 0

    @abstractmethod
    def open(self, tokens: Sequence[int], salt: Hashable = None) -> Slot | None:
        """A slot that holds as much of `tokens` as is still cached, or None when there is no room."""

    @abstractmethod
    def reserve(self, slot: Slot, length: int) -> bool:
        """Make room for `slot` to reach `length` rows, if there is any."""

    @abstractmethod
    def run(self, feeds: Sequence[Feed], least_rows: int = 0) -> list[Rows]:
        """One pass over all the feeds, whose room has been reserved.

        A pass is quicker when it has as many rows as the last, so any but a head's may be padded to `least_rows`.
        """

    @abstractmethod
    def keep(self, slot: Slot, length: int) -> None:
        """Cut `slot` back to `length` rows, which are final: later sequences may reuse them."""

    @abstractmethod
    def release(self, slot: Slot) -> None:
        """Give the slot up. What was last kept stays cached until its room is needed."""

    @abstractmethod
    def features(self, slot: Slot, start: int, stop: int) -> np.ndarray:
        """The target's features for cached rows. They live as long as the rows, so a head can always catch up."""

    @abstractmethod
    def forget(self) -> None:
        """Drop every cached prefix that no open slot uses."""

    def fill(self, slot: Slot, length: int) -> None:
        """Lengthen `slot` with rows of no meaning, to time a pass at that context."""
        self.run([Feed(slot, [0] * (length - slot.length), 1)])
