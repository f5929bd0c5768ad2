"""How a tensor lies in an export's .bin file: as OpenVINO reads it, and so that it can be read back unchanged.

The graph computes (values - zero_point) * scale. A plain grid is stored just so, as NNCF would store it. For any other
the graph gets float scales and zero points, and the grid's own small arrays lie beside those.

A compact grid has only its own arrays, from which the graph computes the values and scales. OpenVINO has no type of
five bits, so its codes are four bits and one plane of single bits for each further one.
"""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ovspec.errors import ModelError
from ovspec.graph.weights import FLOAT_TYPES, SUPER_GROUP, Grid, Quantised, Weight, pack_nibbles, unpack_nibbles

VALUES, SCALE, ZERO_POINT = "values", "scale", "zero_point"  # the parts that the graph reads
PLANES = {"bit4": 4, "bit5": 5}  # and these, by their place in a code
SUPER_SCALES = "super_scales"

_ALIGNMENT = 64
_NIBBLE_TYPES = ("u4", "i4")
# By OpenVINO's names. In memory, one bit or four take a byte.
_INTEGER_TYPES = {"u1": np.uint8, "u4": np.uint8, "i4": np.int8, "u8": np.uint8, "i8": np.int8, "i64": np.int64}
_TYPES = FLOAT_TYPES | {name: np.dtype(kind) for name, kind in _INTEGER_TYPES.items()}
_SCALE_TYPES = {"f16": "f16", "i8": "i8", "e8m0": "u8"}


@dataclass(frozen=True)
class Part:
    """One of the arrays that a tensor is stored as. Each has a row for each of the tensor's rows."""

    element_type: str
    shape: tuple[int, int]
    offset: int

    @property
    def size(self) -> int:
        return self.bytes_before(prod(self.shape) + (self.element_type in _NIBBLE_TYPES))

    def bytes_before(self, item: int) -> int:
        if self.element_type == "u1":
            return item // 8
        return item // 2 if self.element_type in _NIBBLE_TYPES else item * _TYPES[self.element_type].itemsize


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    format: Grid | str
    offset: int

    @property
    def parts(self) -> dict[str, Part]:
        parts = {}
        offset = self.offset
        for name, (element_type, columns) in _columns(self.format, prod(self.shape[1:])).items():
            parts[name] = Part(element_type, (self.shape[0], columns), aligned(offset))
            offset = parts[name].offset + parts[name].size
        return parts

    @property
    def end(self) -> int:
        return max(part.offset + part.size for part in self.parts.values())


def aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def _is_signed(grid: Grid) -> bool:
    """Then the graph's values are the levels less the zero point, and it has no zero point of its own."""
    return grid.is_symmetric or grid.table is not None


def _planes(grid: Grid) -> dict[str, int]:
    return {name: bit for name, bit in PLANES.items() if bit < grid.bits}


def _columns(format: Grid | str, inputs: int) -> dict[str, tuple[str, int]]:
    """Each part's element type, and its items in one row."""
    if not isinstance(format, Grid):
        return {VALUES: ("i64" if format == "int64" else format, inputs)}
    grid = format
    groups = inputs // grid.group_size
    if grid.is_compact:
        codes = {VALUES: ("u4", inputs)} | dict.fromkeys(_planes(grid), ("u1", inputs))
        factors = {SUPER_SCALES: ("f16", inputs // SUPER_GROUP)} if grid.scale_format == "i8" else {}
        return codes | {SCALE: (_SCALE_TYPES[grid.scale_format], groups)} | factors
    code_type = f"{'i' if _is_signed(grid) else 'u'}{4 if grid.bits == 4 and not grid.table else 8}"
    parts = {VALUES: (code_type, inputs), SCALE: ("f16" if grid.is_plain else "f32", groups)}
    if not _is_signed(grid):
        parts[ZERO_POINT] = (code_type if grid.is_plain else "f32", groups)
    if grid.is_plain:
        return parts

    scale_type = _SCALE_TYPES[grid.scale_format]
    parts["scales"] = (scale_type, groups)
    if grid.zero_point is None:
        parts["zero_points"] = ("u8", groups)
    if grid.has_offsets:
        parts["offsets"] = (scale_type, groups)
    if grid.scale_format == "i8":
        parts[SUPER_SCALES] = ("f16", inputs // SUPER_GROUP)
    if grid.scale_format == "i8" and grid.has_offsets:
        parts["super_offsets"] = ("f16", inputs // SUPER_GROUP)
    return parts


def write_rows(file: BinaryIO, stored: StoredTensor, rows: slice, values: np.ndarray | Quantised) -> None:
    """`rows` start at an even one, so that no byte is shared with the rows before."""
    arrays = _encode(values) if isinstance(values, Quantised) else {VALUES: values}
    for name, part in stored.parts.items():
        items = np.ascontiguousarray(arrays[name], _TYPES[part.element_type]).reshape(-1).view(np.uint8)
        if part.element_type in _NIBBLE_TYPES:
            nibbles = items & 0x0F if part.element_type == "i4" else items
            items = pack_nibbles(np.append(nibbles, np.uint8(0)) if len(nibbles) % 2 else nibbles)
        elif part.element_type == "u1":
            items = np.packbits(items)
        file.seek(part.offset + part.bytes_before(rows.start * part.shape[1]))
        file.write(items.data)


def _encode(rows: Quantised) -> dict[str, np.ndarray]:
    grid = rows.grid
    if grid.is_compact:
        high_bits = {name: rows.codes >> bit & 1 for name, bit in _planes(grid).items()}
        return rows.arrays | {VALUES: rows.codes & 0x0F, SCALE: rows.scales} | high_bits
    scales = rows.scales if grid.is_plain else rows.float_scales()
    if _is_signed(grid):
        return rows.arrays | {VALUES: rows.levels().view(np.int8) - _wrapped(grid.zero_point), SCALE: scales}
    codes = rows.codes
    zero_points = np.full(scales.shape, grid.zero_point) if rows.zero_points is None else rows.zero_points
    if (offsets := rows.float_offsets()) is not None:
        # A group with no scale is its offset alone. The graph gets that as codes of zero, at a scale of one.
        is_flat = scales == 0
        codes = np.where(is_flat.repeat(grid.group_size, 1), np.uint8(0), codes)
        scales = np.where(is_flat, np.float32(1), scales)
        zero_points = np.where(is_flat, 0, zero_points) + offsets / scales
    return rows.arrays | {VALUES: codes, SCALE: scales, ZERO_POINT: zero_points}


def _wrapped(zero_point: int | None) -> np.int8:
    """Bytes wrap around, so a zero point of 128 can be taken off and put back on in eight bits."""
    return np.uint8(zero_point or 0).view(np.int8)


def read_tensor(name: str, file: Path, stored: StoredTensor) -> Weight:
    parts = stored.parts

    def read_rows(rows: slice) -> np.ndarray | Quantised:
        with file.open("rb") as stream:
            if not isinstance(stored.format, Grid):
                return _read_part(stream, parts[VALUES], rows).reshape(-1, *stored.shape[1:])
            for_graph_alone = () if stored.format.is_plain or stored.format.is_compact else (SCALE, ZERO_POINT)
            wanted = {key: part for key, part in parts.items() if key not in for_graph_alone}
            return _decode(stored.format, {key: _read_part(stream, part, rows) for key, part in wanted.items()})

    return Weight(name, stored.shape, stored.format, read_rows)


def _read_part(stream: BinaryIO, part: Part, rows: slice) -> np.ndarray:
    """Four-bit items come back unsigned."""
    is_nibbles = part.element_type in _NIBBLE_TYPES
    first = rows.start * part.shape[1]
    end = rows.stop * part.shape[1]
    items = np.empty(part.bytes_before(end + is_nibbles) - part.bytes_before(first), np.uint8)
    stream.seek(part.offset + part.bytes_before(first))
    if stream.readinto(items.data) != len(items):  # type: ignore[attr-defined]
        raise ModelError(f"{stream.name} is cut short or damaged. Copy or convert the model again.")
    if is_nibbles:
        return unpack_nibbles(items)[first % 2 :][: end - first].reshape(-1, part.shape[1])
    if part.element_type == "u1":
        items = np.unpackbits(items)
    return items.view(_TYPES[part.element_type]).reshape(-1, part.shape[1])


def _decode(grid: Grid, arrays: dict[str, np.ndarray]) -> Quantised:
    codes = arrays.pop(VALUES).view(np.uint8)
    if grid.is_compact:
        for name, bit in _planes(grid).items():
            codes |= arrays[name] << bit
        return Quantised(grid, codes, arrays[SCALE], super_scales=arrays.get(SUPER_SCALES))
    if _is_signed(grid):
        codes = codes + np.uint8(grid.zero_point or 0)
    if grid.table:
        code_of_level = np.zeros(256, np.uint8)
        code_of_level[np.array(grid.table, np.int8).view(np.uint8)] = np.arange(len(grid.table))
        codes = code_of_level[codes]
    elif grid.bits == 4:
        codes &= 0x0F
    if grid.is_plain:
        return Quantised(grid, codes, arrays[SCALE], arrays[ZERO_POINT] if grid.zero_point is None else None)
    return Quantised(grid, codes, **arrays)
