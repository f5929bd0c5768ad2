"""Gives a head that ends in a hidden state the target's LM head, without copying it."""

import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph


def share_lm_head(target: ov.Model, head: ov.Model) -> None:
    lm_head = graph.lm_head(target)
    # A cloned constant shares its buffer, and leaves the two graphs free to be edited apart.
    weights = ov.Model([lm_head.input_value(1)], []).clone().get_result().input_value(0)
    state = graph.result(head, graph.HIDDEN_OUT).input_value(0)
    logits = ops.matmul(state, weights, False, lm_head.get_attributes()["transpose_b"])
    graph.add_output(head, logits.output(0), "logits")
    head.validate_nodes_and_infer_types()
