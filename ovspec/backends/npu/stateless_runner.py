"""Runs stateless graphs. The host keeps the KV cache and the recurrent states, in tensors that the graphs all read."""

from collections.abc import Hashable, Sequence

import numpy as np

from ovspec.backends.call import Call
from ovspec.backends.checkpoints import TEMPLATE_TAIL
from ovspec.backends.image_inputs import later_rows_seen, put_image_inputs
from ovspec.backends.image_rows import NO_IMAGES, ImageRows
from ovspec.backends.runner import SequenceCache, SequenceInput
from ovspec.backends.single import SingleSequenceRunner
from ovspec.ir.stateless.inputs import OUTPUT_SUFFIX, PAST, STATE, Placement, RowInputs
from ovspec.transforms.graph import HIDDEN_IN, HIDDEN_OUT
from ovspec.transforms.select_rows import SCORED_ROWS

_MOST_CHECKPOINTS = 3


class StatelessRunner(SingleSequenceRunner):
    prefill_chunk = 256
    takes_any_width = True

    def __init__(self, calls: dict[int, Call], row_inputs: RowInputs, max_context: int) -> None:
        """`calls` are by their graphs' rows."""
        super().__init__(calls[min(calls)], max_context)
        self._calls = calls
        self._row_inputs = row_inputs
        self._past = self._share_inputs(PAST)  # each [1, head, row, size]

    def fill(self, cache: SequenceCache, length: int) -> None:
        """A pass costs the same whatever the cache holds."""
        cache.tokens += [0] * (length - cache.length)

    def _append(self, entry: SequenceInput) -> None:
        tokens = entry.cache.tokens + entry.tokens
        start = entry.cache.length
        while start < len(tokens):
            stop = self._end_of_call(start, len(tokens), entry)
            self._run(entry, tokens, range(start, stop))
            start = stop

    def _cut(self, length: int) -> None:
        """A mask cannot hide NaN, because zero times NaN is NaN. So no dropped row stays."""
        end = self._cache.length if length else self.capacity  # a pass that failed may have left rows anywhere
        for past in self._past.values():
            past[:, :, length:end] = 0

    def _keep_only(self, rows: Sequence[int], start: int) -> None:
        for past in self._past.values():
            past[:, :, start : start + len(rows)] = past[:, :, list(rows)]

    def _end_of_call(self, start: int, end: int, entry: SequenceInput) -> int:
        """The last call holds every scored row."""
        most = max(self._calls)
        if end - start <= most:
            return end
        return entry.cache.images.end_of_chunk(start, min(start + most, end - entry.num_scored))

    def _run(self, entry: SequenceInput, tokens: list[int], span: range, num_settled: int = 0) -> None:
        """One call of the narrowest graph that takes these of the sequence's tokens."""
        count = len(span)
        rows = min(size for size in self._calls if size >= count)
        call = self._call = self._calls[rows]
        positions = entry.positions() if entry.parents else span
        sees = entry.tree_mask() if entry.parents else np.tri(count, dtype=bool)
        given = entry.cache.images.for_pass(span.start, positions)
        in_images = later_rows_seen(given, span.start, count)
        rope_positions = given.rope_positions if given else None
        placement = Placement(span.start, np.array(positions), sees, num_settled, rope_positions, in_images)
        if wiring := self._row_inputs.wiring:
            put_image_inputs(call, wiring, [(positions, given)], (1, rows))
        for name, values in self._row_inputs.values(placement, rows, self.capacity):
            call.put(name, values, values.shape)
        call.put("input_ids", tokens[span.start : span.stop] + [0] * (rows - count), (1, rows))
        if entry.hidden is not None:
            hidden = np.pad(entry.hidden[span.start - entry.cache.length :][:count], ((0, rows - count), (0, 0)))
            call.put(HIDDEN_IN, hidden, (1, *hidden.shape))
        call.put(SCORED_ROWS, np.arange(count - min(rows, self.max_scored_rows), count).clip(0))

        self.infer_seconds += call.infer()
        for name, past in self._past.items():
            past[:, :, span.start : span.stop] = self._output_for(name)[:, :, :count]
        if call.gives_features:
            self._features.write(span.start, call.get(HIDDEN_OUT)[:count])

    def _output_for(self, name: str) -> np.ndarray:
        return self._call.request.get_tensor(name + OUTPUT_SUFFIX).data

    def _share_inputs(self, prefix: str) -> dict[str, np.ndarray]:
        """The plugin makes these tensors, so that they lie where the device reads them."""
        first, *others = self._calls.values()
        tensors = {name: first.request.get_tensor(name) for name in first.inputs if name.startswith(prefix)}
        for name, tensor in tensors.items():
            tensor.data[...] = 0
            for call in others:
                call.request.set_tensor(name, tensor)
        return {name: tensor.data for name, tensor in tensors.items()}


class RecurrentStatelessRunner(StatelessRunner):
    """Its states lag behind the cache: they take in no draft. Accepted drafts are read again with the next pass."""

    def __init__(self, calls: dict[int, Call], row_inputs: RowInputs, max_context: int) -> None:
        super().__init__(calls, row_inputs, max_context)
        self._states = self._share_inputs(STATE)
        self._num_settled = 0  # the rows that the states have taken in
        self._checkpoints: dict[int, list[np.ndarray]] = {}  # earlier states by their rows, oldest first
        self._next_checkpoint = 0

    def open(
        self, tokens: Sequence[int], salt: Hashable = None, prompt_length: int = 0, images: ImageRows = NO_IMAGES
    ) -> SequenceCache | None:
        cache = super().open(tokens, salt, prompt_length, images)
        if cache is not None:
            self._next_checkpoint = prompt_length - TEMPLATE_TAIL
        return cache

    def reusable_length(self, tokens: Sequence[int], salt: Hashable, images: ImageRows) -> int:
        known = super().reusable_length(tokens, salt, images)
        return known if known >= self._num_settled else self._checkpoint_within(known)

    def fill(self, cache: SequenceCache, length: int) -> None:
        super().fill(cache, length)
        self._num_settled = length

    def _append(self, entry: SequenceInput) -> None:
        tokens = entry.cache.tokens + entry.tokens
        end = len(tokens)
        # After committed rows, only what follows the first scored row is a draft. After other rows, all of it is.
        follows_the_text = entry.cache.length == self._num_published
        num_certain = min(end - entry.num_scored + 1, end) if follows_the_text else self._num_settled
        stop = 0
        while stop < end:
            start = self._num_settled
            stop = self._end_of_call(start, end, entry)
            if start < self._next_checkpoint <= min(stop, end - entry.num_scored):
                stop = self._next_checkpoint
            settled = stop if stop < end else max(num_certain, start)  # the next call must find the earlier ones there
            self._run(entry, tokens, range(start, stop), settled - start)
            if settled > start:
                self._settle(settled)

    def _settle(self, length: int) -> None:
        for name, state in self._states.items():
            state[...] = self._output_for(name)
        self._num_settled = length
        if length == self._next_checkpoint:
            self._checkpoints[length] = [state.copy() for state in self._states.values()]
            if len(self._checkpoints) > _MOST_CHECKPOINTS:
                del self._checkpoints[min(self._checkpoints)]

    def _cut(self, length: int) -> None:
        super()._cut(length)
        self._checkpoints = {rows: states for rows, states in self._checkpoints.items() if rows <= length}
        if length and length >= self._num_settled:
            return
        self._num_settled = self._checkpoint_within(length)
        kept = self._checkpoints.get(self._num_settled)
        for index, state in enumerate(self._states.values()):
            state[...] = kept[index] if kept else 0

    def _checkpoint_within(self, length: int) -> int:
        return max((rows for rows in self._checkpoints if rows <= length), default=0)
