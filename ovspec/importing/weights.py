"""A graph's matrices as `Weight`s, which read the constants where OpenVINO has mapped them."""

from collections.abc import Callable
from functools import cache

import numpy as np
import openvino as ov

from ovspec.graph.weights import FLOAT_TYPES, Grid, Quantised, Weight, unpack_nibbles
from ovspec.importing import patterns
from ovspec.importing.patterns import NotImportedError, operands, require, same, skip
from ovspec.transforms import graph

_CODE_BITS = {"u8": 8, "i8": 8, "u4": 4, "i4": 4}
_ReadRows = Callable[[slice], np.ndarray]


def stored_constant(matrix: ov.Output) -> ov.Output:
    """Tied matrices have the same one."""
    return skip(matrix, "Reshape", "Multiply", "Subtract")


def read_matrix(matrix: ov.Output) -> Weight:
    """On a grid if it is NNCF's int8 or int4, and otherwise as floats."""
    require(graph.is_weight(matrix) and len(matrix.get_shape()) == 2, matrix)
    stored = stored_constant(matrix)
    name = patterns.name_of(stored)
    shape = tuple(matrix.get_shape())
    if same(stored, graph.before_converts(matrix)) and _type(stored) in FLOAT_TYPES and _is_constant(stored):
        return Weight(name, shape, _type(stored), _mapped_rows(stored))
    try:
        return _read_quantised(matrix, stored)
    except NotImportedError:  # such as NF4, which OpenVINO can still decompress, though only as a whole
        floats = cache(lambda: graph.read_weight(matrix))
        return Weight(name, shape, "f32", lambda rows: floats()[rows])


def _read_quantised(matrix: ov.Output, stored: ov.Output) -> Weight:
    """(codes - zero_points) * scales, where the codes are [output, input] or [output, group, input]."""
    require(_is_constant(stored) and _type(stored) in _CODE_BITS, stored)
    outputs, inputs = matrix.get_shape()
    stored_shape = list(stored.get_shape())
    require(len(stored_shape) in (2, 3) and stored_shape[0] == outputs, stored)
    bits = _CODE_BITS[_type(stored)]
    # Flipping the sign bit adds half the range, which the zero point takes off again.
    sign_bit = np.uint8(2 ** (bits - 1) if stored.get_element_type().is_signed() else 0)

    centred, scale = operands(skip(matrix, "Reshape"), "Multiply")
    read_codes = _mapped_rows(stored)
    read_scales = _group_rows(scale, stored_shape, np.float16)
    read_zero_points = None
    zero_point: int | None = int(sign_bit)
    if not same(centred, stored):
        codes, subtracted = operands(centred, "Subtract")
        require(same(codes, stored), centred)
        read_zero_points = _group_rows(subtracted, stored_shape, np.uint8)
        zero_point = None
        if _is_scalar(subtracted):
            zero_point = int(patterns.scalar(subtracted)) + int(sign_bit)
            read_zero_points = None
    grid = Grid(bits, stored_shape[-1], zero_point)

    def read_rows(rows: slice) -> Quantised:
        codes = read_codes(rows) ^ sign_bit if sign_bit else read_codes(rows)
        zero_points = read_zero_points(rows) + sign_bit if read_zero_points else None
        return Quantised(grid, codes, read_scales(rows), zero_points)

    return Weight(patterns.name_of(stored), (outputs, inputs), grid, read_rows)


def _group_rows(value: ov.Output, codes_shape: list[int], dtype: type) -> _ReadRows:
    """Scales or zero points, as [output, group]. They must not change their values as `dtype`."""
    group_shape = [*codes_shape[:-1], 1]
    has_one_each = list(value.get_shape()) == group_shape
    require(has_one_each or _is_scalar(value), value)
    if has_one_each and _is_constant(value) and _type(value) in (("f16",) if dtype is np.float16 else ("u8", "u4")):
        return _mapped_rows(value)
    floats = graph.read_weight(value)
    values: np.ndarray = floats.astype(dtype)
    require(np.array_equal(floats, values, equal_nan=True), value)
    by_group = np.broadcast_to(values if has_one_each else values.ravel(), group_shape)
    return by_group.reshape(codes_shape[0], -1).__getitem__


def _mapped_rows(constant: ov.Output) -> _ReadRows:
    """As [row, everything else]. Integers come as their bits, one to a byte."""
    columns = int(np.prod(list(constant.get_shape())[1:]))
    type_name = _type(constant)

    def read_rows(rows: slice) -> np.ndarray:
        data = constant.get_node().data.reshape(-1).view(FLOAT_TYPES.get(type_name, np.uint8))
        start = rows.start * columns
        stop = rows.stop * columns
        if _CODE_BITS.get(type_name) == 4:  # a row of odd length can start inside a byte
            data = unpack_nibbles(data[start // 2 : (stop + 1) // 2])
            start, stop = start % 2, start % 2 + stop - start
        return data[start:stop].reshape(-1, columns)

    return read_rows


def _type(value: ov.Output) -> str:
    return value.get_element_type().to_string()


def _is_constant(value: ov.Output) -> bool:
    return graph.kind(value) == "Constant"


def _is_scalar(value: ov.Output) -> bool:
    return all(size == 1 for size in value.get_shape())
