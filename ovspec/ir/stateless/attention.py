"""Attention over a cache of a fixed size, which is an input. Heads are laid out as [1, head, row, size]."""

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.graph.ops import Attention, Rope, Value
from ovspec.ir.attention import rotate
from ovspec.ir.nodes import columns, ints, softcap, times
from ovspec.ir.stateless.inputs import PAST, RowInputs, mask_name
from ovspec.ir.stateless.ports import Ports


class StatelessAttention:
    context_rows: ov.Node | None = None  # DFlash has no stateless form

    def __init__(self, ports: Ports, row_inputs: RowInputs) -> None:
        self._ports = ports
        self._row_inputs = row_inputs
        self._caches: dict[Value, tuple[ov.Node, ov.Node]] = {}  # by the keys, which several layers may share

    def rope(self, op: Rope, heads: ov.Node) -> ov.Node:
        shape = [1, 1, self._ports.sizes.rows, 2 * len(op.rotation.frequencies)]
        cos, sin = (self._ports.shared(name, shape) for name in self._row_inputs.cos_sin_names(op.rotation))
        return rotate(op, heads, cos, sin)

    def attend(self, op: Attention, queries: ov.Node, keys: ov.Node, values: ov.Node) -> ov.Node:
        """The cache and the new rows each get a product of their own, so that the cache is never copied."""
        if op.keys not in self._caches:
            layer = len(self._caches)
            self._caches[op.keys] = self._past(op, keys, f"{layer}.key"), self._past(op, values, f"{layer}.value")
        past_keys, past_values = self._caches[op.keys]
        rows = self._ports.sizes.rows
        context = self._ports.sizes.context
        heads = op.queries.width // op.head_size

        # The query heads that share a KV head become more rows of it.
        def grouped(x: ov.Node) -> ov.Node:
            return ops.reshape(x, ints(1, op.keys.width // op.head_size, -1, 0), True)

        def by_head(x: ov.Node) -> ov.Node:
            return ops.reshape(x, ints(1, heads, rows, 0), True)

        queries = grouped(times(queries, op.scale))
        scores = by_head(ops.concat([ops.matmul(queries, part, False, True) for part in (past_keys, keys)], -1))
        if op.softcap:
            scores = softcap(scores, op.softcap)
        scores = ops.add(scores, self._ports.shared(mask_name(op.window), [1, 1, rows, context + rows]))
        if op.sinks:
            sinks = np.tile(op.sinks.floats().reshape(1, heads, 1, 1), (1, 1, rows, 1))
            scores = ops.concat([scores, ops.constant(sinks)], -1)
        shares = grouped(ops.softmax(scores, 3))
        from_past = ops.matmul(columns(shares, 0, context), past_values, False, False)
        from_new = ops.matmul(columns(shares, context, context + rows), values, False, False)
        return by_head(ops.add(from_past, from_new))

    def _past(self, op: Attention, new: ov.Node, name: str) -> ov.Node:
        shape = [1, op.keys.width // op.head_size, self._ports.sizes.context, op.head_size]
        self._ports.write_kept(PAST + name, new)
        return self._ports.read_kept(PAST + name, shape)
