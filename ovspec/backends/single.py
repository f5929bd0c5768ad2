"""What the runners that hold one sequence share: reuse of the last one's prefix, and failure handling."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence

import numpy as np

from ovspec.backends.call import Call
from ovspec.backends.runner import Feed, Rows, Runner, Slot
from ovspec.transforms.graph import HIDDEN_IN, HIDDEN_OUT


class RowBuffer:
    """Rows by position, in an array that grows as they come."""

    def __init__(self) -> None:
        self.data = np.empty((0, 0), np.float32)

    def write(self, start: int, rows: np.ndarray) -> None:
        stop = start + len(rows)
        if stop > len(self.data):
            grown = np.empty((2 * stop, rows.shape[1]), np.float32)
            if start:
                grown[:start] = self.data[:start]
            self.data = grown
        self.data[start:stop] = rows


class SingleSequenceRunner(Runner):
    max_sequences = 1

    def __init__(self, call: Call, max_context: int) -> None:
        self._call, self.capacity = call, max_context
        self._slot = Slot([])
        self._is_open = False
        self._kept = 0
        self._features = RowBuffer()

    @abstractmethod
    def _append(self, feed: Feed) -> None:
        """Run `feed` after the slot's rows, leaving its scored rows in the request's outputs."""

    @abstractmethod
    def _cut(self, length: int) -> None:
        """Hide the slot's rows from `length` on."""

    def open(self, tokens: Sequence[int], salt: Hashable = None) -> Slot | None:
        if self._is_open:
            return None
        cached = self._slot.tokens[: self._kept] if salt == self._slot.salt else []
        pairs = enumerate(zip(cached, tokens, strict=False))
        self.keep(self._slot, next((i for i, (old, new) in pairs if old != new), min(len(cached), len(tokens))))
        self._slot.salt, self._is_open = salt, True
        return self._slot

    def reserve(self, slot: Slot, length: int) -> bool:
        return length <= self.capacity

    def run(self, feeds: Sequence[Feed], least_rows: int = 0) -> list[Rows]:
        (feed,) = feeds
        try:
            self._append(feed)
            feed.slot.tokens += feed.tokens
        except BaseException:
            self.keep(feed.slot, 0)  # some layers may have taken the new rows and others not
            raise
        return self._call.rows(feeds)

    def _infer(self, start: int, tokens: Sequence[int], mask: np.ndarray, hidden: np.ndarray | None) -> None:
        call, count = self._call, len(tokens)
        call.put("input_ids", tokens, (1, count))
        call.put("position_ids", range(start, start + count), (1, count))
        call.put("attention_mask", mask, (1, len(mask)))
        if hidden is not None:
            call.put(HIDDEN_IN, hidden, (1, *hidden.shape))
        self.infer_seconds += call.infer()
        if call.gives_features:
            self._features.write(start, call.get(HIDDEN_OUT)[-count:])

    def keep(self, slot: Slot, length: int) -> None:
        self._cut(length)
        del slot.tokens[length:]
        self._kept = length

    def release(self, slot: Slot) -> None:
        self._is_open = False

    def features(self, slot: Slot, start: int, stop: int) -> np.ndarray:
        return self._features.data[start:stop]

    def forget(self) -> None:
        if not self._is_open:
            self.keep(self._slot, 0)
