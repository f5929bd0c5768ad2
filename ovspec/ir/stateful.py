"""The graph that is saved: it has the inputs, outputs and state of optimum-intel's exports."""

import json
from functools import cache, partial
from typing import Protocol

import numpy as np
import openvino as ov
from openvino import opset13 as opset

from ovspec.graph.model import Model
from ovspec.graph.weights import Weight
from ovspec.ir.attention import AttentionLayers
from ovspec.ir.experts import mix_all_experts
from ovspec.ir.lowering import Layers, Lowering, outputs_of
from ovspec.ir.nodes import new_result
from ovspec.ir.recurrent import RecurrentLayers

ACTIVATION_SCALE = "8.0"  # optimum-intel's hint, by which FP16 devices keep a decoder's sums in range


class Matrices(Protocol):
    parameters: list[ov.op.Parameter]  # the inputs that its nodes read

    def matrix(self, weight: Weight, experts: int = 0) -> ov.Node:
        """The node that has its values as f32, with an axis for any `experts` in front."""


def lower(model: Model, matrices: Matrices) -> ov.Model:
    matrix = cache(matrices.matrix)
    attention = AttentionLayers()
    recurrent = RecurrentLayers(attention)
    lowering = Lowering(matrix, Layers(attention, recurrent, partial(mix_all_experts, matrix=matrix)), (-1, -1))
    outputs = outputs_of(model)
    for op in model.ops_for(outputs.values()):
        lowering.add(op)
        if op.output == model.streams[0] and not model.head:
            attention.take_sizes_from(lowering.flat(op.output))

    results = [new_result(name, lowering.flat(value)) for name, value in outputs.items()]
    if model.head and (target_ids := model.head.target_ids) is not None:
        results.append(new_result("d2t", opset.constant(target_ids - np.arange(len(target_ids)))))
        results[-1].get_rt_info()["manually_added_output"] = True  # or the NPU may look for the LM head behind it
    inputs = [lowering.tokens, attention.attention_mask, attention.position_ids, *lowering.features, attention.beam_idx]
    graph = ov.Model(results, attention.sinks + recurrent.sinks, inputs + matrices.parameters, "model")
    if model.head:
        lowering.flat(model.streams[-1]).set_friendly_name("model.midlayer/output")  # GenAI taps it by this name
    else:
        graph.set_rt_info(ACTIVATION_SCALE, ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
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
