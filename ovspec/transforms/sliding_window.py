"""Makes sliding-window attention count tokens, so that masked cache rows do not use up the window."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph
from ovspec.transforms.fp16_scaling import FP16_MAX

_WINDOW_INPUT = 10  # of PagedAttention


def slide_by_position(model: ov.Model, windows: Sequence[int | None]) -> None:
    """Give each layer that has a window a mask built from true positions. `windows` has one entry a layer."""
    layers = graph.nodes_of(model, *graph.ATTENTION)
    if len(layers) != len(windows):
        raise graph.PatternError(f"{len(windows)} attention layers")
    if layers[0].get_type_name() == "PagedAttentionExtension":
        # Its cache has no masked rows, but the paging pass finds the window only in some exports.
        for layer, window in zip(layers, windows, strict=True):
            layer.input(_WINDOW_INPUT).replace_source_output(ops.constant(np.int32(window or 0)).output(0))
        return
    distances, is_live = _distances(model)
    masks = {window: _mask(distances, is_live, window) for window in set(windows) if window}
    for layer, window in zip(layers, windows, strict=True):
        if window:
            layer.input(graph.MASK_INPUT).replace_source_output(masks[window])
    model.validate_nodes_and_infer_types()


def _distances(model: ov.Model) -> tuple[ov.Node, ov.Node]:
    """How many positions each key lies behind each query, and which keys are not masked."""
    attention_mask = graph.parameter(model, "attention_mask")
    positions = graph.parameter(model, "position_ids")
    # Cached keys form a chain, so counting gives their positions. New keys may be siblings in a tree.
    counted = ops.subtract(ops.cumsum(attention_mask, 1), np.int64(1))
    new_rows = ops.gather(ops.shape_of(positions), [1], 0)
    cached = ops.slice(counted, [0], ops.negative(new_rows), [1], [1])
    key_positions = ops.unsqueeze(ops.concat([cached, positions], 1), np.array([1, 2]))
    distances = ops.subtract(ops.unsqueeze(positions, np.array([1, 3])), key_positions)
    return distances, ops.greater(ops.unsqueeze(attention_mask, np.array([1, 2])), np.int64(0))


def _mask(distances: ov.Node, is_live: ov.Node, window: int) -> ov.Output:
    is_within = ops.logical_and(ops.greater_equal(distances, np.int64(0)), ops.less(distances, np.int64(window)))
    return ops.select(ops.logical_and(is_live, is_within), np.float32(0), np.float32(-FP16_MAX)).output(0)
