"""A mixture of experts, in two forms: every expert on every row, or each row on a copy of its own experts."""

from collections.abc import Callable

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.graph.ops import Experts, Routing, Stacked
from ovspec.graph.weights import Weight
from ovspec.ir.nodes import columns, floats, gate, ints, scalar, shape_of, size_of


def mix_all_experts(op: Experts, x: ov.Node, scores: ov.Node, matrix: Callable[[Weight, int], ov.Node]) -> ov.Node:
    """As optimum-intel traces it, with a weight of zero for most. The CPU and GPU then run only the chosen ones."""
    count = op.count
    width = op.x.width

    def project(inputs: ov.Node, part: Stacked) -> ov.Node:
        product = ops.matmul(inputs, matrix(part.weight, count), False, True)
        return ops.add(product, ops.constant(part.bias.floats()[:, None])) if part.bias else product

    rows = ops.reshape(x, ints(-1, width), False)
    copies = ops.reshape(ops.tile(rows, ints(count, 1)), ints(count, -1, width), False)
    outputs = ops.reshape(_gated_mlp(op, copies, project), ints(count, 0, width), True)

    chosen, weights = _route(op.routing, ops.reshape(scores, ints(-1, count), False))
    zeros = ops.broadcast(np.float32(0), ops.concat([size_of(chosen, 0), ints(count)], 0))
    by_expert = ops.transpose(ops.scatter_elements_update(zeros, chosen, weights, scalar(1)), ints(1, 0))
    factors = ops.unsqueeze(ops.reshape(by_expert, ints(count, 0), True), scalar(2))
    return ops.reshape(ops.reduce_sum(ops.multiply(outputs, factors), ints(0), False), shape_of(x), False)


def mix_chosen_experts(
    op: Experts, x: ov.Node, scores: ov.Node, gathered: Callable[[Weight, ov.Node], ov.Node]
) -> ov.Node:
    """For a few rows on a device that runs a graph as it is written. `gathered` gives some experts' matrices."""
    top_k = op.routing.top_k
    width = op.x.width
    chosen, weights = _route(op.routing, ops.reshape(scores, ints(-1, op.count), False))
    experts = ops.reshape(chosen, ints(-1), False)

    def project(inputs: ov.Node, part: Stacked) -> ov.Node:
        product = ops.matmul(inputs, gathered(part.weight, experts), False, True)
        return ops.add(product, ops.gather(part.bias.floats()[:, None], experts, scalar(0))) if part.bias else product

    copies = ops.tile(ops.reshape(x, ints(-1, 1, width), False), ints(1, top_k, 1))
    outputs = _gated_mlp(op, ops.reshape(copies, ints(-1, 1, width), False), project)
    weighted = ops.multiply(ops.reshape(outputs, ints(-1, top_k, width), False), ops.unsqueeze(weights, scalar(2)))
    return ops.reshape(ops.reduce_sum(weighted, ints(1), False), shape_of(x), False)


def _gated_mlp(op: Experts, x: ov.Node, project: Callable[[ov.Node, Stacked], ov.Node]) -> ov.Node:
    if op.gate_up:
        both = project(x, op.gate_up)
        gated = gate(columns(both, 0, step=2), columns(both, 1, step=2), op.activation)
    else:
        gated = gate(project(x, op.gate), project(x, op.up), op.activation)
    return project(gated, op.down)


def _route(routing: Routing, scores: ov.Node) -> tuple[ov.Node, ov.Node]:
    """Each row's experts, and their weights."""
    shares = ops.sigmoid(scores) if routing.uses_sigmoid else ops.softmax(scores, -1)
    ranked = ops.add(shares, floats(routing.score_bias.floats(), 2)) if routing.score_bias else shares
    weights, best = ops.topk(ranked, scalar(routing.top_k), -1, "max", "value", "i64").outputs()
    chosen = ops.convert(best, ov.Type.i32)
    if routing.score_bias:
        weights = ops.gather_elements(shares, chosen, 1)
    if routing.normalises:
        weights = ops.divide(weights, ops.reduce_sum(weights, ints(-1), True))
    if routing.expert_scales:
        weights = ops.multiply(weights, ops.gather(routing.expert_scales.floats(), chosen, scalar(0)))
    return chosen, weights
