"""Reads the small parts of a decoder's graph: constants, weights, projections and norms.

Each reader starts at a part's output and walks back. It raises `UnsupportedError` at any node that it cannot place.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import openvino as ov

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels.packing import FLOAT_BITS, Weights, unpack_nibbles
from ovspec.transforms import graph

_INTEGER_TYPES = {"u8": (8, False), "i8": (8, True), "u4": (4, False), "i4": (4, True)}  # bits, and whether signed


class Projection(NamedTuple):
    source: ov.Output
    weights: Weights
    constant: tuple[int, int]  # the identity of its stored values


class RmsNorm(NamedTuple):
    source: ov.Output
    weight: np.ndarray
    epsilon: float


def require(holds: object, value: ov.Output) -> None:
    if not holds:
        raise UnsupportedError(f"its graph has a {graph.kind(value)} in an unknown role")


def operands(value: ov.Output, kind: str) -> list[ov.Output]:
    require(graph.kind(value) == kind, value)
    return [graph.before_converts(source) for source in graph.sources(value)]


def same(first: ov.Output, second: ov.Output) -> bool:
    return graph.identity(first) == graph.identity(second)


def skip(value: ov.Output, *kinds: str) -> ov.Output:
    while graph.kind(value) in (*kinds, "Convert"):
        value = graph.sources(value)[0]
    return value


def constant(value: ov.Output) -> np.ndarray:
    require(graph.is_weight(value), value)
    return graph.read_weight(value).ravel()


def scalar(value: ov.Output) -> float:
    values = constant(value)
    require(len(values) == 1, value)
    return float(values[0])


def width(value: ov.Output) -> int:
    require(value.get_partial_shape()[-1].is_static, value)
    return graph.width(value)


def split_constant(value: ov.Output, kind: str) -> tuple[ov.Output, np.ndarray] | None:
    """The operands of a sum or product with a constant for each channel."""
    if graph.kind(value) == kind:
        for other, fixed in (pair := operands(value, kind), pair[::-1]):
            if graph.is_weight(fixed):
                values = constant(fixed)
                require(len(values) in (1, width(value)), value)
                return other, np.broadcast_to(values, width(value))
    return None


def split_factors(value: ov.Output, size: int | None = None) -> tuple[ov.Output, np.ndarray]:
    """A value without its constant factors, such as a norm's weight or AWQ's scales, and their product."""
    value = graph.before_converts(value)
    factors = np.ones(size or width(value), np.float32)
    while found := split_constant(value, "Multiply"):
        value, factors = found[0], factors * found[1]
    return value, factors


def split_scalar(value: ov.Output) -> tuple[ov.Output, float]:
    """A value without the one number that it is multiplied or divided by, and that as a factor."""
    if found := split_constant(value, "Divide"):
        value, factors = found[0], 1 / found[1]
    else:
        value, factors = split_factors(value)
    require((factors == factors[0]).all(), value)
    return value, float(factors[0])


def with_input_scales(weights: Weights, factors: np.ndarray) -> Weights:
    return replace(weights, input_scales=None if (factors == 1).all() else factors)


def read_slice(value: ov.Output) -> tuple[ov.Output, slice]:
    """A Slice, or one part of a split, along the last axis."""
    if graph.kind(value) == "Slice":
        source, *bounds = operands(value, "Slice")
        start, stop, step, axis = (int(scalar(bound)) for bound in bounds)
        require(step == 1, value)
    else:
        source, axis_value, _ = operands(value, "VariadicSplit")
        parts = value.get_node().outputs()
        start = sum(_part_width(part, source, len(parts)) for part in parts[: value.get_index()])
        stop, axis = start + _part_width(value, source, len(parts)), int(scalar(axis_value))
    require(axis in (-1, len(source.get_partial_shape()) - 1), value)
    return source, slice(*slice(start, stop).indices(width(source))[:2])


def _part_width(part: ov.Output, source: ov.Output, count: int) -> int:
    """`chunk` is traced with sizes that are known only at run time. They are equal."""
    return graph.width(part) if part.get_partial_shape()[-1].is_static else width(source) // count


def read_projection(value: ov.Output, *, may_be_float: bool = False) -> Projection:
    """A MatMul with weights and perhaps a bias, or some of its outputs, as in Phi-3's joined projections."""
    if graph.kind(value) in ("Slice", "VariadicSplit"):
        whole, outputs = read_slice(value)
        projection = read_projection(whole)
        return projection._replace(weights=projection.weights.only(outputs))
    value, bias = split_constant(value, "Add") or (value, None)
    source, stored = operands(value, "MatMul")
    attributes = value.get_node().get_attributes()
    require(attributes["transpose_b"] and not attributes["transpose_a"], value)
    weights, identity = read_weights(stored, may_be_float=may_be_float)
    source, factors = split_factors(source, weights.inputs)
    return Projection(source, with_input_scales(replace(weights, bias=bias), factors), identity)


def read_weights(value: ov.Output, *, may_be_float: bool = False) -> tuple[Weights, tuple[int, int]]:
    """An [output, input] matrix as NNCF compresses it, and the identity of its stored values."""
    require(graph.is_weight(value) and len(value.get_shape()) == 2, value)
    outputs, inputs = value.get_shape()
    stored = skip(value, "Reshape", "Multiply", "Subtract")
    type_name = stored.get_element_type().to_string()
    if type_name not in _INTEGER_TYPES:
        if not may_be_float:
            raise UnsupportedError("its weights are not int8 or int4")
        unused = np.empty((outputs, 0))
        return Weights(FLOAT_BITS, graph.read_weight(value)[:, None], False, unused, unused), graph.identity(stored)

    require(graph.kind(stored) == "Constant" and len(stored.get_shape()) in (2, 3), stored)
    require(stored.get_shape()[0] == outputs, stored)
    group_size = stored.get_shape()[-1]
    by_group = (outputs, inputs // group_size)
    centred, scale = operands(skip(value, "Reshape"), "Multiply")
    scales = _for_each_group(scale, stored)
    zero_points = np.zeros(1)
    if not same(centred, stored):
        integers, zero_point = operands(centred, "Subtract")
        require(same(integers, stored), centred)
        zero_points = _for_each_group(zero_point, stored)
    # The packed form keeps scales in FP16, and pads a group with its zero point.
    require(np.array_equal(scales, scales.astype(np.float16), equal_nan=True), scale)
    require(np.array_equal(zero_points, zero_points.astype(np.uint8)), centred)

    bits, is_signed = _INTEGER_TYPES[type_name]
    values = stored.get_node().data.reshape(-1).view(np.uint8)
    if bits == 4 and group_size % 2:  # its groups would start inside a byte
        values = unpack_nibbles(values)[: outputs * inputs]
        if is_signed:
            values = ((values << 4).view(np.int8) >> 4).view(np.uint8)
        bits = 8
    scales = np.broadcast_to(scales.astype(np.float16), by_group)
    zero_points = np.broadcast_to(zero_points.astype(np.uint8), by_group)
    return Weights(bits, values.reshape(*by_group, -1), is_signed, scales, zero_points), graph.identity(stored)


def _for_each_group(value: ov.Output, stored: ov.Output) -> np.ndarray:
    values, shape = constant(value), list(stored.get_shape())
    if len(values) == 1:
        return values
    require(list(value.get_shape()) == [*shape[:-1], 1], value)
    return values.reshape(shape[0], -1)


def is_norm(value: ov.Output) -> bool:
    return graph.kind(split_factors(value)[0]) == "Multiply"


def read_norm(value: ov.Output) -> RmsNorm:
    """weight * (x * (1 / sqrt(mean(x^2) + epsilon)))."""
    value, weight = split_factors(value)
    source, inverse = operands(value, "Multiply")
    if graph.kind(inverse) == "Power":
        root, exponent = operands(inverse, "Power")
        require(scalar(exponent) == -1, inverse)
    else:
        one, root = operands(inverse, "Divide")
        require(scalar(one) == 1, inverse)
    mean, epsilon = operands(operands(root, "Sqrt")[0], "Add")
    squares, axis = operands(mean, "ReduceMean")
    squared, exponent = operands(squares, "Power")
    is_last_axis = scalar(axis) in (-1, len(source.get_partial_shape()) - 1)
    require(same(squared, source) and scalar(exponent) == 2 and is_last_axis, mean)
    return RmsNorm(source, weight, scalar(epsilon))
