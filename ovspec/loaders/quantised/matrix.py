"""A matrix of codes and scales in any maker's layout, as a weight: on a grid if one holds it, and otherwise floats."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ovspec.errors import ModelError
from ovspec.graph.weights import Grid, Quantised, Weight, unpack_nibbles

Rows = Callable[[slice], np.ndarray]

_GRID_BITS = (4, 5, 6, 8)
_WORD_BYTES = 4


def unpack_bits(words: np.ndarray, bits: int) -> np.ndarray:
    """Each row's codes, as uint8. All the makers fill a 32-bit word from its lowest bit, and go on into the next."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    if bits == 4:
        return unpack_nibbles(packed)
    starts = np.arange(packed.shape[1] * 8 // bits) * bits
    pairs = packed.astype(np.uint16)
    pairs[:, :-1] |= pairs[:, 1:] << 8
    return (pairs[:, starts // 8] >> (starts % 8).astype(np.uint16)).astype(np.uint8) & (2**bits - 1)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // (8 * _WORD_BYTES))


@dataclass(frozen=True)
class CodedMatrix:
    """weight = scale * (code - zero_point) - offset. Each function reads some of the matrix's rows."""

    name: str
    shape: tuple[int, int]
    bits: int | None  # None if the codes are floats themselves
    codes: Rows
    scales: Rows  # [row, group], like the zero points and the offsets
    groups: np.ndarray  # of each input
    zero_points: Rows | int = 0
    offsets: Rows | None = None

    def as_weight(self) -> Weight:
        grid = self._grid()
        if grid is None:
            return Weight(self.name, self.shape, "f32", self._floats)
        return Weight(self.name, self.shape, grid, lambda rows: self._quantised(grid, rows))

    def _grid(self) -> Grid | None:
        """A grid's groups are runs of one length. Act-order scatters them."""
        inputs = self.shape[1]
        size = int(np.count_nonzero(self.groups == 0))
        if self.bits is None or not size or inputs % size or np.any(self.groups != np.arange(inputs) // size):
            return None
        bits = next(bits for bits in _GRID_BITS if bits >= self.bits)
        zero_point = None if callable(self.zero_points) else self.zero_points
        if zero_point == 2 ** (self.bits - 1):  # it stays symmetric in wider codes
            zero_point = 2 ** (bits - 1)
        return Grid(bits, size, zero_point, has_offsets=self.offsets is not None)

    def _quantised(self, grid: Grid, rows: slice) -> Quantised:
        codes = np.ascontiguousarray(self.codes(rows))
        zero_points = None
        if callable(self.zero_points):
            zero_points = np.ascontiguousarray(self.zero_points(rows))
        elif grid.zero_point and grid.zero_point != self.zero_points:
            codes = codes + np.uint8(grid.zero_point - self.zero_points)
        offsets = self._as_f16(self.offsets(rows)) if self.offsets else None
        return Quantised(grid, codes, self._as_f16(self.scales(rows)), zero_points, offsets)

    def _as_f16(self, values: np.ndarray) -> np.ndarray:
        """That holds a bf16 scale of the usual size exactly, and an f32 one to 1 part in 2,000."""
        with np.errstate(over="ignore"):
            halves = values.astype(np.float32).astype(np.float16, order="C")
        if not np.isfinite(halves).all():
            raise ModelError(f"The scales of {self.name} are damaged, or too large. Download the model again.")
        return halves

    def _floats(self, rows: slice) -> np.ndarray:
        def for_each_input(values: Rows) -> np.ndarray:
            return values(rows).astype(np.float32)[:, self.groups]

        weights = self.codes(rows).astype(np.float32, order="C")
        weights -= for_each_input(self.zero_points) if callable(self.zero_points) else self.zero_points
        weights *= for_each_input(self.scales)
        if self.offsets:
            weights -= for_each_input(self.offsets)
        return weights
