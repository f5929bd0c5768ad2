"""Picks the top tokens of every row inside the graph, so that full logits stay on the device."""

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph

BEST, SCORE, LOGIT_ROWS = "best_tokens", "best_scores", "logit_rows"
_LAST_AXIS = np.array([1])


def add_argmax(model: ov.Model) -> None:
    """Output each row's top token and its logit."""
    logits = _take_logits(model)
    size = graph.width(logits.output(0))
    peak = ops.reduce_max(logits, _LAST_AXIS, True)
    # This gives the lowest id on a tie, as the host's argmax does.
    candidates = ops.select(ops.less(logits, peak), np.int32(size - 1), np.arange(size, dtype=np.int32))
    _add_outputs(model, logits, ops.reduce_min(candidates, _LAST_AXIS, True).output(0), peak.output(0))


def add_top_k(model: ov.Model, count: int, target_ids: np.ndarray | None) -> None:
    """Output each row's likeliest tokens and their probabilities. `target_ids` maps a head's ids."""
    logits = _take_logits(model)
    probabilities, tokens = ops.topk(ops.softmax(logits, 1), count, 1, "max", "value").outputs()
    if target_ids is not None:
        tokens = ops.gather(target_ids.astype(np.int32), tokens, 0).output(0)
    _add_outputs(model, logits, tokens, probabilities)


def _take_logits(model: ov.Model) -> ov.Node:
    """As rows. They are an output no longer."""
    output = graph.result(model, "logits")
    source = output.input_value(0)
    model.remove_result(output)
    source.set_names(set())
    return ops.reshape(source, np.array([-1, graph.width(source)]), False)


def _add_outputs(model: ov.Model, logits: ov.Node, tokens: ov.Output, scores: ov.Output) -> None:
    """`logits` then holds only the rows that the new input `logit_rows` names."""
    rows = graph.new_input(LOGIT_ROWS, ov.Type.i32, [-1])
    model.add_parameters([rows])
    graph.add_output(model, ops.gather(logits, rows, 0).output(0), "logits")
    graph.add_output(model, tokens, BEST)
    # This is NaN if any logit is not finite, which a maximum or an exponential could hide.
    zero_or_nan = ops.reduce_sum(ops.subtract(logits, logits), _LAST_AXIS, True)
    graph.add_output(model, ops.add(scores, zero_or_nan).output(0), SCORE)
