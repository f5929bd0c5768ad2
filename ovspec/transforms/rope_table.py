"""Shapes the rotary embedding so that the NPU plugin swaps it for a table that it computes in f32.

Otherwise the NPU computes the angles in FP16, whose steps are a whole radian from position 1,024 on.
"""

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph


def match_rope_table(model: ov.Model) -> None:
    """The plugin wants constant frequencies, broadcast over a batch size that is read from a shape."""
    positions = graph.parameter(model, "position_ids").output(0)
    for cosine in graph.nodes_of(model, "Cos"):
        if (product := graph.angle_product(cosine)) is None:
            raise graph.PatternError("the rotary embedding's frequencies")
        # Long rope chooses its frequencies by position, but a bundle's context ends where it would switch.
        frequencies = graph.evaluate_at(model, product.input_value(0), 0).reshape(1, -1, 1)
        batch = ops.gather(ops.shape_of(positions), np.array([0]), 0)
        shape = ops.concat([batch, ops.constant(np.array([1])), ops.constant(np.array([1]))], 0)
        broadcast = ops.broadcast(ops.constant(frequencies), shape, broadcast_spec="BIDIRECTIONAL")
        product.input(0).replace_source_output(broadcast.output(0))
        product.input(1).replace_source_output(ops.convert(ops.unsqueeze(positions, 1), ov.Type.f32).output(0))
    model.validate_nodes_and_infer_types()
