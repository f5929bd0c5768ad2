"""The blocks of a model's sliding-window layers. A sequence holds only those that it can still see. No tensors here.

A prefix can be reused only while the window before its end is there. So a sequence also holds the windows at which
others are likely to go on from it: its prompt's end, and the end of a prefix that it found and had to read again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from ovspec.backends.block_allocator import BlockAllocator
from ovspec.backends.checkpoints import TEMPLATE_TAIL
from ovspec.backends.runner import SequenceCache

NO_BLOCK = -1

_HELD_WINDOWS = 3  # by one sequence, at most
_RETAINED_TOKENS = 2048  # of old windows, besides as many as one sequence holds
_GROWTH_BLOCKS = 8


@dataclass
class _Holding:
    kept: set[int]  # the indices in its table that it does not let go of
    blocks: dict[int, int] = field(default_factory=dict)  # by their index
    reserved: int = 0  # blocks


class WindowPool:
    def __init__(self, block_size: int, window: int, chunk: int, limit: int, grow: Callable[[int], None]) -> None:
        """`chunk` is the most rows in a pass, and `limit` the most blocks, though one sequence always fits."""
        self._block_size = block_size
        self._window = window
        self._grow = grow
        # A window is not aligned with the blocks, so it may touch two more.
        self._most_held = _HELD_WINDOWS * (self._blocks_for(window) + 2) + self._blocks_for(chunk)
        self._limit = max(limit, self._most_held)
        self._retained = min(self._most_held + self._blocks_for(_RETAINED_TOKENS), self._limit)
        self.reset()

    def reset(self) -> None:
        self._blocks = BlockAllocator()  # whose keys are the ids of the prefixes that they end
        self._holdings: dict[SequenceCache, _Holding] = {}

    @property
    def size(self) -> int:
        return self._blocks.size

    @property
    def used(self) -> int:
        return self._blocks.used

    def open(self, cache: SequenceCache) -> int:
        """Of a cache that has found a prefix in the other layers' blocks. Returns how much of it can be used."""
        found = usable = len(cache.prefix_ids)
        while usable and not all(self._blocks.has(cache.prefix_ids[index]) for index in self._window_before(usable)):
            usable -= 1
        prompt_end = max(cache.prompt_length - TEMPLATE_TAIL, 0) // self._block_size
        holding = self._holdings[cache] = _Holding({*self._window_before(prompt_end), prompt_end})
        if usable < found:
            holding.kept.update(self._window_before(found))
        for index in self._window_before(usable):
            holding.blocks[index] = self._blocks.share(cache.prefix_ids[index])
        return usable * self._block_size

    def reserve(self, cache: SequenceCache, length: int) -> bool:
        """This only counts. Blocks are handed out pass by pass."""
        holding = self._holdings[cache]
        needed = min(self._blocks_for(length), self._most_held)
        if needed <= holding.reserved:
            return True
        if sum(other.reserved for other in self._holdings.values()) - holding.reserved + needed > self._limit:
            return False
        holding.reserved = needed
        return True

    def extend(self, cache: SequenceCache, length: int) -> None:
        """Give it blocks for its rows up to `length`. Raises `MemoryError`."""
        blocks = self._holdings[cache].blocks
        for index in range(cache.length // self._block_size, self._blocks_for(length)):
            if index not in blocks:
                blocks[index] = self._take()

    def table(self, cache: SequenceCache) -> list[int]:
        table = [NO_BLOCK] * len(cache.block_table)
        for index, block in self._holdings[cache].blocks.items():
            table[index] = block
        return table

    def publish(self, cache: SequenceCache) -> None:
        """Let `open` find its full blocks, and let go of those that its window has left."""
        holding = self._holdings[cache]
        num_full = len(cache.prefix_ids)
        first_seen = self._window_before(num_full).start
        for index, block in list(holding.blocks.items()):
            if index < num_full and not self._blocks.has(cache.prefix_ids[index]):
                self._blocks.register(cache.prefix_ids[index], block)
            if index < first_seen and index not in holding.kept:
                self._blocks.let_go(holding.blocks.pop(index))

    def trim(self, cache: SequenceCache, length: int) -> None:
        blocks = self._holdings[cache].blocks
        for index in [index for index in blocks if index >= self._blocks_for(length)]:
            self._blocks.let_go(blocks.pop(index))

    def release(self, cache: SequenceCache) -> None:
        if cache in self._holdings:
            self.trim(cache, 0)
            del self._holdings[cache]

    def clear_prefix_cache(self) -> None:
        self._blocks.evict_all()

    def _take(self) -> int:
        if not self._blocks.num_free and (self.size < self._retained or self.used == self.size):
            self._grow(self.size + _GROWTH_BLOCKS)
            self._blocks.grow_to(self.size + _GROWTH_BLOCKS)
        return self._blocks.take()

    def _window_before(self, index: int) -> range:
        """The earlier blocks that the first row of this one sees."""
        return range(max(index * self._block_size + 1 - self._window, 0) // self._block_size, index)

    def _blocks_for(self, length: int) -> int:
        return -(-length // self._block_size)
