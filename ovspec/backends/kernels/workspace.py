"""The memory that a model's passes work in. It grows with the rows, the context and the cache, and is kept."""

import numpy as np

from ovspec.backends.kernels import abi
from ovspec.backends.kernels.binding import Binding
from ovspec.backends.kernels.memory import CACHE_LINE, aligned_zeros, round_up
from ovspec.backends.kernels.packing import WIDE_BLOCK
from ovspec.backends.kernels.plan import Decoder
from ovspec.backends.kernels.threads import ThreadPool

MAX_TOP_K = 32
_LINE_FLOATS = CACHE_LINE // 4
_ROW_STEP = 32
_CONTEXT_STEP = 1024
_MOST_BYTES_PER_INPUT = 3  # once quantised: two for its value, and less than one for its share of scales and sums


class Workspace:
    """A failed allocation raises `MemoryError`, and leaves the struct pointing at memory that is still there."""

    def __init__(self, plan: Decoder, binding: Binding, pool: ThreadPool) -> None:
        self.struct = abi.Workspace(pool=pool.address)
        self.arrays: dict[str, np.ndarray] = {}  # by the struct's field
        self.block_count = 0
        self._plan = plan
        self._binding = binding
        self._pool = pool
        self._rows = self._scored_rows = self._context = 0
        self._slabs: list[np.ndarray] = []
        shape = plan.geometry
        self._padded_head_size = round_up(shape.head_size, pool.library.tile)
        head_halves = abi.BLOCK_SIZE * (shape.head_size + self._padded_head_size)
        self.block_bytes = len(plan.layers) * shape.kv_heads * head_halves * np.dtype(np.float16).itemsize

    def grow_cache(self, block_count: int) -> None:
        """Blocks are found through a table of addresses, so the old ones stay where they are."""
        if block_count <= self.block_count:
            return
        slab = aligned_zeros((block_count - self.block_count, self.block_bytes), np.uint8)
        addresses = slab.ctypes.data + self.block_bytes * np.arange(len(slab), dtype=np.int64)
        self._slabs.append(slab)
        self._set("blocks", np.concatenate([self.arrays.get("blocks", addresses[:0])[: self.block_count], addresses]))
        self.block_count = block_count

    def fit(self, rows: int, scored_rows: int, context: int) -> None:
        if rows > self._rows:
            self._grow_rows(round_up(rows, _ROW_STEP))
        if scored_rows > self._scored_rows:
            self._grow_scored_rows(round_up(scored_rows, _ROW_STEP))
        if context > self._context:
            self._grow_context(round_up(context, _CONTEXT_STEP))

    def _grow_rows(self, rows: int) -> None:
        shape = self._plan.geometry
        widths = {
            "stream": shape.hidden_size,
            "normed": 2 * shape.hidden_size if self._plan.is_eagle3 else shape.hidden_size,
            "qkv": (shape.heads + 2 * shape.kv_heads) * shape.head_size,
            "attended": shape.heads * shape.head_size,
            "gate_up": 2 * shape.intermediate_size,
            "quantised": self._binding.widest_input * _MOST_BYTES_PER_INPUT // 4,
            "features": self._binding.feature_width,
        }
        for name, width in widths.items():
            self._set_buffer(name, rows, width)
        self._set("query_tiles", np.zeros(rows * shape.heads + 1, np.int32))
        self._rows = rows

    def _grow_scored_rows(self, rows: int) -> None:
        self._set_buffer("logits", rows, self._binding.vocab_size)
        self._set("top_ids", np.zeros(rows * MAX_TOP_K, np.int32))
        self._set("top_scores", np.zeros(rows * MAX_TOP_K, np.float32))
        self._scored_rows = rows

    def _grow_context(self, context: int) -> None:
        # Step by step, so that a position's angles are the same whichever way the table came to its size.
        tables = [self._rope_table(start) for start in range(self._context, context, _CONTEXT_STEP)]
        self._set("rope", np.concatenate([self.arrays.get("rope", tables[0])[: self._context], *tables]))
        # A thread holds either a tile of queries with their scores, or one row on its way to being quantised.
        attention = abi.QUERY_TILE * (self._padded_head_size + context + self._pool.library.tile)
        self._set_buffer("scratch", self._pool.count, max(attention, self._binding.widest_input + WIDE_BLOCK))
        self._context = context

    def _rope_table(self, start: int) -> np.ndarray:
        positions = np.arange(start, start + _CONTEXT_STEP, dtype=np.float32)
        columns = []
        for rope in self._plan.geometry.ropes:
            angles = np.outer(positions, np.array(rope.frequencies, np.float32))
            columns += [np.cos(angles) * np.float32(rope.gain), np.sin(angles) * np.float32(rope.gain)]
        return np.concatenate(columns, 1)

    def _set_buffer(self, name: str, rows: int, width: int) -> None:
        # An odd number of cache lines, so that a column does not fall into one set of the CPU's cache.
        lines = round_up(width + self._pool.library.tile, _LINE_FLOATS) // _LINE_FLOATS | 1
        buffer = aligned_zeros((rows, lines * _LINE_FLOATS), np.float32)
        setattr(self.struct, name, abi.Buffer(buffer.ctypes.data, buffer.shape[1]))
        self.arrays[name] = buffer[:, :width]

    def _set(self, name: str, values: np.ndarray) -> None:
        setattr(self.struct, name, values.ctypes.data)
        self.arrays[name] = values
