"""The stateful SDPA runner, for CPU and GPU.

Trimming the model's state would copy the whole cache at each rejection. Rejected rows stay in it
instead, hidden by the attention mask, and are squeezed out only once they have piled up.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import openvino as ov

from ovspec.backends.call import Call
from ovspec.backends.runner import Feed, Rows
from ovspec.backends.single import SingleSequenceRunner
from ovspec.errors import InferenceError, last_line

_SEQUENCE_AXIS = 2
_TOLERATED_HIDDEN_ROWS = 96  # about where attending over them has cost as much as one compaction


class StatefulRunner(SingleSequenceRunner):
    max_scored_rows = 33
    prefill_chunk = 256

    def __init__(self, call: Call, max_context: int) -> None:
        super().__init__(call, max_context)
        self._mask = np.zeros(0, np.int64)  # one entry for each row in the model's state
        self._has_non_finite_rows = False
        if "beam_idx" in call.inputs:
            call.put("beam_idx", [0])

    def run(self, feeds: Sequence[Feed], least_rows: int = 0) -> list[Rows]:
        (feed,) = feeds
        length = feed.slot.length + len(feed.tokens)
        padding = [feed.tokens[-1]] * min(least_rows - len(feed.tokens), self.capacity - length)
        # It is scored too, since it stays in the state and so must be known to be finite.
        rows = super().run([replace(feed, tokens=[*feed.tokens, *padding], scored=feed.scored + len(padding))])
        self._cut(length)
        del feed.slot.tokens[length:]
        self._has_non_finite_rows = not math.isfinite(sum(rows[0].scores))
        return rows

    def _append(self, feed: Feed) -> None:
        length = feed.slot.length
        hidden_rows = len(self._mask) - length
        # A mask cannot hide NaN, because zero times NaN is NaN.
        if hidden_rows > (0 if self._has_non_finite_rows else max(_TOLERATED_HIDDEN_ROWS, length // 4)):
            try:
                self._compact()
            except RuntimeError as error:
                raise InferenceError(
                    f"The device cannot rewrite its KV cache ({last_line(error)}). Use --pipeline batching."
                ) from error
        self._mask = np.concatenate([self._mask, np.ones(len(feed.tokens), np.int64)])
        self._call.select([feed])
        self._infer(length, feed.tokens, self._mask, feed.hidden)

    def _cut(self, length: int) -> None:
        if length == 0:
            self._call.request.reset_state()
            self._mask = self._mask[:0]
        elif length < self._slot.length:
            self._mask[np.flatnonzero(self._mask)[length] :] = 0

    def _compact(self) -> None:
        live = np.flatnonzero(self._mask)
        for state in self._call.request.query_state():
            current = state.state
            rows = np.take(current.data, live, _SEQUENCE_AXIS)
            compacted = ov.Tensor(current.element_type, rows.shape)
            compacted.data[...] = rows
            state.state = compacted
        self._mask = self._mask[live]
