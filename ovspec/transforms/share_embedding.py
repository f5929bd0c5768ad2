"""Gives the draft the target's token embedding, compressed or not, without copying it."""

import openvino as ov
from openvino import opset13 as ops

from ovspec.errors import ModelError
from ovspec.transforms import graph

EMBEDS = "inputs_embeds"


def needs_embedding(draft: ov.Model) -> bool:
    """False for a head that was exported with a table of its own."""
    return any(EMBEDS in port.get_names() for port in draft.inputs)


def share_embedding(target: ov.Model, draft: ov.Model) -> None:
    """Replace the draft's `inputs_embeds` input by `input_ids` and a look-up in the target's table."""
    table = graph.embedding(target).input_value(0)
    embeds = graph.parameter(draft, EMBEDS)
    if graph.width(table) != graph.width(embeds.output(0)):
        raise ModelError(
            f"The head is {graph.width(embeds.output(0))} wide and the target's embedding {graph.width(table)}. "
            "Use the head that was trained for this target."
        )
    # A cloned constant shares its buffer, and leaves the two graphs free to be edited apart.
    clone = ov.Model([table], []).clone()
    token_ids = graph.new_input("input_ids", ov.Type.i64, [-1, -1])
    looked_up = ops.gather(clone.get_result().input_value(0), token_ids, 0)
    if looked_up.get_element_type() != embeds.get_element_type():
        looked_up = ops.convert(looked_up, embeds.get_element_type())
    graph.reroute(embeds.output(0).get_target_inputs(), looked_up.output(0))
    draft.add_parameters([token_ids])
    draft.remove_parameter(embeds)
    draft.validate_nodes_and_infer_types()
