"""Reads an attention block of a stateful graph: its projections, its norms and its rotary embedding."""

from typing import NamedTuple

import numpy as np
import openvino as ov

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels import patterns
from ovspec.backends.kernels.patterns import Projection, RmsNorm, operands, require, same, skip
from ovspec.backends.kernels.plan import Rope
from ovspec.transforms import graph

# These move values about. That they do so as a decoder does is left to the check against OpenVINO's logits.
_LAYOUT = ("Reshape", "Transpose", "Unsqueeze", "Broadcast")
_SCALE_INPUT = 4  # any input after it, such as attention sinks, is unknown here


class Rotation(NamedTuple):
    cosines: ov.Output
    sines: ov.Output

    @property
    def identity(self) -> tuple[int, ...]:
        return *graph.identity(self.cosines), *graph.identity(self.sines)


class Heads(NamedTuple):
    """The queries or the keys."""

    projection: Projection
    norm: RmsNorm | None
    rotation: Rotation | None


class Attention(NamedTuple):
    queries: Heads
    keys: Heads
    values: Projection
    head_size: int
    scale: float


def read_attention(output: ov.Output) -> Attention:
    attention = skip(output, "Slice", *_LAYOUT)  # DFlash drops its context's rows here
    inputs = operands(attention, "ScaledDotProductAttention")
    require(len(inputs) <= _SCALE_INPUT + 1, attention)
    head_size = patterns.width(inputs[0])
    require(patterns.width(attention) == head_size, attention)
    scale = patterns.scalar(inputs[_SCALE_INPUT]) if len(inputs) > _SCALE_INPUT else head_size**-0.5
    queries = _read_heads(inputs[0])
    keys = _read_heads(_new_rows(inputs[1]))
    values = patterns.read_projection(skip(_new_rows(inputs[2]), *_LAYOUT))
    require(len({heads.rotation and heads.rotation.identity for heads in (queries, keys)}) == 1, attention)
    for norm in (queries.norm, keys.norm):
        require(norm is None or len(norm.weight) == head_size, attention)
    return Attention(queries, keys, values, head_size, scale)


def _new_rows(value: ov.Output) -> ov.Output:
    """The keys or values that this call adds to the state."""
    joined = skip(value, *_LAYOUT)
    parts = operands(joined, "Concat")
    require(len(parts) == 2 and graph.kind(skip(parts[0], "Gather")) == "ReadValue", joined)
    return parts[1]


def _read_heads(value: ov.Output) -> Heads:
    rotation, norm = None, None
    if graph.kind(value) in ("Concat", "Add"):  # some of SmolLM3's layers have none
        value, rotation = _read_rotation(value)
    value = skip(value, *_LAYOUT)
    if patterns.is_norm(value):
        norm = patterns.read_norm(value)
        value = skip(norm.source, *_LAYOUT)
    return Heads(patterns.read_projection(value), norm, rotation)


def _read_rotation(value: ov.Output) -> tuple[ov.Output, Rotation]:
    """x * cos + rotate_half(x) * sin, over the start of each head or all of it."""
    rest = None
    if graph.kind(value) == "Concat":
        value, rest = operands(value, "Concat")
    straight, crossed = operands(value, "Add")
    heads, cosines = operands(straight, "Multiply")
    swapped, sines = operands(crossed, "Multiply")
    size = patterns.width(heads)
    negated, first_half = operands(swapped, "Concat")
    second_half, sign = patterns.split_factors(negated)
    require((sign == -1).all(), negated)
    _require_slice(first_half, heads, slice(0, size // 2))
    _require_slice(second_half, heads, slice(size // 2, size))
    if graph.kind(heads) == "Slice":
        rotated, heads = heads, operands(heads, "Slice")[0]
        _require_slice(rotated, heads, slice(0, size))
    if rest is not None:
        _require_slice(rest, heads, slice(size, patterns.width(heads)))
    return heads, Rotation(skip(cosines, "Unsqueeze"), skip(sines, "Unsqueeze"))


def _require_slice(value: ov.Output, source: ov.Output, wanted: slice) -> None:
    found_source, found = patterns.read_slice(value)
    require(same(found_source, source) and found == wanted, value)


def read_rope(model: ov.Model, rotation: Rotation, max_context: int) -> Rope:
    """Whatever scaling the model has, the export has turned it into frequencies and a gain."""
    cosines, gain = patterns.split_factors(rotation.cosines)
    sines, sine_gain = patterns.split_factors(rotation.sines)
    (doubled,) = operands(cosines, "Cos")
    require(same(doubled, operands(sines, "Sin")[0]) and (gain == gain[0]).all() and (sine_gain == gain).all(), sines)
    halves = operands(doubled, "Concat")
    require(len(halves) == 2 and same(*halves), doubled)
    frequencies, positions = operands(skip(halves[0], "Transpose"), "MatMul")
    require(same(skip(positions, *_LAYOUT), graph.parameter(model, "position_ids").output(0)), positions)
    first, last = (graph.evaluate_at(model, frequencies, position) for position in (0, max_context - 1))
    if not np.array_equal(first, last):
        raise UnsupportedError("its rotary embedding changes with the length of the text")
    return Rope(tuple(first.tolist()), float(gain[0]))
