"""Adds the hidden states that a head reads to the target's outputs."""

from collections.abc import Sequence

import openvino as ov
from openvino import opset13 as ops

from ovspec.errors import ModelError
from ovspec.graph.ops import Value
from ovspec.ir.lowering import flattened
from ovspec.transforms import graph


def default_taps(layer_count: int) -> tuple[int, ...]:
    return tuple(sorted((2, layer_count // 2, layer_count - 3)))


def check_taps(taps: Sequence[int], layer_count: int) -> None:
    if not all(0 <= tap <= layer_count for tap in taps):
        raise ModelError(
            f"Cannot tap layers {','.join(map(str, taps))} of a target with {layer_count} layers. "
            f"Give --hidden-layers from 0 to {layer_count}, or use the head that was trained for this target."
        )


def tap_layers(target: ov.Model, taps: Sequence[int], layer_count: int, *, with_final: bool = False) -> None:
    """Output the inputs of the layers `taps`, side by side. The layer count names the last layer's output.

    `with_final` appends what the LM head reads, from which training derives the target's distribution.
    """
    inputs = layer_inputs(target, layer_count)
    check_taps(taps, layer_count)
    tapped = [inputs[tap] for tap in taps] + ([graph.lm_head(target).input_value(0)] if with_final else [])
    graph.add_output(target, ops.concat(tapped, -1).output(0), graph.HIDDEN_OUT)


def tap_final_state(target: ov.Model) -> None:
    """What the LM head reads, as an MTP head does."""
    graph.add_output(target, graph.lm_head(target).input_value(0), graph.HIDDEN_OUT)


def tap_for_assistant(target: ov.Model, lent_kv: Sequence[Value]) -> None:
    """What the LM head reads, and then some keys and values. A graph that ovspec wrote names each value's node."""
    nodes = {node.get_friendly_name(): node for node in target.get_ops()}
    if not lent_kv or any(value.name not in nodes for value in lent_kv):
        raise graph.PatternError("the keys and values that an assistant reads")
    tapped = [_as_rows(nodes[value.name], value.width).output(0) for value in lent_kv]
    features = ops.concat([graph.lm_head(target).input_value(0), *tapped], -1)
    graph.add_output(target, features.output(0), graph.HIDDEN_OUT)


def _as_rows(node: ov.Node, width: int) -> ov.Node:
    if node.get_type_name() == "Transpose":  # which the NPU plugin changes in place, for the values' sake
        return ops.reshape(node.input_value(0), [0, 0, width], True)
    return flattened(node, width)


def tap_one_column(target: ov.Model) -> None:
    """The smallest hidden output that there can be, for a plugin that insists on one."""
    column = ops.slice(graph.final_stream(target), [0], [1], [1], [-1])
    graph.add_output(target, column.output(0), graph.HIDDEN_OUT)


def layer_inputs(target: ov.Model, layer_count: int) -> list[ov.Output]:
    """Walk the residual stream back from the LM head: two sums a layer, down to the embedding."""
    order = {node.get_instance_id(): place for place, node in enumerate(target.get_ordered_ops())}

    def place(value: ov.Output) -> int:
        return order[value.get_node().get_instance_id()]

    stream = [graph.final_stream(target)]
    while graph.kind(stream[-1]) == "Add":
        # A branch is computed from the stream, and so comes after it.
        stream.append(min(map(graph.before_converts, graph.sources(stream[-1])), key=place))
    start = stream[-1]
    if graph.kind(start) == "Multiply":  # Gemma and Granite scale the embedding
        start = graph.before_converts(graph.sources(start)[0])
    if len(stream) != 2 * layer_count + 1 or graph.identity(start) != graph.identity(graph.embedding(target).output(0)):
        raise graph.PatternError("a residual stream with two sums a layer, which a head could read")
    return stream[::-2]
