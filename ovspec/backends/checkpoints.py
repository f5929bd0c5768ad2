"""Which recurrent states are kept for the prefix cache. A prefix is of use only as far as one was kept."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, TypeVar

from ovspec.backends.runner import SequenceCache

MOST_CHECKPOINTS = 8
TEMPLATE_TAIL = 8  # tokens at a prompt's end, such as <think>, that the next turn's prompt may not repeat

State = TypeVar("State")


class Checkpoints(Generic[State]):
    """A sequence leaves two, each at the end of a block: near its prompt's end, and its newest."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._states: OrderedDict[int, State] = OrderedDict()  # by the id of a prefix, oldest first
        self._newest: dict[SequenceCache, int] = {}

    def states(self) -> Iterable[State]:
        return self._states.values()

    def find(self, cache: SequenceCache, limit: int) -> tuple[int, State | None]:
        """The longest of the cache's prefixes that has one, up to `limit` rows. The cache forgets the longer ones."""
        del cache.prefix_ids[limit // self._block_size :]
        while cache.prefix_ids and cache.prefix_ids[-1] not in self._states:
            cache.prefix_ids.pop()
        if not cache.prefix_ids:
            return 0, None
        self._states.move_to_end(cache.prefix_ids[-1])
        return len(cache.prefix_ids) * self._block_size, self._states[cache.prefix_ids[-1]]

    def next_chunk(self, cache: SequenceCache, count: int) -> int:
        """A pass ends at the prompt's checkpoint, so that there is a state to keep there."""
        ahead = self.of_prompt(cache) - cache.length
        return min(count, ahead) if ahead > 0 else count

    def lacks(self, cache: SequenceCache, length: int) -> bool:
        """Whether one could be kept after so many of the cache's published rows, and is not yet."""
        blocks, rest = divmod(length, self._block_size)
        return blocks > 0 and not rest and cache.prefix_ids[blocks - 1] not in self._states

    def keep(self, cache: SequenceCache, length: int, state: State) -> None:
        prefix_id = cache.prefix_ids[length // self._block_size - 1]
        self._states.pop(self._newest.pop(cache, -1), None)
        self._states[prefix_id] = state
        if length != self.of_prompt(cache):
            self._newest[cache] = prefix_id
        if len(self._states) > MOST_CHECKPOINTS:
            self._states.popitem(last=False)

    def release(self, cache: SequenceCache) -> None:
        self._newest.pop(cache, None)

    def clear(self) -> None:
        self._states.clear()
        self._newest.clear()

    def of_prompt(self, cache: SequenceCache) -> int:
        """The rows before the one that it leaves near its prompt's end."""
        return (cache.prompt_length - TEMPLATE_TAIL) // self._block_size * self._block_size
