"""Recognises the small parts of a traced decoder: constants, factors, slices and norms.

Each reader starts at a part's output and walks back. It raises `NotImportedError` at any node that it cannot place.
"""

from typing import NamedTuple

import numpy as np
import openvino as ov

from ovspec.transforms import graph

# These move values about. That they do so as a decoder does is left to the check against OpenVINO's logits.
LAYOUT = ("Reshape", "Transpose", "Unsqueeze", "Broadcast")


class NotImportedError(Exception):
    """A graph that only OpenVINO can run. The message ends "OpenVINO runs it, since ..."."""


class Norm(NamedTuple):
    source: ov.Output
    weight: np.ndarray
    epsilon: float


def require(holds: object, value: ov.Output) -> None:
    if not holds:
        raise NotImportedError(f"its graph has a {graph.kind(value)} in an unknown role")


def operands(value: ov.Output, kind: str) -> list[ov.Output]:
    require(graph.kind(value) == kind, value)
    return [graph.before_converts(source) for source in graph.sources(value)]


def same(first: ov.Output, second: ov.Output) -> bool:
    return graph.identity(first) == graph.identity(second)


def skip(value: ov.Output, *kinds: str) -> ov.Output:
    while graph.kind(value) in (*kinds, "Convert"):
        value = graph.sources(value)[0]
    return value


def is_input(value: ov.Output, name: str) -> bool:
    return graph.kind(value) == "Parameter" and name in value.get_names()


def name_of(value: ov.Output) -> str:
    return value.get_node().get_friendly_name()


def width(value: ov.Output) -> int:
    require(value.get_partial_shape()[-1].is_static, value)
    return graph.width(value)


def is_last_axis(axis: float, value: ov.Output) -> bool:
    return axis in (-1, len(value.get_partial_shape()) - 1)


def constant(value: ov.Output) -> np.ndarray:
    require(graph.is_weight(value), value)
    return graph.read_weight(value).ravel()


def scalar(value: ov.Output) -> float:
    values = constant(value)
    require(len(values) == 1, value)
    return float(values[0])


def split_constant(value: ov.Output, kind: str) -> tuple[ov.Output, np.ndarray] | None:
    """The operands of a sum or a product with one constant, or with one for each channel."""
    if graph.kind(value) != kind:
        return None
    first, second = operands(value, kind)
    if kind != "Divide" and graph.is_weight(first):
        first, second = second, first
    if not graph.is_weight(second):
        return None
    values = constant(second)
    require(len(values) == 1 or len(values) == width(value), value)
    return first, values


def split_factors(value: ov.Output) -> tuple[ov.Output, np.ndarray]:
    """A value without its constant factors, and their product. A norm keeps its weight."""
    value = graph.before_converts(value)
    factors = np.ones(1, np.float32)
    while not is_norm(value):
        if product := split_constant(value, "Multiply"):
            value = product[0]
            factors = factors * product[1]
        elif quotient := split_constant(value, "Divide"):
            value = quotient[0]
            factors = factors / quotient[1]
        else:
            break
    return value, factors


def is_uniform(factors: np.ndarray) -> bool:
    return bool((factors == factors[0]).all())


def split_scalar(value: ov.Output) -> tuple[ov.Output, float]:
    unscaled, factors = split_factors(value)
    require(is_uniform(factors), value)
    return unscaled, float(factors[0])


def read_slice(value: ov.Output) -> tuple[ov.Output, slice]:
    """A Slice, or one part of a split, along the last axis."""
    if graph.kind(value) == "Slice":
        source, *bounds = operands(value, "Slice")
        start, stop, step, axis = map(_bound, bounds)
        require(step == 1, value)
    else:
        source, axis_value, _ = operands(value, "VariadicSplit")
        axis = int(scalar(axis_value))
        parts = value.get_node().outputs()
        # `chunk` is traced with sizes that are known only at run time. They are equal.
        is_known = all(part.get_partial_shape()[-1].is_static for part in parts)
        widths = [graph.width(part) if is_known else width(source) // len(parts) for part in parts]
        start = sum(widths[: value.get_index()])
        stop = start + widths[value.get_index()]
    require(is_last_axis(axis, source), value)
    return source, slice(*slice(start, stop).indices(width(source))[:2])


def _bound(value: ov.Output) -> int:
    """Older exports work a slice's bounds out from a shape, such as half the size of a head."""
    value = skip(value, "Reshape", "Unsqueeze", "Floor")
    if graph.kind(value) == "Divide":
        whole, parts = map(_bound, operands(value, "Divide"))
        return whole // parts
    if graph.kind(value) == "Gather":
        shape, axis, _ = operands(value, "Gather")
        size = operands(shape, "ShapeOf")[0].get_partial_shape()[_bound(axis)]
        require(size.is_static, value)
        return size.get_length()
    return int(scalar(value))


def is_norm(value: ov.Output) -> bool:
    return _normalised(value) is not None


def read_norm(value: ov.Output) -> Norm:
    """weight * (x * (1 / sqrt(mean(x^2) + epsilon))). Export drops a weight that is all ones."""
    normalised = _normalised(value)
    assert normalised is not None
    source, inverse = operands(normalised, "Multiply")
    if graph.kind(inverse) == "Power":
        root, exponent = operands(inverse, "Power")
        require(scalar(exponent) == -1, inverse)
    else:
        one, root = operands(inverse, "Divide")
        require(scalar(one) == 1, inverse)
    mean, epsilon = operands(operands(root, "Sqrt")[0], "Add")
    squares, axis = operands(mean, "ReduceMean")
    squared, exponent = operands(squares, "Power")
    require(same(squared, source) and scalar(exponent) == 2 and is_last_axis(scalar(axis), source), mean)

    weight = np.ones(width(value), np.float32)
    if weighted := split_constant(value, "Multiply"):
        weight *= weighted[1]
    return Norm(source, weight, scalar(epsilon))


def _normalised(value: ov.Output) -> ov.Output | None:
    """If `value` is a norm's output, that norm's x / rms(x)."""
    if graph.kind(value) != "Multiply":
        return None
    if _divides_by_root(value):
        return value
    first, second = operands(value, "Multiply")
    for normalised, weight in ((first, second), (second, first)):
        # With several readers the norm has no weight, and these are AWQ's scales for one of them.
        if _divides_by_root(normalised) and graph.is_weight(weight) and len(graph.readers(normalised)) == 1:
            return normalised
    return None


def _divides_by_root(value: ov.Output) -> bool:
    if graph.kind(value) != "Multiply":
        return False
    inverse = operands(value, "Multiply")[1]
    return graph.kind(inverse) in ("Power", "Divide") and "Sqrt" in map(graph.kind, graph.sources(inverse))
