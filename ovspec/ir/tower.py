"""The graph of a vision tower: from one tile's patches to its rows. Heads are laid out as [1, head, patch, size]."""

from functools import cache

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.utils.node_factory import NodeFactory

from ovspec.graph.model import Model
from ovspec.graph.ops import Attention, Rope, Rotation
from ovspec.ir.attention import rotate
from ovspec.ir.experts import mix_all_experts
from ovspec.ir.lowering import PIXELS, TABLE_ROWS, TABLE_WEIGHTS, Layers, Lowering
from ovspec.ir.nodes import new_input, new_result
from ovspec.ir.stateful import ACTIVATION_SCALE, Matrices
from ovspec.ir.stateless.inputs import cos_sin
from ovspec.ir.whole_texts import for_each_query_head
from ovspec.vision.base import Patches

_COS_SIN = ("cos", "sin")


def lower_tower(model: Model, matrices: Matrices) -> ov.Model:
    matrix = cache(matrices.matrix)
    attention = _TileAttention()
    layers = Layers(attention, None, lambda op, x, scores: mix_all_experts(op, x, scores, matrix))
    lowering = Lowering(matrix, layers, (1, -1))
    for op in model.ops_for([model.logits]):
        lowering.add(op)
    inputs = [*lowering.patch_inputs, *attention.inputs, *matrices.parameters]
    graph = ov.Model([new_result("rows", lowering.flat(model.logits))], inputs, "tower")
    graph.set_rt_info(ACTIVATION_SCALE, ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
    return graph


def tower_values(patches: Patches, rotation: Rotation | None) -> dict[str, np.ndarray]:
    """Of that graph's inputs."""
    values = {
        PIXELS: patches.pixels.reshape(1, len(patches.pixels), -1),
        TABLE_ROWS: patches.table_rows[None],
        TABLE_WEIGHTS: patches.table_weights[None],
    }
    return values | (dict(zip(_COS_SIN, cos_sin(rotation, patches.places), strict=True)) if rotation else {})


class _TileAttention:
    context_rows: ov.Node | None = None  # which is DFlash's

    def __init__(self) -> None:
        self.inputs: list[ov.op.Parameter] = []

    def rope(self, op: Rope, heads: ov.Node) -> ov.Node:
        shape = [1, 1, -1, 2 * len(op.rotation.frequencies)]
        self.inputs = self.inputs or [new_input(name, ov.Type.f32, shape) for name in _COS_SIN]
        return rotate(op, heads, *self.inputs)

    def attend(self, op: Attention, queries: ov.Node, keys: ov.Node, values: ov.Node) -> ov.Node:
        """It has no mask. The node's own scale is the usual one, so any other goes on the queries."""
        if not np.isclose(factor := op.scale * op.head_size**0.5, 1):
            queries = ops.multiply(queries, np.float32(factor))
        inputs = [queries, for_each_query_head(op, keys), for_each_query_head(op, values)]
        return NodeFactory("opset13").create("ScaledDotProductAttention", inputs, {"causal": False})
