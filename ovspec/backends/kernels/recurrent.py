"""The kernels' runner for a hybrid model, whose recurrent layers have a state in place of keys and values.

A state cannot be rolled back, and is far larger than what a row changes in it. So a draft only logs that change, and
the state reads the accepted path from the log at the start of the next pass. That works for trees as for chains.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from ovspec.backends.base import ModelSpec
from ovspec.backends.checkpoints import MOST_CHECKPOINTS, Checkpoints
from ovspec.backends.image_rows import NO_IMAGES, ImageRows
from ovspec.backends.kernels.batch import Segment
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.kernels.plan import FLOAT_BYTES
from ovspec.backends.kernels.runner import KernelRunner
from ovspec.backends.kernels.state import LOG_ROWS, RecurrentState
from ovspec.backends.prompt_cache import PromptCache
from ovspec.backends.runner import SequenceCache, SequenceInput
from ovspec.errors import InferenceError
from ovspec.utils.memory import available_memory

_MEMORY_SHARE = 1 / 4  # of what is free
_STATE = ".state"  # after a block's name, the state at its end
_STATE_SPACING = 1024  # tokens


class RecurrentKernelRunner(KernelRunner):
    def __init__(
        self, model: KernelModel, spec: ModelSpec, head: KernelModel | None = None, disk: PromptCache | None = None
    ) -> None:
        super().__init__(model, spec, head, disk)
        self._states: dict[SequenceCache, RecurrentState] = {}
        self._checkpoints: Checkpoints[np.ndarray] = Checkpoints(self.block_size)
        size = model.state_size
        sequence_bytes = (size.state + (spec.max_drafts + 1) * size.log) * FLOAT_BYTES
        affordable = int(available_memory() * _MEMORY_SHARE) // sequence_bytes - MOST_CHECKPOINTS
        self.max_sequences = max(min(self.max_sequences, affordable), 1)

    def open(
        self, tokens: Sequence[int], salt: Hashable = None, prompt_length: int = 0, images: ImageRows = NO_IMAGES
    ) -> SequenceCache:
        cache = super().open(tokens, salt, prompt_length, images)
        try:
            if self._disk:
                self._read_checkpoint(self._disk, cache)
            self._go_back_to_checkpoint(cache, cache.length)
        except MemoryError:
            self.release(cache)
            raise InferenceError("There is no memory left for the model's states. Lower --max-batch-size.") from None
        return cache

    def next_chunk(self, cache: SequenceCache, count: int) -> int:
        return self._checkpoints.next_chunk(cache, count)

    def rewind(self, cache: SequenceCache, length: int) -> None:
        """Further than asked, if the state has read those rows."""
        state = self._states[cache]
        if length < state.length:
            self._go_back_to_checkpoint(cache, length)
        else:
            state.num_committed = min(state.num_committed, length)
            super().rewind(cache, length)

    def release(self, cache: SequenceCache) -> None:
        super().release(cache)
        self._states.pop(cache, None)
        self._checkpoints.release(cache)

    def clear_prefix_cache(self) -> None:
        super().clear_prefix_cache()
        self._checkpoints.clear()

    def reset(self) -> None:
        super().reset()
        self._states.clear()
        self._checkpoints.clear()

    def fill(self, cache: SequenceCache, length: int) -> None:
        super().fill(cache, length)
        self._states[cache] = RecurrentState(self._model.state_size, length)

    def _read_checkpoint(self, disk: PromptCache, cache: SequenceCache) -> None:
        """The latest that the disk has within the cache's rows, unless memory has one as late."""
        values = np.empty(self._model.state_size.state, np.float32)
        for index, name in reversed(list(enumerate(disk.names(cache.tokens, cache, self.block_size)))):
            length = (index + 1) * self.block_size
            if not self._checkpoints.lacks(cache, length):
                return
            if disk.read(name + _STATE, [values]):
                disk.mark_used([name + _STATE])
                self._checkpoints.keep(cache, length, values)
                return

    def _write_checkpoint(self, disk: PromptCache, cache: SequenceCache, length: int, values: np.ndarray) -> None:
        """A state is as large as many blocks, so only a few of a prompt's are written."""
        is_due = length % _STATE_SPACING < self.prefill_chunk or length == self._checkpoints.of_prompt(cache)
        if is_due and length <= cache.prompt_length:
            disk.write(disk.names(cache.tokens[:length], cache, self.block_size)[-1] + _STATE, [values])

    def _go_back_to_checkpoint(self, cache: SequenceCache, limit: int) -> None:
        length, values = self._checkpoints.find(cache, limit)
        self._states[cache] = RecurrentState(self._model.state_size, length, values)
        super().rewind(cache, length)

    def _segment(self, entry: SequenceInput) -> Segment:
        """The state reads the rows that are sure to stay: the committed ones, a prompt's, and a long prefill's."""
        cache = entry.cache
        state = self._states[cache]
        end = cache.length + len(entry.tokens)
        first_draft = end - entry.num_scored + 1
        settled = state.num_committed
        if settled == cache.length and entry.parents is None:
            settled = max(settled, min(cache.prompt_length, first_draft))
        if end - settled > LOG_ROWS:
            settled = max(first_draft, end - LOG_ROWS)
        state.num_committed = settled
        return super()._segment(entry)._replace(state=state, settled=settled)

    def _move_rows(self, cache: SequenceCache, rows: Sequence[int], start: int) -> None:
        super()._move_rows(cache, rows, start)
        self._states[cache].move_rows(rows, start)

    def _publish(self, cache: SequenceCache) -> None:
        super()._publish(cache)
        state = self._states[cache]
        state.num_committed = cache.length
        block_end = cache.length // self.block_size * self.block_size
        if block_end >= state.length and self._checkpoints.lacks(cache, block_end):
            self._model.settle(state, block_end, cache.length)
            self._checkpoints.keep(cache, block_end, state.values.copy())
            if self._disk:
                self._write_checkpoint(self._disk, cache, block_end, state.values)
