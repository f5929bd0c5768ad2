"""Turns each compact matrix into int8 in groups, with the same values, so that other passes and the plugins know it."""

from collections.abc import Callable

import numpy as np
import openvino as ov

from ovspec.graph.weights import unpack_nibbles
from ovspec.ir.writing import COMPACT
from ovspec.transforms import graph

# The graph adds codes up as i32, but they fit in a byte.
_UNPACKERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "u1": np.unpackbits,
    "u4": unpack_nibbles,
    "i32": lambda values: values.astype(np.uint8),
}


def compact_matrices(model: ov.Model) -> list[ov.Node]:
    return [node for node in graph.nodes_of(model, "Multiply") if node.get_friendly_name().endswith(COMPACT)]


def widen_compact(model: ov.Model) -> None:
    """Each such weight then takes a byte."""
    for product in compact_matrices(model):
        levels, scales = product.input_values()
        for value in (graph.before_converts(levels), scales):
            values = ov.Tensor(value.get_element_type(), value.get_shape())
            values.data[...] = _compute(value)
            graph.reroute(value.get_target_inputs(), ov.op.Constant(values).output(0))


def _compute(value: ov.Output) -> np.ndarray:
    """Of the few kinds of nodes that ir/writing.py uses. OpenVINO's own folding takes many times as long."""
    shape = list(value.get_shape())
    if graph.kind(value) == "Constant":
        unpack = _UNPACKERS.get(value.get_element_type().to_string(), np.asarray)
        return unpack(value.get_node().data.reshape(-1)).reshape(shape)
    first, *others = map(_compute, graph.sources(value))
    match graph.kind(value):
        case "Gather":  # `translate` is the quickest way to look bytes up
            return np.frombuffer(others[0].tobytes().translate(first.tobytes().ljust(256)), np.int8).reshape(shape)
        case "Add":
            return first + others[0]
        case "Multiply":
            return first * others[0]
    return first.reshape(shape)  # a Convert changes no value, so its type can be left to NumPy
