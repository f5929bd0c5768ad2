"""Recognises a rotary embedding, and reads back its frequencies."""

from typing import NamedTuple

import numpy as np
import openvino as ov

from ovspec.graph.ops import Rotation
from ovspec.importing import patterns
from ovspec.importing.patterns import LAYOUT, NotImportedError, operands, require, same, skip
from ovspec.transforms import graph


class Angles(NamedTuple):
    cosines: ov.Output
    sines: ov.Output


def split_rope(value: ov.Output) -> tuple[ov.Output, Angles | None]:
    """x * cos + rotate_half(x) * sin, over the start of each head or all of it. Some of SmolLM3's layers have none."""
    if graph.kind(value) not in ("Concat", "Add"):
        return value, None
    rest = None
    if graph.kind(value) == "Concat":
        value, rest = operands(value, "Concat")
    straight, crossed = operands(value, "Add")
    heads, cosines = operands(straight, "Multiply")
    swapped, sines = operands(crossed, "Multiply")
    size = patterns.width(heads)
    negated, first_half = operands(swapped, "Concat")
    second_half, sign = patterns.split_scalar(negated)
    require(sign == -1, negated)
    _require_slice(first_half, heads, slice(0, size // 2))
    _require_slice(second_half, heads, slice(size // 2, size))
    if graph.kind(heads) == "Slice":
        rotated = heads
        heads = operands(rotated, "Slice")[0]
        _require_slice(rotated, heads, slice(0, size))
    if rest is not None:
        _require_slice(rest, heads, slice(size, patterns.width(heads)))
    return heads, Angles(skip(cosines, "Unsqueeze"), skip(sines, "Unsqueeze"))


def _require_slice(value: ov.Output, source: ov.Output, wanted: slice) -> None:
    found_source, found = patterns.read_slice(value)
    require(same(found_source, source) and found == wanted, value)


def read_rotation(model: ov.Model, angles: Angles, max_context: int) -> Rotation:
    """Whatever scaling the model has, the export has turned it into frequencies and a gain."""
    cosines, gain = patterns.split_scalar(angles.cosines)
    sines, sine_gain = patterns.split_scalar(angles.sines)
    (doubled,) = operands(cosines, "Cos")
    require(same(doubled, operands(sines, "Sin")[0]) and sine_gain == gain, sines)
    halves = operands(doubled, "Concat")
    require(len(halves) == 2 and same(*halves), doubled)
    frequencies, positions = operands(skip(halves[0], "Transpose"), "MatMul")
    require(patterns.is_input(skip(positions, *LAYOUT), "position_ids"), positions)
    first = graph.evaluate_at(model, frequencies, 0)
    last = graph.evaluate_at(model, frequencies, max_context - 1)
    if not np.array_equal(first, last):
        raise NotImportedError("its rotary embedding changes with the length of the text")
    return Rotation(tuple(first.tolist()), gain)
