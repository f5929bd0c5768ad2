"""The kernels' runner for a model with sliding-window layers, whose cache holds only what they can still see."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from ovspec.backends.base import ModelSpec
from ovspec.backends.image_rows import ImageRows
from ovspec.backends.kernels.batch import Segment
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.kernels.runner import KernelRunner
from ovspec.backends.prompt_cache import PromptCache
from ovspec.backends.runner import SequenceCache, SequenceInput
from ovspec.backends.window_pool import WindowPool
from ovspec.errors import InferenceError
from ovspec.utils.memory import available_memory

_MEMORY_SHARE = 1 / 4  # of what is free


class SlidingKernelRunner(KernelRunner):
    def __init__(
        self, model: KernelModel, spec: ModelSpec, head: KernelModel | None = None, disk: PromptCache | None = None
    ) -> None:
        super().__init__(model, spec, head, disk)
        limit = int(available_memory() * _MEMORY_SHARE) // model.window_block_bytes
        grow = partial(model.grow_cache, slides=True)
        self.windows = WindowPool(self.block_size, model.window, self.prefill_chunk, limit, grow)

    @property
    def used_blocks(self) -> int:
        return super().used_blocks + self.windows.used

    def reserve(self, cache: SequenceCache, length: int) -> bool:
        return self.windows.reserve(cache, length) and super().reserve(cache, length)

    def rewind(self, cache: SequenceCache, length: int) -> None:
        super().rewind(cache, length)
        del cache.prefix_ids[length // self.block_size :]
        self.windows.trim(cache, length)

    def release(self, cache: SequenceCache) -> None:
        super().release(cache)
        self.windows.release(cache)

    def clear_prefix_cache(self) -> None:
        super().clear_prefix_cache()
        self.windows.clear_prefix_cache()

    def reset(self) -> None:
        super().reset()
        self.windows.reset()

    def fill(self, cache: SequenceCache, length: int) -> None:
        self._extend(cache, length)
        super().fill(cache, length)

    def _find_in_memory(
        self, tokens: Sequence[int], salt: Hashable, prompt_length: int, images: ImageRows
    ) -> SequenceCache:
        cache = super()._find_in_memory(tokens, salt, prompt_length, images)
        self.rewind(cache, self.windows.open(cache))
        return cache

    def _arrays_of(self, cache: SequenceCache, index: int) -> list[np.ndarray]:
        self._extend(cache, (index + 1) * self.block_size)  # for a block that is about to be read in
        return [*super()._arrays_of(cache, index), self._model.block(self.windows.table(cache)[index], slides=True)]

    def _segment(self, entry: SequenceInput) -> Segment:
        self._extend(entry.cache, entry.cache.length + len(entry.tokens))
        return super()._segment(entry)._replace(window_table=self.windows.table(entry.cache))

    def _extend(self, cache: SequenceCache, length: int) -> None:
        try:
            self.windows.extend(cache, length)
        except MemoryError:
            raise InferenceError("There is no memory left for the KV cache. Lower --max-batch-size.") from None

    def _move_rows(self, cache: SequenceCache, rows: Sequence[int], start: int) -> None:
        super()._move_rows(cache, rows, start)
        self._model.move_slots(self._moves(self.windows.table(cache), rows, start), slides=True)

    def _share(self, cache: SequenceCache) -> None:
        super()._share(cache)
        self.windows.publish(cache)
