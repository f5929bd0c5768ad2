"""A matrix's rows as the tiles of native/formats.h. No weight changes its value, but floats round to FP16."""

import numpy as np

from ovspec.backends.kernels import abi
from ovspec.backends.kernels.library import Library
from ovspec.graph.weights import SUPER_GROUP, Grid, Quantised
from ovspec.utils.integers import round_up

# The inputs that share a scale, as 8-bit and as 16-bit integers. These are also the most whose sums cannot overflow.
NARROW_BLOCK = 32
WIDE_BLOCK = 256

_TILE_VECTORS = 2
_QUAD_INPUTS = 4
_STEP_QUADS = 8
_EVERY_BYTE = 0x01010101
_HALF_BYTES = 2
_TABLE_SIZE = 16
_SMALL_LEVEL_BITS = 6


def has_format(grid: Grid, inputs: int) -> bool:
    """Whether tiles can hold rows of that length on this grid."""
    size = grid.group_size
    if grid.bits not in (4, 5, 6, 8) or size <= 0 or inputs % size:
        return False
    if grid.table and (len(grid.table) != _TABLE_SIZE or grid.bits != 4):
        return False
    return grid.scale_format != "i8" or not (inputs % SUPER_GROUP or SUPER_GROUP % size)


def table_bias(grid: Grid) -> int:
    """The kernels multiply unsigned levels, so this is added to a table and to its zero point."""
    return -min(grid.table or [0])


def has_byte_levels(grid: Grid) -> bool:
    largest = max(grid.table) + table_bias(grid) if grid.table else 2**grid.bits - 1
    return largest.bit_length() > _SMALL_LEVEL_BITS


def padded_inputs(grid: Grid, inputs: int) -> int:
    return inputs // grid.group_size * round_up(grid.group_size, abi.INPUT_STEP)


def bytes_per_output(grid: Grid | None, inputs: int) -> int:
    if grid is None:
        return inputs * _HALF_BYTES
    has_super_groups = grid.scale_format == "i8"
    scale_bytes = _HALF_BYTES if grid.scale_format == "f16" else 1
    zero_point_bytes = _HALF_BYTES if grid.zero_point is None else 0
    offset_bytes = (1 if has_super_groups else _HALF_BYTES) if grid.has_offsets else 0
    header_bytes = _HALF_BYTES * (1 + grid.has_offsets) if has_super_groups else 0
    return (
        padded_inputs(grid, inputs) * grid.bits // 8
        + inputs // grid.group_size * (scale_bytes + zero_point_bytes + offset_bytes)
        + inputs // SUPER_GROUP * header_bytes
    )


def block_sizes(grid: Grid, library: Library) -> list[int]:
    """Those that a matrix on this grid can take, the largest first."""
    is_wide = library.has_wide_inputs and has_byte_levels(grid)
    largest = WIDE_BLOCK if is_wide else NARROW_BLOCK
    padded = round_up(grid.group_size, abi.INPUT_STEP)
    return [size for size in range(largest, 0, -abi.INPUT_STEP) if padded % size == 0]


def to_tiles(rows: np.ndarray | Quantised, tile: int) -> np.ndarray:
    """For rows that fill whole tiles."""
    if not isinstance(rows, Quantised):
        return _side_by_side(rows, np.float16, tile)
    grid = rows.grid
    has_super_groups = grid.scale_format == "i8"
    scale_type = {"f16": np.float16, "i8": np.int8, "e8m0": np.uint8}[grid.scale_format]
    parts = [_steps(rows, tile), _side_by_side(rows.scales, scale_type, tile)]
    if rows.zero_points is not None:
        parts.append(_side_by_side(rows.zero_points + np.float32(table_bias(grid)), np.float16, tile))
    if rows.offsets is not None:
        parts.append(_side_by_side(rows.offsets, np.int8 if has_super_groups else np.float16, tile))
    groups = np.concatenate(parts, -1)
    if not has_super_groups:
        return groups
    factors = [one for one in (rows.super_scales, rows.super_offsets) if one is not None]
    header = [_side_by_side(one, np.float16, tile) for one in factors]
    return np.concatenate([*header, groups.reshape(*header[0].shape[:2], -1)], -1)


def _side_by_side(values: np.ndarray, dtype: type, tile: int) -> np.ndarray:
    """From [output, column] to [tile, column, bytes]."""
    by_tile = values.reshape(-1, tile, values.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(by_tile, dtype).view(np.uint8)


def _steps(rows: Quantised, tile: int) -> np.ndarray:
    """The codes, as [tile, group, bytes]."""
    bits = rows.grid.bits
    tiles = len(rows.codes) // tile
    lanes = tile // _TILE_VECTORS
    groups = rows.codes.reshape(len(rows.codes), -1, rows.grid.group_size)
    if missing := -rows.grid.group_size % abi.INPUT_STEP:  # the inputs there are zeros
        groups = np.pad(groups, [(0, 0), (0, 0), (0, missing)])

    # A word is one lane of a quad.
    words = np.ascontiguousarray(groups).view(np.uint32)
    words = words.reshape(tiles, _TILE_VECTORS, lanes, -1, abi.INPUT_STEP // _QUAD_INPUTS)
    if bits == 8:
        steps = np.ascontiguousarray(words.transpose(0, 3, 4, 1, 2))
    else:
        quads = np.ascontiguousarray(words.transpose(4, 1, 0, 3, 2)).reshape(_STEP_QUADS, -1, lanes)
        steps = np.stack(_join_quads(quads, bits), 1)
    return steps.view(np.uint8).reshape(tiles, groups.shape[1], -1)


def _join_quads(quads: np.ndarray, bits: int) -> list[np.ndarray]:
    """The vectors of every step. A code that does not fit in the rest of its byte goes on in the next vector."""
    vectors = []
    for index, quad in enumerate(quads):
        shift = index * bits % 8
        room = 8 - shift
        if shift == 0:
            vectors.append(quad)
        elif bits <= room:
            vectors[-1] |= quad << shift
        else:
            vectors[-1] |= _low_bits(quad, room) << shift
            vectors.append(_low_bits(quad >> room, bits - room))
    return vectors


def _low_bits(words: np.ndarray, count: int) -> np.ndarray:
    return words & np.uint32(_EVERY_BYTE * (2**count - 1))
