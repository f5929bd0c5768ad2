"""Adds the hidden states that an Eagle3 head reads to the target's outputs."""

from collections.abc import Sequence

import openvino as ov
from openvino import opset13 as ops

from ovspec.errors import ModelError
from ovspec.transforms import graph


def default_taps(layer_count: int) -> tuple[int, ...]:
    return tuple(sorted((2, layer_count // 2, layer_count - 3)))


def check_taps(taps: Sequence[int], layer_count: int) -> None:
    if not all(0 <= tap <= layer_count for tap in taps):
        raise ModelError(
            f"Cannot tap layers {','.join(map(str, taps))} of a target with {layer_count} layers. "
            f"Give --hidden-layers from 0 to {layer_count}, or use the head that was trained for this target."
        )


def tap_layers(target: ov.Model, taps: Sequence[int], *, with_final: bool = False) -> None:
    """Output the inputs of the layers `taps`, side by side. The layer count names the last layer's output.

    `with_final` appends what the LM head reads, from which training derives the target's distribution.
    """
    inputs = _layer_inputs(target)
    check_taps(taps, len(inputs) - 1)
    tapped = [inputs[tap] for tap in taps] + ([graph.lm_head(target).input_value(0)] if with_final else [])
    graph.add_output(target, ops.concat(tapped, -1).output(0), graph.HIDDEN_OUT)


def tap_one_column(target: ov.Model) -> None:
    """The smallest hidden output that there can be, for a plugin that insists on one."""
    column = ops.slice(graph.final_stream(target), [0], [1], [1], [-1])
    graph.add_output(target, column.output(0), graph.HIDDEN_OUT)


def _layer_inputs(target: ov.Model) -> list[ov.Output]:
    """Walk the residual stream back from the LM head: two sums a layer, down to the embedding."""
    stream = [graph.final_stream(target)]
    for _ in range(2 * len(graph.nodes_of(target, *graph.ATTENTION))):
        stream.append(graph.before_converts(graph.split_residual(stream[-1])[0].get_source_output()))
    if graph.identity(stream[-1]) != graph.identity(graph.embedding(target).output(0)):
        raise graph.PatternError("a residual stream that runs from the embedding to the LM head")
    return stream[::-2]
