"""Rotary embeddings, masks and the KV cache of one graph. Heads are laid out as [batch, head, row, size].

OpenVINO's passes for paging, for fusing and for the NPU know only the nodes that optimum-intel traces, in its order.
"""

from functools import cache

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.op.util import Variable, VariableInfo
from openvino.utils.node_factory import NodeFactory

from ovspec.graph.ops import Attention, Lookahead, Rope, Rotation, Value
from ovspec.ir.nodes import FP16_LOWEST, columns, ints, new_input, scalar, size_of, softcap, times


class AttentionLayers:
    def __init__(self) -> None:
        self.attention_mask = new_input("attention_mask", ov.Type.i64, [-1, -1])
        self.position_ids = new_input("position_ids", ov.Type.i64, [-1, -1])
        self.beam_idx = new_input("beam_idx", ov.Type.i32, [-1])
        self.sinks: list[ov.Node] = []
        self.context_rows: ov.Node | None = None  # how many come before DFlash's block
        self._caches: dict[Value, tuple[ov.Node, ov.Node]] = {}  # by the keys, which several layers may share
        self._batch = size_of(self.position_ids, 0)
        self._new_rows = size_of(self.position_ids, 1)
        self._all_rows = size_of(self.attention_mask, 1)
        # Layers that are alike share these nodes.
        self._cos_sin = cache(self._new_cos_sin)
        self._mask = cache(self._new_mask)
        self._block_mask = cache(self._new_block_mask)

    def take_sizes_from(self, embedded: ov.Node) -> None:
        """The NPU plugin makes a subgraph of whatever depends on the inputs' sizes alone, and cannot compile that."""
        self._batch = size_of(embedded, 0)
        self._new_rows = size_of(embedded, 1)

    def rope(self, op: Rope, heads: ov.Node) -> ov.Node:
        return rotate(op, heads, *self._cos_sin(op.rotation))

    def attend(self, op: Attention, queries: ov.Node, keys: ov.Node, values: ov.Node) -> ov.Node:
        if op.keys not in self._caches:
            layer = len(self._caches)
            self._caches[op.keys] = self._cached(op, keys, f"{layer}.key"), self._cached(op, values, f"{layer}.value")
        keys, values = (self._for_each_query_head(op, cached) for cached in self._caches[op.keys])
        mask = self._block_mask(op.window, op.lookahead) if op.lookahead else self._mask(op.window)
        if op.softcap:  # OpenVINO's attention node has none, so such a model cannot be paged
            scores = softcap(times(ops.matmul(queries, keys, False, True), op.scale), op.softcap)
            return ops.matmul(ops.softmax(ops.add(scores, mask), -1), values, False, False)
        inputs = [queries, keys, values, mask, ops.constant(np.float32(op.scale))]
        if op.sinks:
            inputs.append(ops.constant(op.sinks.floats().reshape(1, -1, 1, 1)))
        return NodeFactory("opset13").create("ScaledDotProductAttention", inputs, {"causal": False})

    def read_state(self, name: str, shape: list[int]) -> tuple[ov.Node, Variable]:
        """One for each sequence, which starts as zeros. An axis that grows is -1, and starts empty."""
        info = VariableInfo()
        info.data_shape = ov.PartialShape([-1, *shape])
        info.data_type = ov.Type.f32
        info.variable_id = name
        variable = Variable(info)
        first_shape = ops.concat([self._batch, *(ints(max(size, 0)) for size in shape)], 0)
        state = ops.read_value(ops.broadcast(np.float32(0), first_shape), variable)
        return ops.gather(state, self.beam_idx, scalar(0)), variable

    def _new_cos_sin(self, rotation: Rotation) -> tuple[ov.Node, ov.Node]:
        frequencies = ops.constant(np.array(rotation.frequencies, np.float32)[None, :, None])
        positions = ops.convert(ops.unsqueeze(self.position_ids, scalar(1)), ov.Type.f32)
        if rotation.shift:
            positions = ops.add(positions, np.float32(rotation.shift))
        angles = ops.transpose(ops.matmul(frequencies, positions, False, False), ints(0, 2, 1))
        angles = ops.concat([angles, angles], -1)

        def for_all_heads(table: ov.Node) -> ov.Node:
            return ops.unsqueeze(table if rotation.gain == 1 else times(table, rotation.gain), scalar(1))

        return for_all_heads(ops.cos(angles)), for_all_heads(ops.sin(angles))

    def _cached(self, op: Attention, new: ov.Node, name: str) -> ov.Node:
        """The state, with the new rows added to it."""
        kv_heads = op.keys.width // op.head_size
        # The NPU plugin takes this name apart.
        state, variable = self.read_state(f"past_key_values.{name}present.{name}", [kv_heads, -1, op.head_size])
        whole = ops.concat([state, new], -2)
        self.sinks.append(ops.assign(whole, variable))
        return whole

    def _for_each_query_head(self, op: Attention, heads: ov.Node) -> ov.Node:
        kv_heads = op.keys.width // op.head_size
        repeats = op.queries.width // op.keys.width
        if repeats == 1:
            return heads
        shape = ops.concat([self._batch, ints(kv_heads), ints(repeats), self._all_rows, ints(op.head_size)], 0)
        repeated = ops.broadcast(ops.unsqueeze(heads, scalar(2)), shape, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(repeated, ints(0, kv_heads * repeats, -1, op.head_size), True)

    def _new_mask(self, window: int | None) -> ov.Node:
        """By the rows of the cache. The back ends that leave masked rows in it give windows a mask of their own."""
        new_rows = ops.squeeze(self._new_rows, ints(0))
        first_query = ops.subtract(ops.squeeze(self._all_rows, ints(0)), new_rows)
        end = ops.add(first_query, new_rows)
        keys = ops.unsqueeze(ops.range(scalar(0), end, scalar(1), "i64"), ints(0, 1, 2))
        queries = ops.unsqueeze(ops.range(first_query, end, scalar(1), "i64"), ints(0, 1, 3))
        is_past = ops.less_equal(keys, queries)
        if not window:
            return _additive(ops.logical_and(is_past, self._is_live()))

        # Paging finds the window, as GenAI needs it to, only under just this chain of nodes.
        always = ops.constant(np.array(True))
        in_window = ops.greater(keys, ops.add(queries, ops.constant(np.full((1, 1, 1, 1), -window, np.int64))))
        in_reach = ops.bitwise_and(always, ops.bitwise_and(ops.bitwise_and(always, in_window), is_past))
        shape = ops.concat([self._batch, ints(1), self._new_rows, self._all_rows], 0)
        visible = ops.broadcast(ops.bitwise_and(in_reach, self._is_live()), shape, broadcast_spec="BIDIRECTIONAL")
        return ops.slice(_additive(visible), ints(0), self._all_rows, ints(1), ints(3))

    def _new_block_mask(self, window: int | None, lookahead: Lookahead) -> ov.Node:
        """By position, since earlier blocks stay in the cache as masked rows."""
        keys = ops.unsqueeze(ops.subtract(ops.cumsum(self.attention_mask, scalar(1)), scalar(1)), ints(1, 2))
        queries = ops.unsqueeze(self.position_ids, ints(1, 3))
        last = queries if lookahead.is_causal else ops.add(queries, self._all_rows)
        visible = ops.logical_and(self._is_live(), ops.less_equal(keys, last))
        if not window:
            return _additive(visible)
        end = ops.add(queries, scalar(1))
        if lookahead.window_ends_at_anchor:
            end = ops.gather(queries, self.context_rows, scalar(2))
        return _additive(ops.logical_and(visible, ops.greater_equal(keys, ops.subtract(end, scalar(window)))))

    def _is_live(self) -> ov.Node:
        return ops.convert(ops.unsqueeze(self.attention_mask, ints(1, 2)), ov.Type.boolean)


def rotate(op: Rope, heads: ov.Node, cos: ov.Node, sin: ov.Node) -> ov.Node:
    half = len(op.rotation.frequencies)
    is_partial = 2 * half < op.head_size
    x = columns(heads, 0, 2 * half) if is_partial else heads
    negated = ops.multiply(columns(x, half), np.float32(-1))
    swapped = ops.concat([negated, columns(x, 0, half)], -1)
    turned = ops.add(ops.multiply(x, cos), ops.multiply(swapped, sin))
    return ops.concat([turned, columns(heads, 2 * half)], -1) if is_partial else turned


def _additive(visible: ov.Node) -> ov.Node:
    return ops.select(visible, np.float32(0), FP16_LOWEST)
