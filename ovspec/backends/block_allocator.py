"""Counts the holders of each block. A block that nobody holds can be found by its key until its room is needed."""

from collections import OrderedDict
from collections.abc import Hashable


class BlockAllocator:
    def __init__(self) -> None:
        self._ref_counts: list[int] = []
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # unused but still findable, oldest first
        self._by_key: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def size(self) -> int:
        return len(self._ref_counts)

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return self.size - len(self._free) - len(self._evictable)

    def grow_to(self, size: int) -> None:
        self._free += reversed(range(self.size, size))
        self._ref_counts += [0] * (size - self.size)

    def take(self) -> int:
        """A free block, or else the one that has been unused for longest."""
        block = self._free.pop() if self._free else self._evict()
        self._ref_counts[block] = 1
        return block

    def has(self, key: Hashable) -> bool:
        return key in self._by_key

    def block_of(self, key: Hashable) -> int:
        return self._by_key[key]

    def register(self, key: Hashable, block: int) -> None:
        self._by_key[key] = block
        self._key_of[block] = key

    def share(self, key: Hashable) -> int:
        """The block with this key, which gets one more holder."""
        block = self._by_key[key]
        self._ref_counts[block] += 1
        self._evictable.pop(block, None)
        return block

    def let_go(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        if block in self._key_of:
            self._evictable[block] = None
        else:
            self._free.append(block)

    def evict_all(self) -> None:
        while self._evictable:
            self._free.append(self._evict())

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._by_key[self._key_of.pop(block)]
        return block
