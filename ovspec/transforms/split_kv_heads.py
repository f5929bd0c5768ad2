"""Lays keys and values out by head with no Transpose, which the compiler for Meteor Lake's NPU fails on."""

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph

_ROWS_AXIS, _HEADS_AXIS = 1, 2


def split_kv_heads(model: ov.Model) -> None:
    """From [batch, row, head, size] to [batch, head, row, size], by cutting the heads apart and joining them again.

    The plugin then leaves the values' layout alone, which avoids a second failure there, and may cost some speed.
    """
    states = graph.nodes_of(model, "ReadValue")
    if not states:
        raise graph.PatternError("a KV cache")
    heads = states[0].get_output_partial_shape(0)[1].get_length()
    for transpose in graph.nodes_of(model, "Transpose"):
        source = transpose.input_value(0)
        shape = source.get_partial_shape()
        if len(shape) != 4 or shape[_HEADS_AXIS] != heads or shape[_ROWS_AXIS].is_static:
            continue
        parts = ops.split(source, _HEADS_AXIS, heads).outputs()
        by_head = [ops.reshape(part, np.array([0, 1, -1, graph.width(source)]), True) for part in parts]
        graph.reroute(transpose.output(0).get_target_inputs(), ops.concat(by_head, 1).output(0))
    model.validate_nodes_and_infer_types()
