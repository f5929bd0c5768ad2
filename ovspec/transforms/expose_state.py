"""Adds the head's recurrent state, which the next draft step reads, to its outputs."""

import openvino as ov

from ovspec.transforms import graph


def expose_state(draft: ov.Model, *, normed: bool = False) -> None:
    """The state is the layer's output before the last norm, or after it for heads trained that way."""
    stream = graph.final_stream(draft)
    graph.split_residual(stream)
    graph.add_output(draft, graph.lm_head(draft).input_value(0) if normed else stream, graph.HIDDEN_OUT)
