"""The graph of an embedder or a reranker: from a batch of whole texts, padded on the right, to their hidden states.

It has no state, so it can be given static shapes. Heads are laid out as [batch, head, row, size].
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.utils.node_factory import NodeFactory

from ovspec.graph.model import Model
from ovspec.graph.ops import Attention, BidirectionalAttention, Rope, Rotation
from ovspec.graph.weights import Weight
from ovspec.ir.attention import rotate
from ovspec.ir.experts import mix_all_experts
from ovspec.ir.lowering import HIDDEN_OUT, TOKEN_TYPES, Layers, Lowering
from ovspec.ir.nodes import FP16_LOWEST, ints, new_input, new_result, scalar, size_of, softcap, times
from ovspec.ir.stateful import ACTIVATION_SCALE, Matrices
from ovspec.ir.stateless.inputs import RowInputs, cos_sin

_PADDING = "padding_mask"  # added to the scores: zero for a token, and very low for padding


def lower_whole_texts(model: Model, matrices: Matrices) -> ov.Model:
    matrix = cache(matrices.matrix)
    attention = _WholeTextAttention(RowInputs(model))
    lowering = Lowering(matrix, Layers(attention, None, partial(mix_all_experts, matrix=matrix)), (-1, -1))
    for op in model.ops_for([model.normed]):
        lowering.add(op)
    inputs = [lowering.tokens, lowering.token_types, *attention.inputs.values(), *matrices.parameters]
    result = new_result(HIDDEN_OUT, lowering.flat(model.normed))
    graph = ov.Model([result], [one for one in inputs if one is not None], "model")
    if model.streams:  # which only a decoder has
        graph.set_rt_info(ACTIVATION_SCALE, ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
    return graph


class BatchInputs:
    """The values of that graph's inputs. A graph has only those that its model needs."""

    def __init__(self, model: Model) -> None:
        self._rotations = {op.rotation for op in model.ops_of(Rope)}
        self._row_inputs = RowInputs(model)

    def values(self, texts: Sequence[np.ndarray], rows: int) -> dict[str, np.ndarray]:
        """Each text is a row of token ids above a row of token types."""
        token_ids = np.zeros((len(texts), rows), np.int64)
        token_types = np.zeros((len(texts), rows), np.int32)
        padding = np.full((len(texts), 1, 1, rows), FP16_LOWEST)
        for index, (ids, types) in enumerate(texts):
            token_ids[index, : len(ids)] = ids
            token_types[index, : len(ids)] = types
            padding[index, :, :, : len(ids)] = 0
        found: dict[str, np.ndarray] = {"input_ids": token_ids, TOKEN_TYPES: token_types, _PADDING: padding}
        for rotation in self._rotations:
            tables = cos_sin(rotation, np.arange(rows, dtype=np.float32))
            found.update(zip(self._row_inputs.cos_sin_names(rotation), tables, strict=True))
        return found


class _WholeTextAttention:
    context_rows: ov.Node | None = None  # which is DFlash's

    def __init__(self, row_inputs: RowInputs) -> None:
        self.inputs: dict[str, ov.op.Parameter] = {}
        self._row_inputs = row_inputs
        self._rows: ov.Node | None = None
        self._mask = cache(self._new_mask)  # layers that are alike share one

    def rope(self, op: Rope, heads: ov.Node) -> ov.Node:
        return rotate(op, heads, *self._cos_sin(op.rotation))

    def attend(self, op: Attention, queries: ov.Node, keys: ov.Node, values: ov.Node) -> ov.Node:
        if self._rows is None:
            self._rows = size_of(queries, 2)
        bias = op.distance_bias if isinstance(op, BidirectionalAttention) else None
        mask = self._mask(not isinstance(op, BidirectionalAttention), op.window, bias)
        keys = for_each_query_head(op, keys)
        values = for_each_query_head(op, values)
        if op.softcap:  # OpenVINO's attention node has none
            scores = softcap(times(ops.matmul(queries, keys, False, True), op.scale), op.softcap)
            return ops.matmul(ops.softmax(ops.add(scores, mask), -1), values, False, False)
        inputs = [queries, keys, values, mask, ops.constant(np.float32(op.scale))]
        return NodeFactory("opset13").create("ScaledDotProductAttention", inputs, {"causal": False})

    def _input(self, name: str, shape: list[int]) -> ov.Node:
        if name not in self.inputs:
            self.inputs[name] = new_input(name, ov.Type.f32, shape)
        return self.inputs[name]

    def _cos_sin(self, rotation: Rotation) -> list[ov.Node]:
        shape = [1, 1, -1, 2 * len(rotation.frequencies)]
        return [self._input(name, shape) for name in self._row_inputs.cos_sin_names(rotation)]

    def _new_mask(self, is_causal: bool, window: int | None, bias: Weight | None) -> ov.Node:
        if is_causal:  # padding comes last, so no token sees it
            distances = self._distances()
            visible = ops.less_equal(distances, np.int32(0))
            if window:
                visible = ops.logical_and(visible, ops.greater(distances, np.int32(-window)))
            return ops.select(visible, np.float32(0), FP16_LOWEST)
        mask = self._input(_PADDING, [-1, 1, 1, -1])
        if window:
            mask = ops.select(ops.less(ops.absolute(self._distances()), np.int32(window)), mask, FP16_LOWEST)
        if bias:
            reach = bias.shape[0] // 2
            rows = ops.add(ops.clamp(ops.squeeze(self._distances(), ints(0, 1)), -reach, reach), np.int32(reach))
            mask = ops.add(mask, ops.gather(ops.constant(bias.floats().T[None].copy()), rows, scalar(2)))
        return mask

    def _distances(self) -> ov.Node:
        """[1, 1, query, key]: how far the key comes after the query."""
        positions = ops.range(scalar(0), ops.squeeze(self._rows, ints(0)), scalar(1), "i32")
        return ops.subtract(ops.unsqueeze(positions, ints(0, 1, 2)), ops.unsqueeze(positions, ints(0, 1, 3)))


def for_each_query_head(op: Attention, heads: ov.Node) -> ov.Node:
    repeats = op.queries.width // op.keys.width
    if repeats == 1:
        return heads
    kv_heads = np.arange(op.keys.width // op.head_size).repeat(repeats)
    return ops.gather(heads, ops.constant(kv_heads), scalar(1))
