"""Lets a stateful model verify a tree, in which a row sees its ancestors and not every row before it."""

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph
from ovspec.transforms.fp16_scaling import FP16_MAX

TREE_MASK = "eagle_tree_mask"  # the NPU plugin knows it by this name


def add_tree_mask(model: ov.Model) -> None:
    """Add an input that is summed into every attention mask. It can only hide rows, so parents must come first."""
    tree_mask = graph.new_input(TREE_MASK, ov.Type.f32, [1, 1, -1, -1])
    sums: dict[tuple[int, int], ov.Output] = {}  # layers that share a mask share its sum
    for attention in graph.nodes_of(model, "ScaledDotProductAttention"):
        if attention.get_input_size() <= graph.MASK_INPUT or attention.get_attributes()["causal"]:
            raise graph.PatternError("an attention mask")
        mask = attention.input_value(graph.MASK_INPUT)
        if graph.identity(mask) not in sums:
            sums[graph.identity(mask)] = _with_tree(mask, tree_mask.output(0))
        attention.input(graph.MASK_INPUT).replace_source_output(sums[graph.identity(mask)])
    model.add_parameters([tree_mask])
    model.validate_nodes_and_infer_types()


def _with_tree(mask: ov.Output, tree_mask: ov.Output) -> ov.Output:
    if mask.get_element_type() == ov.Type.boolean:
        mask = ops.select(mask, np.float32(0), np.float32(-FP16_MAX)).output(0)
    if mask.get_element_type() != ov.Type.f32:
        tree_mask = ops.convert(tree_mask, mask.get_element_type()).output(0)
    return ops.add(mask, tree_mask).output(0)
