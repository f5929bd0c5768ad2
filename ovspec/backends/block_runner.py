"""What the runners with a paged cache share: the block pool, and the target's features for each block."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ovspec.backends.block_pool import BlockPool
from ovspec.backends.runner import Feed, Runner, Slot

_RETAINED_TOKENS = 2048
_MEMORY_SHARE = 1 / 3  # of what is free, the most that a cache takes unless `cache_tokens` says otherwise


@dataclass(frozen=True)
class CacheLimits:
    max_sequences: int
    max_context: int
    cache_tokens: int | None


class BlockRunner(Runner):
    max_scored_rows = 33

    def __init__(self, limits: CacheLimits, block_size: int, block_bytes: int, free_bytes: int) -> None:
        self.max_sequences = limits.max_sequences
        affordable = int(free_bytes * _MEMORY_SHARE) // block_bytes
        limit = min(affordable, limits.max_sequences * -(-limits.max_context // block_size))
        if limits.cache_tokens is not None:
            limit = -(-limits.cache_tokens // block_size)
        self.pool = BlockPool(block_size, limit, _RETAINED_TOKENS // block_size, self._grow)
        self.capacity = limit * block_size
        self._features: dict[int, np.ndarray] = {}  # by block

    @abstractmethod
    def _grow(self, blocks: int) -> None:
        """Make the cache hold this many blocks."""

    @property
    def used_blocks(self) -> int:
        return self.pool.used

    def open(self, tokens: Sequence[int], salt: Hashable = None) -> Slot | None:
        return self.pool.open(tokens, salt)

    def reserve(self, slot: Slot, length: int) -> bool:
        return self.pool.reserve(slot, length)

    def _spans(self, slot: Slot, start: int, stop: int) -> list[tuple[int, slice]]:
        """Rows `start` to `stop` of a slot, as (block, rows within it)."""
        size = self.pool.block_size
        return [
            (slot.blocks[index], slice(max(start - index * size, 0), min(stop - index * size, size)))
            for index in range(start // size, -(-stop // size))
        ]

    def _store_features(self, feeds: Sequence[Feed], features: np.ndarray) -> None:
        row = 0
        for feed in feeds:
            for block, rows in self._spans(feed.slot, feed.slot.length, feed.slot.length + len(feed.tokens)):
                if block not in self._features:
                    self._features[block] = np.zeros((self.pool.block_size, features.shape[1]), np.float32)
                self._features[block][rows] = features[row : row + rows.stop - rows.start]
                row += rows.stop - rows.start

    def features(self, slot: Slot, start: int, stop: int) -> np.ndarray:
        return np.concatenate([self._features[block][rows] for block, rows in self._spans(slot, start, stop)])

    def keep(self, slot: Slot, length: int) -> None:
        if length < slot.length:  # otherwise spare blocks are a prompt's, reserved ahead of its prefill
            self.pool.trim(slot, length)
        self.pool.keep(slot, length)

    def release(self, slot: Slot) -> None:
        self.pool.trim(slot, 0)

    def forget(self) -> None:
        self.pool.forget()

    def fill(self, slot: Slot, length: int) -> None:
        slot.tokens += [0] * (length - slot.length)
