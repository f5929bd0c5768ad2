"""Gives a decoder the inputs for images: rows whose embeddings are given, their angles, and what they may see."""

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.transforms import graph
from ovspec.transforms.tap_layers import layer_inputs
from ovspec.vision.base import Wiring

IMAGE_ROWS = "image_rows"  # a row of zeros, and then the pass's given rows
IMAGE_ROW_NUMBERS = "image_row_numbers"  # for each token, its row of those. 0 for text
IMAGE_MASK = "image_mask"  # zero where a row sees a later one, and very low elsewhere
IMAGE_TOKENS = "image_tokens"  # for PagedAttention: one for each token of an image, and zero for text
COS, SIN = "rope_cos", "rope_sin"

_TOKEN_TYPES_INPUT = 25  # of PagedAttention
_SCALING = ("Convert", "Multiply")


def add_image_rows(model: ov.Model, wiring: Wiring, layer_count: int) -> None:
    """Any pass that reads the residual stream must come first. It then reads the given rows too."""
    streams = [_embedded(model)]
    if wiring.num_layers > 1:
        streams += layer_inputs(model, layer_count)[1 : wiring.num_layers]
    table = graph.new_input(IMAGE_ROWS, ov.Type.f32, [-1, wiring.row_width])
    numbers = graph.new_input(IMAGE_ROW_NUMBERS, ov.Type.i32, [-1, -1])
    given = ops.gather(table, numbers, 0)
    is_image = ops.unsqueeze(ops.greater(numbers, np.int32(0)), -1)
    for layer, stream in enumerate(streams):
        readers = stream.get_target_inputs()
        part = ops.slice(given, [layer * wiring.width], [(layer + 1) * wiring.width], [1], [2])
        part = ops.convert(part, stream.get_element_type())
        changed = ops.add(stream, part) if layer else ops.select(is_image, part, stream)
        graph.reroute(readers, changed.output(0))
    model.add_parameters([table, numbers])
    model.validate_nodes_and_infer_types()


def take_angles_as_inputs(model: ov.Model, width: int) -> None:
    """The host works them out, from however many axes a position has."""
    for kind, name in (("Cos", COS), ("Sin", SIN)):
        nodes = graph.nodes_of(model, kind)
        if not nodes or any(len(node.get_output_partial_shape(0)) != 3 for node in nodes):
            raise graph.PatternError("the rotary embedding's angles")
        table = graph.new_input(name, ov.Type.f32, [-1, -1, width])
        for node in nodes:
            graph.reroute(node.output(0).get_target_inputs(), table.output(0))
        model.add_parameters([table])
    model.validate_nodes_and_infer_types()


def attend_within_images(model: ov.Model, is_bidirectional: list[bool]) -> None:
    """`is_bidirectional` has an entry for each attention layer."""
    layers = graph.nodes_of(model, *graph.ATTENTION)
    if len(layers) != len(is_bidirectional):
        raise graph.PatternError(f"{len(is_bidirectional)} attention layers")
    chosen = [layer for layer, flag in zip(layers, is_bidirectional, strict=True) if flag]
    if layers[0].get_type_name() == "PagedAttentionExtension":
        added = graph.new_input(IMAGE_TOKENS, ov.Type.i32, [-1])
        graph.reroute([layer.input(_TOKEN_TYPES_INPUT) for layer in chosen], added.output(0))
    else:
        added = graph.new_input(IMAGE_MASK, ov.Type.f32, [1, 1, -1, -1])
        opened: dict[tuple[int, int], ov.Output] = {}  # layers that share a mask still do
        for layer in chosen:
            mask = layer.input_value(graph.MASK_INPUT)
            if graph.identity(mask) not in opened:
                opened[graph.identity(mask)] = _opened(mask, added)
            layer.input(graph.MASK_INPUT).replace_source_output(opened[graph.identity(mask)])
    model.add_parameters([added])
    model.validate_nodes_and_infer_types()


def _opened(mask: ov.Output, image_mask: ov.Node) -> ov.Output:
    is_open = ops.equal(image_mask, np.float32(0))
    if mask.get_element_type() == ov.Type.boolean:
        return ops.logical_or(mask, is_open).output(0)
    return ops.select(is_open, ops.convert(np.float32(0), mask.get_element_type()), mask).output(0)


def _embedded(model: ov.Model) -> ov.Output:
    """The tokens' embeddings, after any constant factor, which an image's rows do not get."""
    value = graph.embedding(model).output(0)
    while len(readers := graph.readers(value)) == 1 and readers[0].get_type_name() in _SCALING:
        if not all(map(graph.is_weight, readers[0].input_values()[1:])):
            break
        value = readers[0].output(0)
    return value
