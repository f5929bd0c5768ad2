"""From ops to an OpenVINO graph with the inputs and outputs of optimum-intel's exports: one method for each op."""

import json
from collections.abc import Callable
from functools import cache, singledispatchmethod
from typing import Protocol

import numpy as np
import openvino as ov
from openvino import opset13 as opset

from ovspec.errors import ModelError
from ovspec.graph import ops
from ovspec.graph.model import Model
from ovspec.graph.ops import Value
from ovspec.graph.weights import Borrowed, Weight
from ovspec.ir import nodes
from ovspec.ir.attention import AttentionLayers
from ovspec.ir.experts import mix_experts
from ovspec.ir.nodes import floats, ints, new_input, rank_of, times
from ovspec.ir.recurrent import RecurrentLayers

# The NPU plugin knows these by name.
HIDDEN_IN, HIDDEN_OUT, EMBEDS = "hidden_states", "last_hidden_state", "inputs_embeds"

_SWAP_ROWS_AND_HEADS = (0, 2, 1, 3)
_ACTIVATION_SCALE = "8.0"  # optimum-intel's hint, by which FP16 devices keep a decoder's sums in range


class Matrices(Protocol):
    parameters: list[ov.op.Parameter]  # the inputs that its nodes read

    def matrix(self, weight: Weight, experts: int = 0) -> ov.Node:
        """The node that has its values as f32, with an axis for any `experts` in front."""


def lower(model: Model, matrices: Matrices) -> ov.Model:
    """A head leaves out what it borrows from its target."""
    lowering = _Lowering(cache(matrices.matrix))
    outputs = {}
    if model.head and model.head.kind != "eagle3":
        outputs[HIDDEN_OUT] = model.normed
    if not isinstance(model.lm_head.weight, Borrowed):
        outputs["logits"] = model.logits
    for op in model.ops_for(outputs.values()):
        lowering.add(op)
        if op.output == model.streams[0] and not model.head:
            lowering.layers.take_sizes_from(lowering.flat(op.output))

    results = [_result(name, lowering.flat(value)) for name, value in outputs.items()]
    if model.head and (target_ids := model.head.target_ids) is not None:
        results.append(_result("d2t", opset.constant(target_ids - np.arange(len(target_ids)))))
    layers = lowering.layers
    inputs = [lowering.tokens, layers.attention_mask, layers.position_ids, *lowering.features, layers.beam_idx]
    graph = ov.Model(results, layers.sinks + lowering.recurrent.sinks, inputs + matrices.parameters, "model")
    if model.head:
        lowering.flat(model.streams[-1]).set_friendly_name("model.midlayer/output")  # GenAI taps it by this name
    else:
        graph.set_rt_info(_ACTIVATION_SCALE, ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
        _mark_layers(graph, [lowering.flat(stream) for stream in model.streams[1:]], lowering.flat(model.normed))
    if not (model.head or any(isinstance(weight, Weight) and weight.grid for weight in model.matrices())):
        graph.set_rt_info("f16", ["runtime_options", "KV_CACHE_PRECISION"])
    return graph


def _mark_layers(graph: ov.Model, outputs: list[ov.Node], normed: ov.Node) -> None:
    """GenAI finds what Eagle3 taps by the nodes' names, and what DFlash taps from a note that the exporter leaves."""
    for layer, node in enumerate(outputs):
        node.set_friendly_name(f"model.layers.{layer}/output")
    tapped = [*outputs[:-1], normed]  # as in transformers, the last hidden state is the normalised one
    layers = {layer: {"producer": node.get_friendly_name(), "output_index": 0} for layer, node in enumerate(tapped)}
    graph.set_rt_info(json.dumps({"layers": layers}), "hidden_states_decoder_layers")


def _result(name: str, node: ov.Node) -> ov.op.Result:
    node.output(0).set_names({name})
    result = opset.result(node, name=f"{name}/result")
    if name == "d2t":  # or the NPU plugin may look for the LM head behind it
        result.get_rt_info()["manually_added_output"] = True
    return result


class _Lowering:
    def __init__(self, matrix: Callable[..., ov.Node]) -> None:
        self.layers = AttentionLayers()
        self.recurrent = RecurrentLayers(self.layers)
        self.tokens: ov.op.Parameter | None = None
        self.features: list[ov.op.Parameter] = []
        self._matrix = matrix
        self._nodes: dict[Value, ov.Node] = {}  # each [batch, row, width], or [batch, head, row, size]

    def add(self, op: ops.Op) -> None:
        node = self._nodes[op.output] = self._lower(op)
        if not isinstance(node, ov.op.Parameter):
            node.set_friendly_name(op.output.name)

    def flat(self, value: Value) -> ov.Node:
        node = self._nodes[value]
        return node if rank_of(node) == 3 else _joined(node, value.width)

    def _by_head(self, value: Value, head_size: int) -> ov.Node:
        node = self._nodes[value]
        return node if rank_of(node) == 4 else _heads_first(_split(node, value.width, head_size))

    @singledispatchmethod
    def _lower(self, op: ops.Op) -> ov.Node:
        raise ModelError(f"The op {type(op).__name__} has no form in OpenVINO.")

    @_lower.register
    def _embed(self, op: ops.Embed) -> ov.Node:
        if isinstance(op.table, Borrowed):
            self.tokens = new_input(EMBEDS, ov.Type.f32, [-1, -1, op.output.width])
            return self.tokens
        if self.tokens is None:
            self.tokens = new_input("input_ids", ov.Type.i64, [-1, -1])
        token_ids = opset.convert(self.tokens, ov.Type.i32)
        return opset.gather(self._matrix(op.table), token_ids, opset.constant(np.int32(0)))

    @_lower.register
    def _features(self, op: ops.Features) -> ov.Node:
        self.features.append(new_input(HIDDEN_IN, ov.Type.f32, [-1, -1, op.output.width]))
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
        return _heads_first(normed) if is_by_head else normed

    @_lower.register
    def _rope(self, op: ops.Rope) -> ov.Node:
        return self.layers.rope(op, self._by_head(op.x, op.head_size))

    @_lower.register
    def _attention(self, op: ops.Attention) -> ov.Node:
        heads = [self._by_head(value, op.head_size) for value in op.inputs]
        attended = _joined(self.layers.attend(op, *heads), op.output.width)
        # The context gets queries too, since OpenVINO's fused attention wants one for each new key.
        return nodes.rows_from(attended, self.layers.context_rows) if op.lookahead else attended

    @_lower.register
    def _gate(self, op: ops.Gate) -> ov.Node:
        return nodes.gate(self.flat(op.gate), self.flat(op.up), op.activation)

    @_lower.register
    def _experts(self, op: ops.Experts) -> ov.Node:
        return mix_experts(op, self.flat(op.x), self.flat(op.scores), self._matrix)

    @_lower.register
    def _convolution(self, op: ops.Convolution) -> ov.Node:
        return self.recurrent.convolve(op, self.flat(op.x))

    @_lower.register
    def _delta_rule(self, op: ops.DeltaRule) -> ov.Node:
        return self.recurrent.apply_delta_rule(op, *map(self.flat, op.inputs))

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
        if self.layers.context_rows is None:
            self.layers.context_rows = nodes.size_of(self.features[0], 1)
        return opset.concat([context, self.flat(op.block)], 1)


def _split(x: ov.Node, width: int, head_size: int) -> ov.Node:
    return opset.reshape(x, ints(0, 0, width // head_size, head_size), True)


def _heads_first(x: ov.Node) -> ov.Node:
    return opset.transpose(x, ints(*_SWAP_ROWS_AND_HEADS))


def _joined(heads: ov.Node, width: int) -> ov.Node:
    return opset.reshape(opset.transpose(heads, ints(*_SWAP_ROWS_AND_HEADS)), ints(0, 0, width), True)
