"""Reads one decoder layer of a graph, from its output back to its input, and packs it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import openvino as ov

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels import patterns
from ovspec.backends.kernels.packing import Packer
from ovspec.backends.kernels.patterns import Projection, RmsNorm, operands, require, same
from ovspec.backends.kernels.plan import Geometry, Layer, Linear, Norm
from ovspec.backends.kernels.read_attention import Attention, Rotation, read_attention, read_rope
from ovspec.transforms import graph


class Branch(NamedTuple):
    """The end of what a residual sum adds to the stream."""

    projection: Projection
    norm: RmsNorm | None


class Mlp(NamedTuple):
    norm: RmsNorm
    gate_up: list[Projection]
    down: Branch
    uses_gelu: bool


class GraphLayer(NamedTuple):
    input: ov.Output  # what the first residual sum adds to
    attention: Attention
    output: Branch
    mlp: Mlp

    @property
    def qkv(self) -> list[Projection]:
        return [self.attention.queries.projection, self.attention.keys.projection, self.attention.values]


def read_layers(output: ov.Output, count: int) -> list[GraphLayer]:
    layers: list[GraphLayer] = []
    while len(layers) < count:
        middle, down = _read_residual(layers[0].input if layers else output)
        mlp = _read_mlp(down)
        require(same(mlp.norm.source, middle), middle)
        start, branch = _read_residual(middle)
        layers.insert(0, GraphLayer(start, read_attention(branch.projection.source), branch, mlp))
    return layers


def _read_residual(total: ov.Output) -> tuple[ov.Output, Branch]:
    stream, branch = operands(total, "Add")
    if patterns.is_norm(branch):
        norm = patterns.read_norm(branch)
        return stream, Branch(patterns.read_projection(norm.source), norm)
    projected, factor = patterns.split_scalar(branch)  # Granite's
    return stream, Branch(scaled(patterns.read_projection(projected), factor), None)


def scaled(projection: Projection, factor: float) -> Projection:
    """With a factor on its output."""
    if factor == 1:
        return projection
    weights = projection.weights
    scales = np.ones(weights.inputs, np.float32) if weights.input_scales is None else weights.input_scales
    bias = None if weights.bias is None else weights.bias * factor
    return projection._replace(weights=replace(weights, input_scales=scales * np.float32(factor), bias=bias))


def _read_mlp(branch: Branch) -> Mlp:
    """down(activation(gate(x)) * up(x)), with the two factors in either order."""
    down = branch.projection
    activated, up = operands(down.source, "Multiply")
    if graph.kind(activated) not in ("Swish", "Gelu", "Multiply"):
        activated, up = up, activated
    activation, scales = patterns.split_factors(activated)
    uses_gelu = graph.kind(activation) == "Gelu"
    gate = operands(activation, "Gelu" if uses_gelu else "Swish")
    is_tanh_form = str(activation.get_node().get_attributes().get("approximation_mode")).lower() == "tanh"
    require(len(gate) == 1 and is_tanh_form == uses_gelu, activation)
    if down.weights.input_scales is not None:  # AWQ may scale a factor or the product, which comes to the same
        scales = scales * down.weights.input_scales
    norm, gate_up = take_norm([patterns.read_projection(gate[0]), patterns.read_projection(up)])
    down = down._replace(weights=patterns.with_input_scales(down.weights, scales))
    return Mlp(norm, gate_up, Branch(down, branch.norm), uses_gelu)


def common_source(projections: Sequence[Projection]) -> ov.Output:
    source = projections[0].source
    require(all(same(projection.source, source) for projection in projections), source)
    return source


def take_norm(projections: Sequence[Projection]) -> tuple[RmsNorm, list[Projection]]:
    """The norm that they read. Its weight came as their input scales, and stays so if AWQ has made those differ."""
    norm = patterns.read_norm(common_source(projections))
    scales = [norm.weight if p.weights.input_scales is None else p.weights.input_scales for p in projections]
    if not all(np.array_equal(other, scales[0]) for other in scales):
        return norm, list(projections)
    unscaled = [p._replace(weights=patterns.with_input_scales(p.weights, norm.weight)) for p in projections]
    return norm._replace(weight=scales[0]), unscaled


class LayerPacker:
    """Packs the layers of one model, which share a geometry."""

    def __init__(self, model: ov.Model, packer: Packer, layers: Sequence[GraphLayer], max_context: int) -> None:
        self._packer = packer
        rotations: dict[object, Rotation] = {}
        for layer in layers:
            if rotation := layer.attention.queries.rotation:
                rotations.setdefault(rotation.identity, rotation)
        self._rotations = list(rotations)
        ropes = tuple(read_rope(model, rotation, max_context) for rotation in rotations.values())
        if not ropes:
            raise UnsupportedError("it has no rotary embedding")
        geometries = {
            Geometry(
                hidden_size=layer.output.projection.weights.outputs,
                intermediate_size=layer.mlp.down.projection.weights.inputs,
                heads=layer.attention.queries.projection.weights.outputs // layer.attention.head_size,
                kv_heads=layer.attention.values.weights.outputs // layer.attention.head_size,
                head_size=layer.attention.head_size,
                attention_scale=layer.attention.scale,
                ropes=ropes,
                uses_gelu=layer.mlp.uses_gelu,
            )
            for layer in layers
        }
        if len(geometries) > 1:
            raise UnsupportedError("its layers differ in size")
        self.geometry = geometries.pop()

    def linear(self, projections: Sequence[Projection], *, is_sensitive: bool = False) -> Linear:
        return self._packer.linear([projection.weights for projection in projections], is_sensitive=is_sensitive)

    def norm(self, norm: RmsNorm) -> Norm:
        return self._packer.norm(norm.weight, norm.epsilon)

    def optional_norm(self, norm: RmsNorm | None) -> Norm | None:
        return self.norm(norm) if norm else None

    def layer(self, layer: GraphLayer, norm: RmsNorm, qkv: Sequence[Projection], window: int | None) -> Layer:
        """In the order of their use, so that a pass reads the file from start to end."""
        rotation = layer.attention.queries.rotation
        return Layer(
            attention_norm=self.norm(norm),
            qkv=self.linear(qkv, is_sensitive=True),
            query_norm=self.optional_norm(layer.attention.queries.norm),
            key_norm=self.optional_norm(layer.attention.keys.norm),
            output=self.linear([layer.output.projection]),
            output_norm=self.optional_norm(layer.output.norm),
            mlp_norm=self.norm(layer.mlp.norm),
            gate_up=self.linear(layer.mlp.gate_up),
            down=self.linear([layer.mlp.down.projection]),
            down_norm=self.optional_norm(layer.mlp.down.norm),
            window=window,
            rope=self._rotations.index(rotation.identity) if rotation else None,
        )
