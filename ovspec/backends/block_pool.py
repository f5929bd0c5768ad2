"""Who holds which block of a paged cache, and which full blocks can be shared. No tensors here."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from itertools import count

from ovspec.backends.runner import Slot

# A block's content is its tokens and the prefix before it. Prefixes are numbered rather than
# hashed, so two different ones can never be confused.
_Content = tuple[int | tuple[Hashable], tuple[int, ...]]


class BlockPool:
    def __init__(self, block_size: int, limit: int, retained: int, grow: Callable[[int], None]) -> None:
        """Starts empty. It grows up to `limit` blocks for open slots, and up to `retained` for old prefixes."""
        self.block_size, self.limit = block_size, limit
        self._retained, self._grow = min(retained, limit), grow
        self._users: list[int] = []
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # unused but still findable, oldest first
        self._by_content: dict[_Content, tuple[int, int]] = {}
        self._content_of: dict[int, _Content] = {}
        self._prefix_numbers = count()

    @property
    def size(self) -> int:
        return len(self._users)

    @property
    def used(self) -> int:
        return self.size - len(self._blank) - len(self._idle)

    def open(self, tokens: Sequence[int], salt: Hashable) -> Slot:
        slot = Slot([], salt)
        for index in range(len(tokens) // self.block_size):
            content = self._content(slot, tokens, index)
            if content not in self._by_content:
                break
            block, prefix = self._by_content[content]
            self._users[block] += 1
            self._idle.pop(block, None)
            slot.blocks.append(block)
            slot.shared_as.append(prefix)
            slot.tokens += content[1]
        return slot

    def reserve(self, slot: Slot, length: int) -> bool:
        missing = -(-length // self.block_size) - len(slot.blocks)
        if missing <= 0:
            return True
        needed = self.used + missing
        if needed > self.limit:
            return False
        if needed > self.size or (missing > len(self._blank) and self.size < self._retained):
            ceiling = self.limit if needed > self._retained else self._retained
            if not self._grow_to(min(ceiling, max(needed + 8, self.size * 3 // 2))) and needed > self.size:
                return False
        for _ in range(missing):
            block = self._blank.pop() if self._blank else self._evict()
            self._users[block] = 1
            slot.blocks.append(block)
        return True

    def _grow_to(self, size: int) -> bool:
        try:
            self._grow(size)
        except (MemoryError, RuntimeError):
            return False
        self._blank += reversed(range(self.size, size))
        self._users += [0] * (size - self.size)
        return True

    def keep(self, slot: Slot, length: int) -> None:
        """`length` may not fall inside a block that is already shared."""
        del slot.tokens[length:]
        for index in range(len(slot.shared_as), length // self.block_size):
            content = self._content(slot, slot.tokens, index)
            if content not in self._by_content:
                self._by_content[content] = slot.blocks[index], next(self._prefix_numbers)
                self._content_of[slot.blocks[index]] = content
            slot.shared_as.append(self._by_content[content][1])

    def trim(self, slot: Slot, length: int) -> None:
        """Take back the blocks that `slot` holds beyond `length` rows."""
        while len(slot.blocks) > -(-length // self.block_size):
            block = slot.blocks.pop()  # last first, so that a prefix outlives what follows it
            self._users[block] -= 1
            if self._users[block] == 0:
                if block in self._content_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def forget(self) -> None:
        while self._idle:
            self._blank.append(self._evict())

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_content[self._content_of.pop(block)]
        return block

    def _content(self, slot: Slot, tokens: Sequence[int], index: int) -> _Content:
        before = slot.shared_as[index - 1] if index else (slot.salt,)
        return before, tuple(tokens[index * self.block_size : (index + 1) * self.block_size])
