"""Makes sliding-window attention count tokens, so that masked cache rows do not use up the window."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph


def slide_by_position(model: ov.Model, windows: Sequence[int | None]) -> None:
    """Give each layer that has a window a mask built from true positions. `windows` has one entry a layer."""
    layers = graph.nodes_of(model, *graph.ATTENTION)
    if len(layers) != len(windows):
        raise graph.PatternError(f"{len(windows)} attention layers")
    if layers[0].get_type_name() == "PagedAttentionExtension":
        # Its cache has no masked rows, but the paging pass finds the window only in some exports.
        for layer, window in zip(layers, windows, strict=True):
            layer.input(10).replace_source_output(ops.constant(np.int32(window or 0)).output(0))
        return
    live = ops.unsqueeze(graph.parameter(model, "attention_mask"), np.array([1, 2]))
    key_count = ops.cumsum(live, -1)  # a live key's position, plus 1
    distance = ops.subtract(ops.unsqueeze(graph.parameter(model, "position_ids"), np.array([1, 3])), key_count)
    causal = ops.logical_and(ops.greater(live, np.int64(0)), ops.greater_equal(distance, np.int64(-1)))
    masks = {
        window: ops.select(
            ops.logical_and(causal, ops.less(distance, np.int64(window - 1))), np.float32(0), np.float32(-65504)
        )
        for window in set(windows)
        if window
    }
    for layer, window in zip(layers, windows, strict=True):
        if window:
            layer.input(3).replace_source_output(masks[window].output(0))
    model.validate_nodes_and_infer_types()
