"""A weight is a shape, a format and a way to read it. Nothing is read until a lowering asks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from math import prod
from typing import Literal

import ml_dtypes
import numpy as np

FLOAT_TYPES: dict[str, np.dtype] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
SUPER_GROUP = 256  # the inputs that share the float above a grid's 8-bit scales
E8M0_BIAS = 128
ALL_ROWS = slice(None)

# Small enough for a chunk's floats, and a few copies of them, to stay in the CPU's cache.
_CHUNK_WEIGHTS = 2**18


@dataclass(frozen=True)
class Grid:
    """The values that a quantised matrix can take. Each row is cut into groups, and in a group

        weight = scale * (level - zero_point) - offset

    where the level is the code, or the table's entry for it. Every GGUF, AWQ, GPTQ and NNCF format is such a grid.
    """

    bits: int  # of a code: 4, 5, 6 or 8
    group_size: int
    zero_point: int | None = 0  # None if each group has its own
    has_offsets: bool = False
    table: tuple[int, ...] | None = None  # 16 signed bytes
    # i8: small integers, times one f16 for each SUPER_GROUP, as in GGUF's K types. The offsets then are such too.
    # e8m0: a byte that stands for 2 ** (byte - E8M0_BIAS), as in MXFP4.
    scale_format: Literal["f16", "i8", "e8m0"] = "f16"
    # Whether an export holds it in its own few bits, though OpenVINO has no such type. A fit's grids are.
    is_compact: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it is one of NNCF's, which OpenVINO stores as it is."""
        return self.bits in (4, 8) and self.scale_format == "f16" and not (self.has_offsets or self.table)

    @property
    def bits_per_weight(self) -> float:
        """With its scales, zero points and offsets."""
        numbers = 1 + self.has_offsets
        group_bits = numbers * (16 if self.scale_format == "f16" else 8)
        if self.zero_point is None:
            group_bits += 4 if self.bits == 4 else 8
        super_bits = numbers * 16 if self.scale_format == "i8" else 0
        return self.bits + group_bits / self.group_size + super_bits / SUPER_GROUP

    @property
    def centred_levels(self) -> np.ndarray:
        """What each code stands for before its scale, if all the groups have one zero point."""
        assert self.zero_point is not None
        return (np.array(self.table or range(2**self.bits)) - self.zero_point).astype(np.int8)

    @property
    def is_symmetric(self) -> bool:
        return self.zero_point == 2 ** (self.bits - 1) and not (self.has_offsets or self.table)


@dataclass(frozen=True)
class Quantised:
    """Some rows of a matrix on a grid. An array that the grid does not call for is None."""

    grid: Grid
    codes: np.ndarray  # uint8 [row, input], one to a byte whatever their bits
    scales: np.ndarray  # [row, group]: float16, int8 or uint8, by the grid's scale format
    zero_points: np.ndarray | None = None  # uint8 [row, group]
    offsets: np.ndarray | None = None  # [row, group]: float16, or int8 beside i8 scales
    super_scales: np.ndarray | None = None  # float16 [row, super group]
    super_offsets: np.ndarray | None = None

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: array for name, array in values.items() if isinstance(array, np.ndarray)}

    def __getitem__(self, rows: slice | np.ndarray) -> "Quantised":
        return Quantised(self.grid, **{name: array[rows] for name, array in self.arrays.items()})

    def levels(self) -> np.ndarray:
        return np.array(self.grid.table, np.int8)[self.codes] if self.grid.table else self.codes

    def float_scales(self) -> np.ndarray:
        if self.grid.scale_format == "e8m0":
            return np.ldexp(np.float32(1), self.scales.astype(np.int32) - E8M0_BIAS)
        return self._times_super(self.scales, self.super_scales)

    def float_offsets(self) -> np.ndarray | None:
        return None if self.offsets is None else self._times_super(self.offsets, self.super_offsets)

    def floats(self) -> np.ndarray:
        groups = self.levels().reshape(len(self.codes), -1, self.grid.group_size).astype(np.float32)
        groups -= (self.grid.zero_point or 0) if self.zero_points is None else self.zero_points[..., None]
        groups *= self.float_scales()[..., None]
        if (offsets := self.float_offsets()) is not None:
            groups -= offsets[..., None]
        return groups.reshape(self.codes.shape)

    def _times_super(self, values: np.ndarray, factors: np.ndarray | None) -> np.ndarray:
        floats = values.astype(np.float32)
        return floats if factors is None else floats * factors.repeat(SUPER_GROUP // self.grid.group_size, 1)


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix is [output, input]. Two ops share a weight by holding the same object."""

    name: str
    shape: tuple[int, ...]
    format: str | Grid  # a key of FLOAT_TYPES, or for other tensors NumPy's name of their type
    # Takes a slice of the first axis, with its start and stop given. Returns `Quantised` if the format is a grid.
    read_rows: Callable[[slice], "np.ndarray | Quantised"]

    @classmethod
    def of(cls, name: str, values: "np.ndarray | Quantised") -> "Weight":
        """For values that are in memory already."""
        if isinstance(values, Quantised):
            return cls(name, values.codes.shape, values.grid, values.__getitem__)
        return cls(name, values.shape, format_of(values.dtype), values.__getitem__)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def grid(self) -> Grid | None:
        return self.format if isinstance(self.format, Grid) else None

    @property
    def bits_per_weight(self) -> float:
        if isinstance(self.format, Grid):
            return self.format.bits_per_weight
        return 8 * np.dtype(FLOAT_TYPES.get(self.format, self.format)).itemsize

    def read(self, rows: slice = ALL_ROWS) -> "np.ndarray | Quantised":
        """As they are stored."""
        start, stop, _ = rows.indices(self.shape[0])
        return self.read_rows(slice(start, stop))

    def array(self, rows: slice = ALL_ROWS) -> np.ndarray:
        """In their own type, or as float32 if they are quantised."""
        values = self.read(rows)
        return values.floats() if isinstance(values, Quantised) else values

    def floats(self, rows: slice = ALL_ROWS) -> np.ndarray:
        values = self.array(rows)
        if self.format == "bf16":  # the top half of a float32. This is three times as quick as `astype`
            return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)

    def quantised(self, rows: slice = ALL_ROWS) -> Quantised:
        values = self.read(rows)
        assert isinstance(values, Quantised)
        return values

    def chunks(self, multiple: int = 1, weights: int = _CHUNK_WEIGHTS) -> Iterator[slice]:
        """Runs of rows that hold about so many `weights`, so that no matrix is ever in memory as a whole."""
        rows = self.shape[0]
        step = max(weights // prod(self.shape[1:]) // multiple, 1) * multiple
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


@dataclass(frozen=True)
class Borrowed:
    """Stands in a head for a matrix of its target's, which the two share once they are loaded."""

    role: Literal["embedding", "lm_head"]
    shape: tuple[int, int]


def format_of(dtype: np.dtype) -> str:
    return next((name for name, known in FLOAT_TYPES.items() if known == dtype), dtype.name)


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """Two codes to a byte along the last axis, the first in the low half, as OpenVINO stores them."""
    pairs = np.ascontiguousarray(codes).view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8)


def unpack_nibbles(packed: np.ndarray) -> np.ndarray:
    pairs = packed.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)
