"""Computes logits only for the rows that are needed."""

import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph

SCORED_ROWS = "scored_rows"


def select_rows(model: ov.Model, axis: int, *, skip_last_mlp: bool = False) -> None:
    """Add the input `scored_rows`: the rows, along `axis`, that reach the LM head.

    `skip_last_mlp` drops the others as soon as the last attention has cached them. That is most of
    the work in a one-layer head. Either way, a head's state output holds only the selected rows.
    """
    ports = [graph.lm_head(model).input(0)]
    if skip_last_mlp:
        after_attention, _ = graph.split_residual(graph.final_stream(model))
        stream, branch = graph.split_residual(after_attention.get_source_output())
        ports = [stream, graph.projection_of(branch).input(0)]
    elif graph.has_input(model, graph.HIDDEN_IN):
        ports.append(graph.result(model, graph.HIDDEN_OUT).input(0))
    rows = graph.new_input(SCORED_ROWS, ov.Type.i32, [-1])
    for port in ports:
        graph.rewire(port, lambda value: ops.gather(value, rows, axis))
    model.add_parameters([rows])
    model.validate_nodes_and_infer_types()
