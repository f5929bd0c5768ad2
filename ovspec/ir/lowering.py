"""From ops to OpenVINO's nodes: one method for each op."""

from collections.abc import Callable
from functools import singledispatchmethod
from typing import NamedTuple, Protocol

import numpy as np
import openvino as ov
from openvino import opset13 as opset

from ovspec.errors import ModelError
from ovspec.graph import ops
from ovspec.graph.model import Model
from ovspec.graph.ops import Value
from ovspec.graph.weights import Borrowed, Weight
from ovspec.ir import nodes
from ovspec.ir.nodes import floats, ints, new_input, rank_of, swap_rows_and_heads, times

# The NPU plugin knows these by name.
HIDDEN_IN, HIDDEN_OUT, EMBEDS = "hidden_states", "last_hidden_state", "inputs_embeds"
TOKEN_TYPES = "token_type_ids"
PIXELS, TABLE_ROWS, TABLE_WEIGHTS = "pixels", "table_rows", "table_weights"  # of a vision tower


class AttentionForm(Protocol):
    """Heads are laid out as [batch, head, row, size]."""

    context_rows: ov.Node | None  # how many come before DFlash's block

    def rope(self, op: ops.Rope, heads: ov.Node) -> ov.Node: ...

    def attend(self, op: ops.Attention, queries: ov.Node, keys: ov.Node, values: ov.Node) -> ov.Node: ...


class RecurrentForm(Protocol):
    def convolve(self, op: ops.Convolution, x: ov.Node) -> ov.Node: ...

    def apply_delta_rule(
        self, op: ops.DeltaRule, queries: ov.Node, keys: ov.Node, values: ov.Node, decays: ov.Node, strengths: ov.Node
    ) -> ov.Node: ...


class Layers(NamedTuple):
    """What a stateful graph and a stateless one write differently."""

    attention: AttentionForm
    recurrent: RecurrentForm | None
    mix_experts: Callable[[ops.Experts, ov.Node, ov.Node], ov.Node]


def outputs_of(model: Model) -> dict[str, Value]:
    """By name. A head leaves out what it borrows from its target."""
    outputs = {}
    if model.head and model.head.kind != "eagle3":
        outputs[HIDDEN_OUT] = model.streams[-1] if model.head.kind == "assistant" else model.normed
    if not isinstance(model.lm_head.weight, Borrowed):
        outputs["logits"] = model.logits
    return outputs


class Lowering:
    """`shape` is the inputs' batch and rows, each -1 if it may vary."""

    def __init__(self, matrix: Callable[[Weight], ov.Node], layers: Layers, shape: tuple[int, int]) -> None:
        self.tokens: ov.op.Parameter | None = None
        self.token_types: ov.op.Parameter | None = None
        self.features: list[ov.op.Parameter] = []
        self.patch_inputs: list[ov.op.Parameter] = []
        self._matrix = matrix
        self._layers = layers
        self._shape = shape
        self._nodes: dict[Value, ov.Node] = {}  # each [batch, row, width], or [batch, head, row, size]

    def add(self, op: ops.Op) -> None:
        node = self._nodes[op.output] = self._lower(op)
        if not isinstance(node, ov.op.Parameter):
            node.set_friendly_name(op.output.name)

    def flat(self, value: Value) -> ov.Node:
        return flattened(self._nodes[value], value.width)

    def _by_head(self, value: Value, head_size: int) -> ov.Node:
        node = self._nodes[value]
        return node if rank_of(node) == 4 else swap_rows_and_heads(_split(node, value.width, head_size))

    @singledispatchmethod
    def _lower(self, op: ops.Op) -> ov.Node:
        raise ModelError(f"The op {type(op).__name__} has no form in OpenVINO.")

    @_lower.register
    def _embed(self, op: ops.Embed) -> ov.Node:
        if isinstance(op.table, Borrowed):
            self.tokens = new_input(EMBEDS, ov.Type.f32, [*self._shape, op.output.width])
            return self.tokens
        if self.tokens is None:
            self.tokens = new_input("input_ids", ov.Type.i64, [*self._shape])
        token_ids = opset.convert(self.tokens, ov.Type.i32)
        return opset.gather(self._matrix(op.table), token_ids, opset.constant(np.int32(0)))

    @_lower.register
    def _embed_positions(self, op: ops.EmbedPositions) -> ov.Node:
        table = opset.constant(op.table.floats()[None])
        return opset.slice(table, ints(0), nodes.size_of(self.tokens, 1), ints(1), ints(1))

    @_lower.register
    def _embed_token_types(self, op: ops.EmbedTokenTypes) -> ov.Node:
        table = op.table.floats()
        if len(table) == 1:
            return floats(table, 3)
        self.token_types = new_input(TOKEN_TYPES, ov.Type.i32, [*self._shape])
        return opset.gather(opset.constant(table), self.token_types, nodes.scalar(0))

    @_lower.register
    def _features(self, op: ops.Features) -> ov.Node:
        self.features.append(new_input(HIDDEN_IN, ov.Type.f32, [*self._shape, op.output.width]))
        return self.features[-1]

    @_lower.register
    def _linear(self, op: ops.Linear) -> ov.Node:
        assert isinstance(op.weight, Weight)
        x = times(self.flat(op.x), op.input_scales.floats()) if op.input_scales else self.flat(op.x)
        product = opset.matmul(x, self._matrix(op.weight), False, True, name=f"{op.output.name}/product")
        return opset.add(product, floats(op.bias.floats(), 3)) if op.bias else product

    @_lower.register
    def _rms_norm(self, op: ops.RmsNorm) -> ov.Node:
        is_by_head = op.weight.size < op.x.width
        x = _split(self.flat(op.x), op.x.width, op.weight.size) if is_by_head else self.flat(op.x)
        rank = rank_of(x)
        mean = opset.reduce_mean(opset.power(x, floats(2, rank)), ints(-1), True)
        inverse = opset.divide(floats(1, rank), opset.sqrt(opset.add(mean, floats(op.epsilon, rank))))
        normed = opset.multiply(floats(op.weight.floats(), rank), opset.multiply(x, inverse))
        return swap_rows_and_heads(normed) if is_by_head else normed

    @_lower.register
    def _layer_norm(self, op: ops.LayerNorm) -> ov.Node:
        normed = times(opset.mvn(self.flat(op.x), ints(-1), True, op.epsilon, "inside_sqrt"), op.weight.floats())
        return opset.add(normed, floats(op.bias.floats(), 3)) if op.bias else normed

    @_lower.register
    def _activate(self, op: ops.Activate) -> ov.Node:
        return nodes.activate(self.flat(op.x), op.activation)

    @_lower.register
    def _rope(self, op: ops.Rope) -> ov.Node:
        return self._layers.attention.rope(op, self._by_head(op.x, op.head_size))

    @_lower.register
    def _attention(self, op: ops.Attention) -> ov.Node:
        heads = [self._by_head(value, op.head_size) for value in op.inputs]
        attended = _joined(self._layers.attention.attend(op, *heads), op.output.width)
        # The context gets queries too, since OpenVINO's fused attention wants one for each new key.
        return nodes.rows_from(attended, self._layers.attention.context_rows) if op.lookahead else attended

    @_lower.register
    def _gate(self, op: ops.Gate) -> ov.Node:
        return nodes.gate(self.flat(op.gate), self.flat(op.up), op.activation)

    @_lower.register
    def _experts(self, op: ops.Experts) -> ov.Node:
        return self._layers.mix_experts(op, self.flat(op.x), self.flat(op.scores))

    @_lower.register
    def _convolution(self, op: ops.Convolution) -> ov.Node:
        assert self._layers.recurrent
        return self._layers.recurrent.convolve(op, self.flat(op.x))

    @_lower.register
    def _delta_rule(self, op: ops.DeltaRule) -> ov.Node:
        assert self._layers.recurrent
        return self._layers.recurrent.apply_delta_rule(op, *map(self.flat, op.inputs))

    @_lower.register
    def _add(self, op: ops.Add) -> ov.Node:
        return opset.add(self.flat(op.stream), self.flat(op.branch))

    @_lower.register
    def _scale(self, op: ops.Scale) -> ov.Node:
        return times(self.flat(op.x), op.factor)

    @_lower.register
    def _softcap(self, op: ops.Softcap) -> ov.Node:
        return nodes.softcap(self.flat(op.x), op.cap)

    @_lower.register
    def _slice(self, op: ops.Slice) -> ov.Node:
        return nodes.columns(self.flat(op.x), op.start, op.start + op.output.width)

    @_lower.register
    def _concat(self, op: ops.Concat) -> ov.Node:
        return opset.concat([self.flat(part) for part in op.parts], -1)

    @_lower.register
    def _prepend_context(self, op: ops.PrependContext) -> ov.Node:
        context = self.flat(op.context)
        if self._layers.attention.context_rows is None:
            self._layers.attention.context_rows = nodes.size_of(self.features[0], 1)
        return opset.concat([context, self.flat(op.block)], 1)

    @_lower.register
    def _patch_pixels(self, op: ops.PatchPixels) -> ov.Node:
        self.patch_inputs.append(new_input(PIXELS, ov.Type.f32, [*self._shape, op.output.width]))
        return self.patch_inputs[-1]

    @_lower.register
    def _embed_places(self, op: ops.EmbedPlaces) -> ov.Node:
        rows = new_input(TABLE_ROWS, ov.Type.i32, [*self._shape, -1])
        weights = new_input(TABLE_WEIGHTS, ov.Type.f32, [*self._shape, -1])
        self.patch_inputs += [rows, weights]
        terms = opset.gather(self._matrix(op.table), rows, nodes.scalar(0))
        return opset.reduce_sum(opset.multiply(terms, opset.unsqueeze(weights, ints(-1))), ints(2), False)

    @_lower.register
    def _merge_rows(self, op: ops.MergeRows) -> ov.Node:
        return opset.reshape(self.flat(op.x), ints(0, -1, op.output.width), True)

    @_lower.register
    def _average_rows(self, op: ops.AverageRows) -> ov.Node:
        groups = opset.reshape(self.flat(op.x), ints(0, -1, op.count, op.x.width), True)
        return opset.reduce_mean(groups, ints(2), False)

    @_lower.register
    def _clamp(self, op: ops.Clamp) -> ov.Node:
        largest = float(np.finfo(np.float32).max)  # a graph's file cannot hold infinity
        return opset.clamp(self.flat(op.x), max(op.low, -largest), min(op.high, largest))

    @_lower.register
    def _standardise(self, op: ops.Standardise) -> ov.Node:
        return times(opset.subtract(self.flat(op.x), floats(op.mean.floats(), 3)), op.scale.floats())


def flattened(node: ov.Node, width: int) -> ov.Node:
    """As [batch, row, width], from either layout."""
    return node if rank_of(node) == 3 else _joined(node, width)


def _split(x: ov.Node, width: int, head_size: int) -> ov.Node:
    return opset.reshape(x, ints(0, 0, width // head_size, head_size), True)


def _joined(heads: ov.Node, width: int) -> ov.Node:
    return opset.reshape(swap_rows_and_heads(heads), ints(0, 0, width), True)
