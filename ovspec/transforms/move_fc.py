"""Moves the head's `fc` to the end of the target, so that the draft can also read its own state."""

import openvino as ov

from ovspec.errors import ModelError
from ovspec.transforms import graph


def find_fc(draft: ov.Model) -> ov.Node:
    """The first projection that the target's features meet."""
    frontier = graph.readers(graph.parameter(draft, graph.HIDDEN_IN).output(0))
    while frontier:
        node = frontier.pop(0)
        if graph.is_projection(node.output(0)):
            # Without an fc, the first projection is attention's, whose output is split into heads.
            if any(reader.get_type_name() == "Reshape" for reader in graph.readers(node.output(0))):
                break
            return node
        frontier += [reader for output in node.outputs() for reader in graph.readers(output)]
    raise graph.PatternError("the head's fc")


def check_feature_width(wanted: int, tapped: int) -> None:
    if tapped != wanted:
        raise ModelError(
            f"The head reads {wanted} features, and the tapped layers give {tapped}. "
            "Use the head that was trained for this target."
        )


def move_fc(target: ov.Model, draft: ov.Model) -> None:
    """The target's tapped output becomes `fc`'s, norms and scaling included; the draft's input narrows to match."""
    output, features = graph.result(target, graph.HIDDEN_OUT), graph.parameter(draft, graph.HIDDEN_IN)
    taps = output.input_value(0)
    check_feature_width(graph.width(features.output(0)), graph.width(taps))
    projected = find_fc(draft).output(0)
    following = graph.readers(projected)
    if len(following) == 1 and following[0].get_type_name() == "Multiply":
        projected = following[0].output(0)

    hidden = graph.new_input(graph.HIDDEN_IN, ov.Type.f32, [-1, -1, graph.width(projected)])
    graph.reroute(projected.get_target_inputs(), hidden.output(0))
    for port in features.output(0).get_target_inputs():
        port.replace_source_output(hidden.output(0) if port.get_node().get_type_name() == "ShapeOf" else taps)
    draft.add_parameters([hidden])
    draft.remove_parameter(features)
    target.remove_result(output)
    taps.set_names(set())
    graph.add_output(target, projected, graph.HIDDEN_OUT)
    target.validate_nodes_and_infer_types()
    draft.validate_nodes_and_infer_types()
