"""Picks the top token of every row inside the graph, so that full logits stay on the device."""

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph

BEST, SCORE, LOGIT_ROWS = "best_tokens", "best_scores", "logit_rows"


def add_argmax(model: ov.Model, *, probability: bool = False, target_ids: np.ndarray | None = None) -> None:
    """Output each row's top token and its logit, or its `probability`; `target_ids` maps a head's ids.

    `logits` then holds only the rows that the new input `logit_rows` names.
    """
    output = graph.result(model, "logits")
    source = output.input_value(0)
    size = graph.width(source)
    logits = ops.reshape(source, np.array([-1, size]), False)
    last_axis = np.array([1])
    peak = ops.reduce_max(logits, last_axis, True)
    # The CPU's TopK takes over a millisecond a row. This gives the lowest id on a tie, as the host's argmax does.
    candidates = ops.select(ops.less(logits, peak), np.int32(size - 1), np.arange(size, dtype=np.int32))
    best = ops.reduce_min(candidates, last_axis, True).output(0)
    score = peak
    if probability:
        score = ops.power(ops.reduce_sum(ops.exp(ops.subtract(logits, peak)), last_axis, True), np.float32(-1))
    # This is NaN if any logit is not finite, which the CPU's maximum and exponential would hide.
    score = ops.add(score, ops.reduce_sum(ops.subtract(logits, logits), last_axis, True))
    if target_ids is not None:
        best = ops.gather(target_ids.astype(np.int32), best, 0).output(0)
    rows = graph.new_input(LOGIT_ROWS, ov.Type.i32, [-1])
    model.add_parameters([rows])
    model.remove_result(output)
    source.set_names(set())
    graph.add_output(model, ops.gather(logits, rows, 0).output(0), "logits")
    graph.add_output(model, best, BEST)
    graph.add_output(model, score.output(0), SCORE)
