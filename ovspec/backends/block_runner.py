"""What the runners with a paged cache share: the block pool, and the target's features for each block."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ovspec.backends.base import ModelSpec
from ovspec.backends.block_pool import BlockPool
from ovspec.backends.image_rows import NO_IMAGES, ImageRows
from ovspec.backends.runner import Runner, SequenceCache, SequenceInput

_DEFAULT_BATCH_SIZE = 64
_RETAINED_TOKENS = 2048  # of old prefixes, which the cache grows to keep
_MEMORY_SHARE = 1 / 3  # of what is free, the most that a cache takes unless `cache_tokens` says otherwise


class BlockRunner(Runner):
    def __init__(
        self, spec: ModelSpec, block_size: int, block_bytes: int, free_bytes: int, grow: Callable[[int], None]
    ) -> None:
        """`grow` makes the cache hold a number of blocks."""
        self.max_sequences = spec.options.max_batch_size or _DEFAULT_BATCH_SIZE
        if spec.options.cache_tokens:
            limit = math.ceil(spec.options.cache_tokens / block_size)
        else:
            affordable = int(free_bytes * _MEMORY_SHARE) // max(block_bytes, 1)  # none, if every layer slides
            limit = min(affordable, self.max_sequences * math.ceil(spec.max_context / block_size))
        self.pool = BlockPool(block_size, limit, _RETAINED_TOKENS // block_size, grow)
        self.block_size = block_size
        self.capacity = limit * block_size
        self._features: dict[int, np.ndarray] = {}  # by block

    @property
    def used_blocks(self) -> int:
        return self.pool.used

    def open(
        self, tokens: Sequence[int], salt: Hashable = None, prompt_length: int = 0, images: ImageRows = NO_IMAGES
    ) -> SequenceCache:
        cache = self.pool.open(tokens, salt, images)
        cache.prompt_length = prompt_length
        return cache

    def reserve(self, cache: SequenceCache, length: int) -> bool:
        return self.pool.reserve(cache, length)

    def rewind(self, cache: SequenceCache, length: int) -> None:
        if length < cache.length:  # otherwise spare blocks are a prompt's, reserved ahead of its prefill
            del cache.tokens[length:]
            self.pool.trim(cache, length)

    def release(self, cache: SequenceCache) -> None:
        self.pool.trim(cache, 0)

    def clear_prefix_cache(self) -> None:
        self.pool.clear_prefix_cache()

    def reset(self) -> None:
        self.pool.reset()

    def fill(self, cache: SequenceCache, length: int) -> None:
        cache.tokens += [0] * (length - cache.length)

    def features(self, cache: SequenceCache, start: int, stop: int) -> np.ndarray:
        parts = [self._features[block][rows] for block, rows in self._spans(cache, start, stop)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _publish(self, cache: SequenceCache) -> None:
        self.pool.publish(cache)

    def _move_rows(self, cache: SequenceCache, rows: Sequence[int], start: int) -> None:
        size = self.pool.block_size
        moves = self._moves(cache.block_table, rows, start)
        started = time.perf_counter()
        self._move_keys_and_values(moves)
        self.infer_seconds += time.perf_counter() - started
        if self._features:
            for source, target in moves:
                self._features[target // size][target % size] = self._features[source // size][source % size]

    def _moves(self, table: Sequence[int], rows: Sequence[int], start: int) -> list[tuple[int, int]]:
        size = self.pool.block_size

        def slot(row: int) -> int:
            return table[row // size] * size + row % size

        return [(slot(row), slot(place)) for place, row in enumerate(rows, start) if row != place]

    @abstractmethod
    def _move_keys_and_values(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copy from each pair's first slot to its second, in order. Slots are counted through all the blocks."""

    def _store_features(self, inputs: Sequence[SequenceInput], features: np.ndarray) -> None:
        stored = 0
        for entry in inputs:
            start = entry.cache.length
            for block, rows in self._spans(entry.cache, start, start + len(entry.tokens)):
                count = rows.stop - rows.start
                self._features_in(block, features.shape[1])[rows] = features[stored : stored + count]
                stored += count

    def _features_in(self, block: int, width: int) -> np.ndarray:
        if block not in self._features:
            self._features[block] = np.zeros((self.pool.block_size, width), np.float32)
        return self._features[block]

    def _spans(self, cache: SequenceCache, start: int, stop: int) -> list[tuple[int, slice]]:
        """Rows `start` to `stop` of a cache, as (block, rows within it)."""
        size = self.pool.block_size
        spans = []
        while start < stop:
            index, first = divmod(start, size)
            count = min(stop - start, size - first)
            spans.append((cache.block_table[index], slice(first, first + count)))
            start += count
        return spans
