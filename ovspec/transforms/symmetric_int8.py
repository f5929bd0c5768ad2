"""Rounds asymmetric int8 weights to symmetric ones, since the others are reported to crash the NPU."""

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph

_LARGEST = 127
_ROWS_AT_ONCE = 1024  # so that no matrix exists in floats as a whole


def make_int8_symmetric(model: ov.Model) -> int:
    """Returns how many matrices had zero points. Each weight moves by at most half a step of its new scale."""
    count = 0
    for product in graph.nodes_of(model, "Multiply"):
        centred, scale = product.input_values()
        if graph.kind(centred) != "Subtract" or not graph.is_weight(product.output(0)):
            continue
        stored, zero_point = graph.sources(centred)
        stored = graph.before_converts(stored)
        if graph.kind(stored) != "Constant" or stored.get_element_type() != ov.Type.u8:
            continue
        values, stretches = _centre(stored.get_node().data, graph.read_weight(zero_point))
        float_type = product.get_element_type()
        scales = (graph.read_weight(scale) * stretches).astype(float_type.to_dtype())
        product.input(0).replace_source_output(ops.convert(ops.constant(values), float_type).output(0))
        product.input(1).replace_source_output(ops.constant(scales).output(0))
        count += 1
    return count


def _centre(stored: np.ndarray, zero_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Signed values, and the factor by which each group's scale grows."""
    shape = stored.shape
    zero_points = np.broadcast_to(zero_points, (*shape[:-1], 1)).reshape(-1, 1)
    stored = stored.reshape(-1, shape[-1])
    values = np.empty(stored.shape, np.int8)
    stretches = np.empty(zero_points.shape, np.float32)
    for start in range(0, len(stored), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        centred = stored[rows] - zero_points[rows]
        stretches[rows] = np.maximum(np.abs(centred).max(-1, keepdims=True) / _LARGEST, 1)
        values[rows] = np.rint(centred / stretches[rows])
    return values.reshape(shape), stretches.reshape(*shape[:-1], 1)
