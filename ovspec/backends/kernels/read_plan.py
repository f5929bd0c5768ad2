"""Reads a decoder's graph, or an Eagle3 head's, into a plan. It walks from the logits back to the embedding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import openvino as ov

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels import patterns
from ovspec.backends.kernels.packing import Packer
from ovspec.backends.kernels.patterns import Projection, RmsNorm, operands, require, same
from ovspec.backends.kernels.plan import Decoder, Geometry, HeadParts, Layer, Linear, Matrix, Norm
from ovspec.backends.kernels.read_attention import Attention, read_attention, read_rope
from ovspec.transforms import graph


class _Mlp(NamedTuple):
    norm: RmsNorm
    gate_up: list[Projection]
    down: Projection


class _Layer(NamedTuple):
    input: ov.Output  # what the first residual sum adds to
    attention: Attention
    output: Projection
    mlp: _Mlp

    @property
    def qkv(self) -> list[Projection]:
        return [self.attention.queries.projection, self.attention.keys.projection, self.attention.values]


def read_decoder(model: ov.Model, packer: Packer, windows: Sequence[int | None], max_context: int) -> Decoder:
    final_norm, (lm_head,) = _take_norm([_read_lm_head(model)])
    layers = [_read_layer(final_norm.source)]
    while len(layers) < len(windows):
        layers.insert(0, _read_layer(layers[0].input))
    geometry = _read_geometry(model, layers, max_context)
    packed_layers = []
    for layer, window in zip(layers, windows, strict=True):
        norm, qkv = _take_norm(layer.qkv)
        require(same(norm.source, layer.input), layer.input)
        packed_layers.append(_pack_layer(packer, layer, norm, qkv, window))
    packed_norm = _pack_norm(packer, final_norm)
    packed_lm_head = _pack(packer, [lm_head], is_sensitive=True)
    table = _read_embedding(model, layers[0].input)
    embedding = packed_lm_head[0] if table.constant == lm_head.constant else _pack(packer, [table])[0]
    return Decoder(geometry, embedding, tuple(packed_layers), packed_norm, packed_lm_head)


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
    lm_head = _read_lm_head(model)
    stream, final_norm = lm_head.source, None
    if patterns.is_norm(stream):
        final_norm, (lm_head,) = _take_norm([lm_head])
        stream = final_norm.source
    layer = _read_layer(stream)
    joined = _common_source(layer.qkv)
    halves = operands(joined, "Concat")
    require(len(halves) == 2, joined)
    embedding_norm, hidden_norm = map(patterns.read_norm, halves)
    norms_residual = same(layer.input, halves[1])
    require(norms_residual or same(layer.input, hidden_norm.source), layer.input)
    tap_norms, fc = _read_fc(model, hidden_norm.source)
    table = _read_embedding(model, embedding_norm.source)

    parts = HeadParts(
        tap_norms=tuple(_pack_norm(packer, norm) for norm in tap_norms),
        fc=_pack(packer, [fc]),
        embedding_norm=_pack_norm(packer, embedding_norm),
        norms_residual=norms_residual,
        target_ids=packer.array(target_ids.astype(np.int64)),
    )
    layers = (_pack_layer(packer, layer, hidden_norm, layer.qkv, window),)
    packed_norm = _pack_norm(packer, final_norm) if final_norm else None
    packed_lm_head = _pack(packer, [lm_head])
    embedding: Matrix | None = _pack(packer, [table])[0] if packs_embedding else None
    return Decoder(_read_geometry(model, [layer], max_context), embedding, layers, packed_norm, packed_lm_head, parts)


def _read_lm_head(model: ov.Model) -> Projection:
    return patterns.read_projection(graph.before_converts(graph.result(model, "logits").input_value(0)))


def _read_embedding(model: ov.Model, value: ov.Output) -> Projection:
    table, token_ids, axis = operands(value, "Gather")
    require(same(token_ids, graph.parameter(model, "input_ids").output(0)) and patterns.scalar(axis) == 0, value)
    return Projection(token_ids, *patterns.read_weights(table))


def _read_layer(output: ov.Output) -> _Layer:
    middle, down = _read_residual(output)
    mlp = _read_mlp(down)
    require(same(mlp.norm.source, middle), middle)
    start, projection = _read_residual(middle)
    return _Layer(start, read_attention(projection.source), projection, mlp)


def _read_residual(total: ov.Output) -> tuple[ov.Output, Projection]:
    stream, branch = operands(total, "Add")
    return stream, patterns.read_projection(branch)


def _read_mlp(down: Projection) -> _Mlp:
    """down(silu(gate(x)) * up(x)), with the two factors in either order."""
    activated, up = operands(down.source, "Multiply")
    if graph.kind(activated) not in ("Swish", "Multiply"):
        activated, up = up, activated
    swish, scales = patterns.split_factors(activated)
    gate = operands(swish, "Swish")
    require(len(gate) == 1, swish)
    if down.weights.input_scales is not None:  # AWQ may scale a factor or the product, which comes to the same
        scales = scales * down.weights.input_scales
    norm, gate_up = _take_norm([patterns.read_projection(gate[0]), patterns.read_projection(up)])
    return _Mlp(norm, gate_up, down._replace(weights=patterns.with_input_scales(down.weights, scales)))


def _read_fc(model: ov.Model, value: ov.Output) -> tuple[list[RmsNorm], Projection]:
    """The head's first projection, with a norm on all the taps, on each of them, or on none."""
    features = graph.parameter(model, graph.HIDDEN_IN).output(0)
    fc = patterns.read_projection(value, may_be_float=True)
    if patterns.is_norm(fc.source):
        norm, (fc,) = _take_norm([fc])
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


def _common_source(projections: Sequence[Projection]) -> ov.Output:
    source = projections[0].source
    require(all(same(projection.source, source) for projection in projections), source)
    return source


def _take_norm(projections: Sequence[Projection]) -> tuple[RmsNorm, list[Projection]]:
    """The norm that they read. Its weight came as their input scales, and stays so if AWQ has made those differ."""
    norm = patterns.read_norm(_common_source(projections))
    scales = [norm.weight if p.weights.input_scales is None else p.weights.input_scales for p in projections]
    if not all(np.array_equal(other, scales[0]) for other in scales):
        return norm, list(projections)
    unscaled = [p._replace(weights=patterns.with_input_scales(p.weights, norm.weight)) for p in projections]
    return norm._replace(weight=scales[0]), unscaled


def _read_geometry(model: ov.Model, layers: Sequence[_Layer], max_context: int) -> Geometry:
    rope = read_rope(model, layers[0].attention.queries, max_context)
    geometries = set()
    for layer in layers:
        attention = layer.attention
        require(same(attention.queries.cosines, layers[0].attention.queries.cosines), attention.queries.cosines)
        geometry = Geometry(
            hidden_size=layer.output.weights.outputs,
            intermediate_size=layer.mlp.down.weights.inputs,
            heads=attention.queries.projection.weights.outputs // attention.head_size,
            kv_heads=attention.values.weights.outputs // attention.head_size,
            head_size=attention.head_size,
            attention_scale=attention.scale,
            rope=rope,
        )
        geometries.add(geometry)
    if len(geometries) > 1:
        raise UnsupportedError("its layers differ in size")
    return geometries.pop()


def _pack(packer: Packer, projections: Sequence[Projection], *, is_sensitive: bool = False) -> Linear:
    return packer.linear([projection.weights for projection in projections], is_sensitive=is_sensitive)


def _pack_norm(packer: Packer, norm: RmsNorm) -> Norm:
    return packer.norm(norm.weight, norm.epsilon)


def _pack_layer(packer: Packer, layer: _Layer, norm: RmsNorm, qkv: Sequence[Projection], window: int | None) -> Layer:
    """In the order of their use, so that a pass reads the file from start to end."""
    query_norm, key_norm = layer.attention.queries.norm, layer.attention.keys.norm
    return Layer(
        attention_norm=_pack_norm(packer, norm),
        qkv=_pack(packer, qkv, is_sensitive=True),
        query_norm=_pack_norm(packer, query_norm) if query_norm else None,
        key_norm=_pack_norm(packer, key_norm) if key_norm else None,
        output=_pack(packer, [layer.output]),
        mlp_norm=_pack_norm(packer, layer.mlp.norm),
        gate_up=_pack(packer, layer.mlp.gate_up),
        down=_pack(packer, [layer.mlp.down]),
        window=window,
    )
