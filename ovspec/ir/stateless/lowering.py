"""From ops to a stateless graph, for one number of rows."""

from functools import cache
from typing import Protocol

import openvino as ov

from ovspec.graph.model import Model
from ovspec.graph.ops import Experts
from ovspec.graph.weights import Weight
from ovspec.ir.experts import mix_all_experts, mix_chosen_experts
from ovspec.ir.lowering import Layers, Lowering, outputs_of
from ovspec.ir.nodes import new_result
from ovspec.ir.stateless.attention import StatelessAttention
from ovspec.ir.stateless.inputs import RowInputs, Sizes
from ovspec.ir.stateless.ports import Ports
from ovspec.ir.stateless.recurrent import StatelessRecurrent


class Matrices(Protocol):
    def matrix(self, weight: Weight) -> ov.Node:
        """The node that has its values as f32. Stacked experts have an axis in front."""

    def gathered(self, weight: Weight, experts: ov.Node) -> ov.Node:
        """Likewise, of these experts alone."""


def lower_stateless(model: Model, matrices: Matrices, sizes: Sizes) -> ov.Model:
    matrix = cache(matrices.matrix)

    def mix_experts(op: Experts, x: ov.Node, scores: ov.Node) -> ov.Node:
        if sizes.rows * op.routing.top_k < op.count:  # whichever reads fewer weights
            return mix_chosen_experts(op, x, scores, matrices.gathered)
        return mix_all_experts(op, x, scores, lambda weight, _: matrix(weight))

    ports = Ports(sizes)
    layers = Layers(StatelessAttention(ports, RowInputs(model)), StatelessRecurrent(ports), mix_experts)
    lowering = Lowering(matrix, layers, (1, sizes.rows))
    outputs = outputs_of(model)
    for op in model.ops_for(outputs.values()):
        lowering.add(op)
    results = [new_result(name, lowering.flat(value)) for name, value in outputs.items()]
    return ov.Model(results + ports.results, [lowering.tokens, *lowering.features, *ports.inputs.values()], "model")
