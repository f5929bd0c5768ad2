"""Layers with a state of a fixed size, in the nodes that OpenVINO's passes for fusing and paging know them by."""

from collections import Counter

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.op.util import Variable

from ovspec.graph.ops import L2_EPSILON, Convolution, DeltaRule
from ovspec.ir.attention import AttentionLayers
from ovspec.ir.nodes import activate, floats, ints, rows_from, scalar, size_of, swap_rows_and_heads

_SWAP_ROWS_AND_COLUMNS = (0, 2, 1)
_ROW_AXIS = 2  # once the heads come first


class RecurrentLayers:
    def __init__(self, attention: AttentionLayers) -> None:
        self.sinks: list[ov.Node] = []
        self._attention = attention
        self._counts: Counter[str] = Counter()

    def convolve(self, op: Convolution, x: ov.Node) -> ov.Node:
        """Its state holds one row more than is read again, as the paged form does."""
        state, variable = self._read_state("conv", op.x.width, op.taps)
        new = ops.transpose(x, ints(*_SWAP_ROWS_AND_COLUMNS))
        whole = ops.concat([state, new], -1)
        self.sinks.append(ops.assign(rows_from(whole, ints(-op.taps), _ROW_AXIS), variable))
        sums = ops.group_convolution(whole, ops.constant(op.weight.floats()[:, None]), [1], [0], [0], [1])
        if op.bias:
            sums = ops.add(sums, ops.constant(op.bias.floats()[None, :, None]))
        own = rows_from(sums, ops.multiply(size_of(new, _ROW_AXIS), ints(-1)), _ROW_AXIS)
        return ops.transpose(activate(own, op.activation), ints(*_SWAP_ROWS_AND_COLUMNS))

    def apply_delta_rule(
        self, op: DeltaRule, queries: ov.Node, keys: ov.Node, values: ov.Node, decays: ov.Node, strengths: ov.Node
    ) -> ov.Node:
        value_size = op.values.width // op.heads
        values = swap_rows_and_heads(ops.reshape(values, ints(0, 0, op.heads, value_size), True))
        queries = unit_heads(op, queries)
        key_size = ops.convert(ops.gather(ops.shape_of(queries), scalar(3), scalar(0)), ov.Type.f32)
        by_row = [
            ops.divide(queries, ops.power(key_size, np.float32(0.5))),  # a constant would not be recognised
            unit_heads(op, keys),
            values,
            ops.transpose(log_decays(op, decays), ints(*_SWAP_ROWS_AND_COLUMNS)),
            ops.transpose(ops.sigmoid(strengths), ints(*_SWAP_ROWS_AND_COLUMNS)),
        ]
        state, variable = self._read_state("ssm", op.heads, op.key_size, value_size)
        outputs, last_state = _loop(by_row, state, ops.shape_of(values))
        self.sinks.append(ops.assign(state, variable))
        self.sinks[-1].input(0).replace_source_output(last_state)  # `assign` takes only a node's first output
        return ops.reshape(swap_rows_and_heads(outputs), ints(0, 0, op.values.width), True)

    def _read_state(self, kind: str, *shape: int) -> tuple[ov.Node, Variable]:
        name = f"{kind}.{self._counts[kind]}"
        self._counts[kind] += 1
        return self._attention.read_state(f"cache_params.past.{name}cache_params.present.{name}", list(shape))


def log_decays(op: DeltaRule, decays: ov.Node) -> ov.Node:
    steps = ops.softplus(ops.add(decays, floats(op.decay_biases.floats(), 3)))
    return ops.multiply(floats(-np.exp(op.log_rates.floats()), 3), steps)


def unit_heads(op: DeltaRule, x: ov.Node) -> ov.Node:
    """One for each value head."""
    heads = ops.reshape(x, ints(0, 0, op.keys.width // op.key_size, op.key_size), True)
    if op.key_heads != list(range(op.heads)):
        heads = ops.gather(heads, ints(*op.key_heads), scalar(2))
    squares = ops.reduce_sum(ops.multiply(heads, heads), ints(-1), True)
    inverse = ops.divide(floats(1, 4), ops.sqrt(ops.add(squares, floats(L2_EPSILON, 4))))
    return swap_rows_and_heads(ops.multiply(heads, inverse))


def _loop(by_row: list[ov.Node], state: ov.Node, output_shape: ov.Node) -> tuple[ov.Output, ov.Output]:
    """The delta rule over the rows. Returns their outputs, and the state after the last."""
    shapes = [[-1, -1, 1, -1]] * 3 + [[-1, -1, 1]] * 2
    query, key, value, log_decay, strength = sliced = [ops.parameter(shape, np.float32) for shape in shapes]
    row = ops.parameter([], np.int32)
    old_state, old_outputs = (ops.parameter([-1] * 4, np.float32) for _ in range(2))

    def as_column(x: ov.Node) -> ov.Node:
        return ops.unsqueeze(ops.squeeze(x, np.int32(_ROW_AXIS)), np.int32(-1))

    key_column = as_column(key)
    decayed = ops.multiply(old_state, ops.unsqueeze(ops.exp(log_decay), np.int32(-1)))
    recalled = ops.reduce_sum(ops.multiply(decayed, key_column), np.int32(-2), False)
    correction = ops.multiply(ops.subtract(ops.squeeze(value, np.int32(_ROW_AXIS)), recalled), strength)
    new_state = ops.add(decayed, ops.multiply(key_column, ops.unsqueeze(correction, np.int32(-2))))
    output = ops.reduce_sum(ops.multiply(new_state, as_column(query)), np.int32(-2), True)
    new_outputs = ops.scatter_update(old_outputs, ops.unsqueeze(row, np.int32(0)), output, np.int32(_ROW_AXIS))

    results = [ops.result(node) for node in (ops.constant([True], dtype=bool), new_state, new_outputs)]
    row_count = ops.convert(ops.gather(output_shape, scalar(_ROW_AXIS), scalar(0)), ov.Type.i32)
    loop = ops.loop(row_count, ops.constant(True, dtype=bool))
    loop.set_function(ov.Model(results, [row, *sliced, old_state, old_outputs], "delta_rule"))
    for parameter, whole in zip(sliced, by_row, strict=True):
        loop.set_sliced_input(parameter, whole.output(0), 0, 1, 1, -1, _ROW_AXIS)
    loop.set_merged_input(old_state, state.output(0), new_state.output(0))
    loop.set_merged_input(old_outputs, ops.broadcast(np.float32(0), output_shape).output(0), new_outputs.output(0))
    loop.set_special_body_ports([0, 0])
    return loop.get_iter_value(new_outputs.output(0), -1), loop.get_iter_value(new_state.output(0), -1)
