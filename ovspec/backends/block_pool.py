"""Who holds which block of a paged cache, and which full blocks can be shared. No tensors here."""

from collections.abc import Callable, Hashable, Sequence
from itertools import count

from ovspec.backends.block_allocator import BlockAllocator
from ovspec.backends.image_rows import NO_IMAGES, ImageRows
from ovspec.backends.runner import SequenceCache

_GROWTH = 1.5
_SPARE_BLOCKS = 8  # the least that the pool grows beyond what is needed

# A block's content is the prefix before it, its tokens and its images. Prefixes are numbered rather than
# hashed, so two different ones can never be confused.
_Content = tuple[int | tuple[Hashable], tuple[int, ...], Hashable]


class BlockPool:
    def __init__(self, block_size: int, limit: int, retained: int, grow: Callable[[int], None]) -> None:
        """Starts empty. It grows up to `limit` blocks for open caches, and up to `retained` for old prefixes."""
        self.block_size = block_size
        self.limit = limit
        self._retained = min(retained, limit)
        self._grow = grow
        self._prefix_ids = count()
        self.reset()

    def reset(self) -> None:
        """Empty again. The memory stays, so `grow` may next be asked for fewer blocks than it has."""
        self._blocks = BlockAllocator()  # whose keys are contents
        self._prefix_id_of: dict[int, int] = {}  # by a findable block, the prefix that it ends

    @property
    def size(self) -> int:
        return self._blocks.size

    @property
    def used(self) -> int:
        return self._blocks.used

    def blocks_for(self, length: int) -> int:
        return (length + self.block_size - 1) // self.block_size

    def open(self, tokens: Sequence[int], salt: Hashable, images: ImageRows = NO_IMAGES) -> SequenceCache:
        cache = SequenceCache([], salt, images=images)
        for index in range(len(tokens) // self.block_size):
            content = self._content(cache, tokens, index)
            if not self._blocks.has(content):
                break
            block = self._blocks.share(content)
            cache.block_table.append(block)
            cache.prefix_ids.append(self._prefix_id_of[block])
            cache.tokens += content[1]
        return cache

    def reserve(self, cache: SequenceCache, length: int) -> bool:
        missing = self.blocks_for(length) - len(cache.block_table)
        if missing <= 0:
            return True
        needed = self.used + missing
        if needed > self.limit:
            return False
        would_evict = missing > self._blocks.num_free
        if needed > self.size or (would_evict and self.size < self._retained):
            self._try_to_grow(needed)
        if needed > self.size:
            return False
        for _ in range(missing):
            cache.block_table.append(self._blocks.take())
        return True

    def publish(self, cache: SequenceCache) -> None:
        """Let `open` find the cache's full blocks, whose rows may not change from now on."""
        for index in range(len(cache.prefix_ids), len(cache.tokens) // self.block_size):
            content = self._content(cache, cache.tokens, index)
            if not self._blocks.has(content):
                block = cache.block_table[index]
                self._prefix_id_of[block] = next(self._prefix_ids)
                self._blocks.register(content, block)
            cache.prefix_ids.append(self._prefix_id_of[self._blocks.block_of(content)])

    def trim(self, cache: SequenceCache, length: int) -> None:
        """Take back the blocks that `cache` holds beyond `length` rows."""
        kept = self.blocks_for(length)
        while len(cache.block_table) > kept:
            self._blocks.let_go(cache.block_table.pop())  # last first, so that a prefix outlives what follows it

    def clear_prefix_cache(self) -> None:
        self._blocks.evict_all()

    def _try_to_grow(self, needed: int) -> None:
        ceiling = self.limit if needed > self._retained else self._retained
        size = min(ceiling, max(needed + _SPARE_BLOCKS, int(self.size * _GROWTH)))
        try:
            self._grow(size)
        except (MemoryError, RuntimeError):
            return
        self._blocks.grow_to(size)

    def _content(self, cache: SequenceCache, tokens: Sequence[int], index: int) -> _Content:
        before = cache.prefix_ids[index - 1] if index else (cache.salt,)
        start = index * self.block_size
        stop = start + self.block_size
        return before, tuple(tokens[start:stop]), cache.images.keys(start, stop)
