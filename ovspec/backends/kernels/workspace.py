"""The memory that a model's passes work in. It grows with the rows, the context and the cache, and is kept."""

import numpy as np

from ovspec.backends.kernels import abi
from ovspec.backends.kernels.binding import Binding
from ovspec.backends.kernels.memory import CACHE_LINE, aligned_zeros
from ovspec.backends.kernels.plan import Place, Plan
from ovspec.backends.kernels.threads import ThreadPool
from ovspec.utils.integers import round_up

_LINE_FLOATS = CACHE_LINE // 4
_TASKS_PER_THREAD = 3  # with more, attention keeps the threads evenly busy without splitting a context
_ROW_STEP = 32
_CONTEXT_STEP = 1024
_MOST_BYTES_PER_INPUT = 3  # once quantised: two for its value, and less than one for its share of scales and sums


class Workspace:
    """A failed allocation raises `MemoryError`, and leaves the struct pointing at memory that is still there."""

    def __init__(self, plan: Plan, binding: Binding, pool: ThreadPool) -> None:
        self.struct = abi.Workspace(pool=pool.address, most_split_tasks=_TASKS_PER_THREAD * (pool.count - 1) + 1)
        self.arrays: dict[str, np.ndarray] = {}  # by the struct's field
        self.block_counts = {False: 0, True: 0}  # by whether their layers slide
        self._plan = plan
        self._binding = binding
        self._pool = pool
        self._rows = self._scored_rows = self._context = 0
        self._blocks: dict[bool, list[np.ndarray]] = {False: [], True: []}
        self._memories: dict[int, np.ndarray] = {}  # by their number in the schedule
        self._set("buffers", np.zeros(len(binding.schedule.widths), np.dtype(abi.Buffer)))
        self._set("expert_pairs", np.zeros(binding.most_experts, np.int32))
        self.block_bytes = binding.block_bytes

    def view(self, place: Place) -> np.ndarray:
        """All the rows that there is room for."""
        memory = self._memories[self._binding.schedule.memory_of[place.buffer]]
        return memory[:, place.column : place.column + place.width]

    def grow_cache(self, block_count: int, slides: bool) -> None:
        """Blocks are found through a table of addresses, so the old ones stay where they are."""
        old_count = self.block_counts[slides]
        if block_count <= old_count:
            return
        size = self.block_bytes[slides]
        slab = aligned_zeros((block_count - old_count, size), np.uint8)
        addresses = slab.ctypes.data + size * np.arange(len(slab), dtype=np.int64)
        self._blocks[slides][old_count:] = slab
        name = "window_blocks" if slides else "blocks"
        self._set(name, np.concatenate([self.arrays.get(name, addresses[:0])[:old_count], addresses]))
        self.block_counts[slides] = block_count

    def block(self, number: int, slides: bool) -> np.ndarray:
        return self._blocks[slides][number]

    def fit(self, rows: int, scored_rows: int, context: int) -> None:
        if rows > self._rows:
            self._grow_rows(round_up(rows, _ROW_STEP))
        if scored_rows > self._scored_rows:
            self._grow_scored_rows(round_up(scored_rows, _ROW_STEP))
        if context > self._context:
            self._grow_context(round_up(context, _CONTEXT_STEP))

    def set_image_rows(self, values: np.ndarray | None) -> None:
        self.struct.image_rows = abi.Buffer()
        self.arrays.pop("image_rows", None)
        if values is not None:
            self._set_buffer("image_rows", values)

    def _grow_rows(self, rows: int) -> None:
        self._grow_memories(rows, has_scored_rows_only=False)
        pairs = rows * self._binding.most_choices
        self._set("choices", np.zeros(pairs, np.dtype(abi.Choice)))
        self._set("groups", np.zeros(pairs, np.dtype(abi.Group)))
        self._set_buffer("quantised", self._allocate(pairs, self._binding.widest_input * _MOST_BYTES_PER_INPUT // 4))
        self._set("query_groups", np.zeros(rows * self._binding.most_queries + 1, np.int32))
        self._grow_scratch(rows)
        self._rows = rows

    def _grow_scored_rows(self, rows: int) -> None:
        self._grow_memories(rows, has_scored_rows_only=True)
        self._set("top_ids", np.zeros(rows * abi.MAX_TOP_K, np.int32))
        self._set("top_scores", np.zeros(rows * abi.MAX_TOP_K, np.float32))
        self._scored_rows = rows

    def _grow_memories(self, rows: int, *, has_scored_rows_only: bool) -> None:
        schedule = self._binding.schedule
        for index, memory in enumerate(schedule.memories):
            if memory.has_scored_rows_only == has_scored_rows_only:
                count = rows * self._binding.most_choices if memory.has_pairs else rows
                values = self._memories[index] = self._allocate(count, memory.width)
                buffers = [buffer for buffer, own in schedule.memory_of.items() if own == index]
                self.arrays["buffers"][buffers] = (values.ctypes.data, values.shape[1])

    def _grow_context(self, context: int) -> None:
        # Step by step, so that a position's angles are the same whichever way the table came to its size.
        tables = [self._angles(start) for start in range(self._context, context, _CONTEXT_STEP)]
        self._set_buffer("angles", np.concatenate([self.arrays.get("angles", tables[0])[: self._context], *tables]))
        parts = self.struct.most_split_tasks * context // abi.PART_POSITIONS
        self._set_buffer("part_sums", self._allocate(parts * abi.QUERY_GROUP, self._sums_width()))
        self._context = context

    def _grow_scratch(self, rows: int) -> None:
        """A thread holds what native/attention.c lists, a group to quantise, a router's scores or a head's state."""
        binding = self._binding
        span = abi.SPAN_SCRATCH_ROWS * (abi.SPAN_POSITIONS + round_up(rows, abi.BLOCK_SIZE))
        attention = abi.QUERY_GROUP * 3 * self._sums_width() + span
        width = max(attention, binding.widest_input, binding.most_experts, binding.delta_scratch)
        self._set_buffer("scratch", self._allocate(self._pool.count, width))

    def _sums_width(self) -> int:
        """Of a query's running sums, as native/span.h lays them out."""
        tile = self._pool.library.tile
        return round_up(self._binding.largest_head, tile) + tile

    def _angles(self, start: int) -> np.ndarray:
        positions = np.arange(start, start + _CONTEXT_STEP, dtype=np.float32)
        columns = [np.empty((len(positions), 0), np.float32)]
        for rotation in self._plan.rotations:
            angles = np.outer(positions + rotation.shift, np.array(rotation.frequencies, np.float32))
            gain = np.float32(rotation.gain)
            columns += [np.cos(angles) * gain, np.sin(angles) * gain]
        return np.concatenate(columns, 1)

    def _allocate(self, rows: int, width: int) -> np.ndarray:
        # An odd number of cache lines, so that a column does not fall into one set of the CPU's cache.
        lines = round_up(width + self._pool.library.tile, _LINE_FLOATS) // _LINE_FLOATS | 1
        return aligned_zeros((rows, lines * _LINE_FLOATS), np.float32)

    def _set_buffer(self, name: str, values: np.ndarray) -> None:
        setattr(self.struct, name, abi.Buffer(values.ctypes.data, values.shape[1]))
        self.arrays[name] = values

    def _set(self, name: str, values: np.ndarray) -> None:
        setattr(self.struct, name, values.ctypes.data)
        self.arrays[name] = values
