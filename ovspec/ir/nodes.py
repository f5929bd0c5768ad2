"""Short names for the nodes that the lowering writes everywhere."""

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.utils.node_factory import NodeFactory

from ovspec.graph.ops import CLAMP_LIMIT, CLAMPED_STEEPNESS, Activation

FP16_LOWEST = np.float32(-65504)  # in a mask. Minus infinity would make NaN of a row of padding

_TO_THE_END = 2**63 - 1


def ints(*values: int) -> ov.Node:
    return ops.constant(np.array(values, np.int64))


def scalar(value: int) -> ov.Node:
    return ops.constant(np.array(value, np.int64))


def floats(values: float | np.ndarray, rank: int) -> ov.Node:
    """For the last axis of a tensor of that rank."""
    return ops.constant(np.array(values, np.float32).reshape(*[1] * (rank - 1), -1))


def rank_of(x: ov.Node) -> int:
    return len(x.get_output_partial_shape(0))


def times(x: ov.Node, factor: float | np.ndarray) -> ov.Node:
    return ops.multiply(x, floats(factor, rank_of(x)))


def softcap(x: ov.Node, cap: float) -> ov.Node:
    return times(ops.tanh(ops.divide(x, floats(cap, rank_of(x)))), cap)


def activate(x: ov.Node, activation: Activation) -> ov.Node:
    match activation:
        case "silu":  # `ops.swish` adds a second input, which the plugins' patterns do not expect
            return NodeFactory("opset4").create("Swish", [x.output(0)])
        case "gelu_tanh":
            return ops.gelu(x, "TANH")
        case "sigmoid":
            return ops.sigmoid(x)
        case "gelu":
            return ops.gelu(x, "ERF")
        case "relu":
            return ops.relu(x)
        case "tanh":
            return ops.tanh(x)
    return x


def gate(gates: ov.Node, up: ov.Node, activation: Activation) -> ov.Node:
    if activation != "clamped_silu":
        return ops.multiply(activate(gates, activation), up)
    rank = rank_of(up)
    raised = ops.add(ops.clamp(up, -CLAMP_LIMIT, CLAMP_LIMIT), floats(1, rank))
    return ops.multiply(raised, ops.swish(ops.minimum(gates, floats(CLAMP_LIMIT, rank)), np.float32(CLAMPED_STEEPNESS)))


def columns(x: ov.Node, start: int, stop: int = _TO_THE_END, step: int = 1) -> ov.Node:
    return ops.slice(x, ints(start), ints(stop), ints(step), ints(rank_of(x) - 1))


def size_of(x: ov.Node, axis: int) -> ov.Node:
    """As a vector of one number."""
    size = x.get_output_partial_shape(0)[axis]
    return ints(size.get_length()) if size.is_static else ops.gather(ops.shape_of(x), ints(axis), scalar(0))


def shape_of(x: ov.Node) -> ov.Node:
    shape = x.get_output_partial_shape(0)
    return ints(*shape.to_shape()) if shape.is_static else ops.shape_of(x)


def rows_from(x: ov.Node, start: ov.Node, axis: int = 1) -> ov.Node:
    return ops.slice(x, start, ints(_TO_THE_END), ints(1), ints(axis))


def swap_rows_and_heads(x: ov.Node | ov.Output) -> ov.Node:
    return ops.transpose(x, ints(0, 2, 1, 3))


def new_result(name: str, node: ov.Node) -> ov.op.Result:
    result = ops.result(node, name=f"{name}/result")
    result.output(0).set_names({name})  # on the result, so that the name outlasts a pass that rewires it
    return result


def new_input(name: str, element_type: ov.Type, shape: list[int]) -> ov.op.Parameter:
    created = ops.parameter(ov.PartialShape(shape), element_type, name=name)
    created.output(0).set_names({name})
    return created
