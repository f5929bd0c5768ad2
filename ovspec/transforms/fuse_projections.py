"""Joins q/k/v, and gate/up, into one MatMul each: fewer calls, and fewer nodes to reshape."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph


def fuse_projections(model: ov.Model) -> int:
    """Fuse the projections that read one tensor and store their weights alike. Returns how many groups."""
    groups = defaultdict(list)
    projections = [node for node in graph.nodes_of(model, "MatMul") if graph.is_projection(node.output(0))]
    # Later passes look for the LM head. An assistant's shares its input with another projection.
    lm_head = graph.projection_behind(graph.result(model, "logits").input_value(0))
    for node in projections:
        weight = node.input_value(1)
        if lm_head is not None and node.get_instance_id() == lm_head.get_instance_id():
            continue
        if node.get_attributes()["transpose_b"] and len(weight.get_shape()) == 2:  # experts' have a third axis
            groups[graph.identity(node.input_value(0)), _layout(weight, weight.get_shape()[0])].append(node)
    if not projections:
        raise graph.PatternError("any projection")
    fusable = [group for group in groups.values() if len(group) > 1]
    for group in fusable:
        weights = [node.input_value(1) for node in group]
        sizes = [weight.get_shape()[0] for weight in weights]
        # The stack is built in a clone of the first weight, whose marks keep its decompression from being folded.
        weights[0] = ov.Model([weights[0]], []).clone().get_result().input_value(0)
        fused = ops.matmul(group[0].input_value(0), _stack(weights, sizes), False, True)
        for node, part in zip(group, ops.variadic_split(fused, -1, np.array(sizes)).outputs(), strict=True):
            graph.reroute(node.output(0).get_target_inputs(), part)
    model.validate_nodes_and_infer_types()
    return len(fusable)


def _has_rows(value: ov.Output, rows: int) -> bool:
    return len(value.get_shape()) > 1 and value.get_shape()[0] == rows


def _layout(value: ov.Output, rows: int) -> tuple[object, ...]:
    """Everything about a weight and its decompression, but for the row count."""
    kind, shape = graph.kind(value), list(value.get_shape())
    ends_inside_a_byte = kind == "Constant" and np.prod(shape) * value.get_element_type().bitwidth % 8
    if (kind == "Transpose" or ends_inside_a_byte) and _has_rows(value, rows):
        return graph.identity(value)  # cannot be stacked, so equal to no other
    inputs = graph.sources(value)[: 1 if kind == "Reshape" else None]
    shared = value.get_node().get_data().tobytes() if kind == "Constant" and not _has_rows(value, rows) else None
    described = (kind, value.get_element_type().get_type_name(), *shape[1:], shared)
    return described + tuple(_layout(source, rows) for source in inputs)


def _stack(values: Sequence[ov.Output], sizes: Sequence[int]) -> ov.Output:
    first = values[0]
    if not _has_rows(first, sizes[0]):
        return first
    shape = [sum(sizes), *list(first.get_shape())[1:]]
    if graph.kind(first) == "Constant":
        # Raw bytes, since NumPy has no 4-bit or bfloat16 type.
        stacked = ov.Tensor(first.get_element_type(), shape)
        parts = [value.get_node().data.reshape(-1).view(np.uint8) for value in values]
        np.concatenate(parts, out=stacked.data.reshape(-1).view(np.uint8))
        return ov.op.Constant(stacked).output(0)
    node = first.get_node()
    operands = [_stack(operand, sizes) for operand in zip(*map(graph.sources, values), strict=True)]
    if graph.kind(first) == "Reshape":
        operands[1] = ops.constant(np.array(shape)).output(0)
    for port, operand in zip(node.inputs(), operands, strict=True):
        port.replace_source_output(operand)
    node.validate_and_infer_types()
    return first
