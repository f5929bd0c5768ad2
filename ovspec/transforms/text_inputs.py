"""Gives every decoder the same inputs: token ids, a mask, and one position for each token."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.errors import ModelError
from ovspec.transforms import graph
from ovspec.transforms.share_embedding import EMBEDS

_KNOWN_INPUTS = frozenset({"input_ids", "attention_mask", "position_ids", "beam_idx", "cache_position"})
_DEEPSTACK = "deepstack_visual_embeds"


def join_embeddings(decoder: ov.Model, embeddings: Sequence[ov.Model]) -> None:
    """Put a vision-language export's text embedding in front of its language model, and Gemma 4's second one."""
    token_ids = graph.new_input("input_ids", ov.Type.i64, [-1, -1])
    decoder.add_parameters([token_ids])
    for name, embedding in zip((EMBEDS, "per_layer_inputs"), embeddings, strict=False):
        if name != EMBEDS and not graph.has_input(decoder, name):
            continue  # the larger models have no use for it
        graph.reroute(embedding.get_parameters()[0].output(0).get_target_inputs(), token_ids.output(0))
        looked_up = embedding.get_result().input_value(0)
        looked_up.set_names(set())
        _replace_input(decoder, graph.parameter(decoder, name), looked_up.get_node())
    decoder.validate_nodes_and_infer_types()


def use_text_inputs(model: ov.Model) -> None:
    if not graph.has_input(model, "input_ids"):
        return  # a head
    if graph.has_input(model, "token_type_ids"):
        _drop_token_types(model)
    if graph.has_input(model, _DEEPSTACK):
        _drop_deepstack(model)
    if not graph.has_input(model, "position_ids"):
        _add_positions(model)
    elif len(graph.parameter(model, "position_ids").get_partial_shape()) == 3:
        _repeat_positions(model)
    model.validate_nodes_and_infer_types()


def check_inputs(model: ov.Model) -> None:
    """Of a target, after `use_text_inputs`."""
    if unknown := [port.get_any_name() for port in model.inputs if not port.get_names() & _KNOWN_INPUTS]:
        raise ModelError(f"This model has the input {unknown[0]!r}, which ovspec cannot fill. Use a text decoder.")


def _replace_input(model: ov.Model, old: ov.op.Parameter, value: ov.Node) -> None:
    graph.reroute(old.output(0).get_target_inputs(), value.output(0))
    model.remove_parameter(old)


def _drop_token_types(model: ov.Model) -> None:
    """They mark the tokens of images, which see each other."""
    shape = ops.shape_of(graph.parameter(model, "input_ids"))
    _replace_input(model, graph.parameter(model, "token_type_ids"), ops.broadcast(np.int64(0), shape))


def _drop_deepstack(model: ov.Model) -> None:
    """Qwen3-VL adds these to an image's rows after its first layers. `image_inputs` puts in sums of its own."""
    given = graph.parameter(model, _DEEPSTACK)
    for node in graph.readers(given.output(0)):
        while node.get_type_name() not in ("Add", "Result"):
            (node, *_) = graph.readers(node.output(0))
        if node.get_type_name() != "Add" or graph.kind(node.input_value(1)) != "Multiply":
            raise graph.PatternError("the sums of an image's features")
        graph.reroute(node.output(0).get_target_inputs(), node.input_value(0))
    model.remove_parameter(given)
    model.remove_parameter(graph.parameter(model, "visual_pos_masks"))


def _repeat_positions(model: ov.Model) -> None:
    """Qwen's vision models take a position on each of several axes. For text they are all the same."""
    by_axis = graph.parameter(model, "position_ids")
    positions = graph.new_input("position_ids", ov.Type.i64, [-1, -1])
    repeats = np.array([by_axis.get_partial_shape()[0].get_length(), 1, 1])
    _replace_input(model, by_axis, ops.tile(ops.unsqueeze(positions, 0), repeats))
    model.add_parameters([positions])


def _add_positions(model: ov.Model) -> None:
    """LFM2's rope counts the cached rows itself, which is wrong as soon as sequences share a pass."""
    products = [graph.angle_product(cosine) for cosine in graph.nodes_of(model, "Cos")]
    if products and all(products):
        positions = graph.new_input("position_ids", ov.Type.i64, [-1, -1])
        row = ops.convert(ops.unsqueeze(positions, 1), ov.Type.f32)
        graph.reroute([product.input(1) for product in products if product], row.output(0))
        model.add_parameters([positions])
