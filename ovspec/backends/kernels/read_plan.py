"""Reads a decoder's graph, or a head's, into a plan. It walks from the logits back to the embedding."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import openvino as ov

from ovspec.architectures.dflash import BlockAttention
from ovspec.backends.kernels import patterns
from ovspec.backends.kernels.packing import Packer
from ovspec.backends.kernels.patterns import Projection, RmsNorm, operands, require, same
from ovspec.backends.kernels.plan import Decoder, HeadParts
from ovspec.backends.kernels.read_layer import LayerPacker, common_source, read_layers, scaled, take_norm
from ovspec.transforms import graph


def read_decoder(model: ov.Model, packer: Packer, windows: Sequence[int | None], max_context: int) -> Decoder:
    logits, logit_scale = patterns.split_scalar(_logits(model))
    final_norm, (lm_head,) = take_norm([patterns.read_projection(logits)])
    layers = read_layers(final_norm.source, len(windows))
    pack = LayerPacker(model, packer, layers, max_context)
    packed_layers = []
    for layer, window in zip(layers, windows, strict=True):
        norm, qkv = take_norm(layer.qkv)
        require(same(norm.source, layer.input), layer.input)
        packed_layers.append(pack.layer(layer, norm, qkv, window))
    packed_norm = pack.norm(final_norm)
    packed_lm_head = pack.linear([scaled(lm_head, logit_scale)], is_sensitive=True)
    embeds, embedding_scale = patterns.split_scalar(layers[0].input)
    table = _read_embedding(model, embeds)
    embedding = packed_lm_head[0] if table.constant == lm_head.constant else pack.linear([table])[0]
    return Decoder(pack.geometry, embedding, tuple(packed_layers), packed_norm, packed_lm_head, None, embedding_scale)


def read_head(
    model: ov.Model,
    packer: Packer,
    target_ids: np.ndarray,
    window: int | None,
    max_context: int,
    *,
    packs_embedding: bool,
) -> Decoder:
    """The graph still has its `fc`, and has an embedding: its own, or its target's."""
    lm_head = patterns.read_projection(_logits(model))
    stream, final_norm = lm_head.source, None
    if patterns.is_norm(stream):
        final_norm, (lm_head,) = take_norm([lm_head])
        stream = final_norm.source
    (layer,) = read_layers(stream, 1)
    joined = common_source(layer.qkv)
    halves = operands(joined, "Concat")
    require(len(halves) == 2, joined)
    embedding_norm, hidden_norm = map(patterns.read_norm, halves)
    norms_residual = same(layer.input, halves[1])
    require(norms_residual or same(layer.input, hidden_norm.source), layer.input)
    tap_norms, fc = _read_fc(model, hidden_norm.source)
    table = _read_embedding(model, embedding_norm.source)

    pack = LayerPacker(model, packer, [layer], max_context)
    parts = HeadParts(
        tap_norms=tuple(map(pack.norm, tap_norms)),
        fc=pack.linear([fc]),
        target_ids=packer.array(target_ids.astype(np.int64)),
        embedding_norm=pack.norm(embedding_norm),
        norms_residual=norms_residual,
    )
    layers = (pack.layer(layer, hidden_norm, layer.qkv, window),)
    packed_norm = pack.optional_norm(final_norm)
    packed_lm_head = pack.linear([lm_head])
    embedding = pack.linear([table])[0] if packs_embedding else None
    return Decoder(pack.geometry, embedding, layers, packed_norm, packed_lm_head, parts)


def read_dflash(
    model: ov.Model,
    packer: Packer,
    target_ids: np.ndarray | None,
    attention: Sequence[BlockAttention],
    max_context: int,
    *,
    packs_embedding: bool,
    packs_lm_head: bool,
) -> Decoder:
    """The graph still has its `fc`, and has an embedding and an LM head."""
    final_norm, (lm_head,) = take_norm([patterns.read_projection(_logits(model))])
    layers = read_layers(final_norm.source, len(attention))
    pack = LayerPacker(model, packer, layers, max_context)
    context = operands(common_source(layers[0].qkv), "Concat")[0]
    context_norm = patterns.read_norm(context)
    fc = patterns.read_projection(context_norm.source, may_be_float=True)
    require(same(fc.source, graph.parameter(model, graph.HIDDEN_IN).output(0)), fc.source)
    feature_scale = 1.0 if fc.weights.input_scales is None else float(fc.weights.input_scales[0])
    parts = HeadParts(
        tap_norms=(),
        fc=pack.linear([fc._replace(weights=replace(fc.weights, input_scales=None))]),
        target_ids=None if target_ids is None else packer.array(target_ids.astype(np.int64)),
        context_norm=pack.norm(context_norm),
        feature_scale=feature_scale,
    )
    packed_layers = []
    for layer, seen in zip(layers, attention, strict=True):
        own_context, block = operands(common_source(layer.qkv), "Concat")
        norm = patterns.read_norm(block)
        require(same(own_context, context) and same(norm.source, layer.input), block)
        packed = pack.layer(layer, norm, layer.qkv, seen.window)
        packed_layers.append(
            replace(packed, is_causal=seen.is_causal, window_ends_at_anchor=seen.window_ends_at_anchor)
        )
    packed_norm = pack.norm(final_norm)
    packed_lm_head = pack.linear([lm_head]) if packs_lm_head else ()
    embeds, embedding_scale = patterns.split_scalar(layers[0].input)
    embedding = pack.linear([_read_embedding(model, embeds)])[0] if packs_embedding else None
    return Decoder(pack.geometry, embedding, tuple(packed_layers), packed_norm, packed_lm_head, parts, embedding_scale)


def _logits(model: ov.Model) -> ov.Output:
    return graph.before_converts(graph.result(model, "logits").input_value(0))


def _read_embedding(model: ov.Model, value: ov.Output) -> Projection:
    table, token_ids, axis = operands(value, "Gather")
    require(same(token_ids, graph.parameter(model, "input_ids").output(0)) and patterns.scalar(axis) == 0, value)
    return Projection(token_ids, *patterns.read_weights(table))


def _read_fc(model: ov.Model, value: ov.Output) -> tuple[list[RmsNorm], Projection]:
    """The head's first projection, with a norm on all the taps, on each of them, or on none."""
    features = graph.parameter(model, graph.HIDDEN_IN).output(0)
    fc = patterns.read_projection(value, may_be_float=True)
    if patterns.is_norm(fc.source):
        norm, (fc,) = take_norm([fc])
        require(same(norm.source, features), value)
        return [norm], fc
    require(fc.weights.input_scales is None, value)
    if same(fc.source, features):
        return [], fc
    norms = [patterns.read_norm(tap) for tap in operands(fc.source, "Concat")]
    start = 0
    for norm in norms:
        source, columns = patterns.read_slice(norm.source)
        require(same(source, features) and columns.start == start, norm.source)
        start = columns.stop
    return norms, fc
