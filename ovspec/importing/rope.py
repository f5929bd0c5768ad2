"""Recognises a rotary embedding, and reads back its frequencies."""

from typing import NamedTuple

import numpy as np
import openvino as ov

from ovspec.graph.ops import Rotation
from ovspec.importing import patterns
from ovspec.importing.patterns import LAYOUT, NotImportedError, operands, require, same, skip
from ovspec.transforms import graph

_TABLE_TOLERANCE = 0.02  # a table may have been rounded to bf16
_ROWS_CHECKED = 64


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
    if graph.kind(angles.cosines) == "Gather":
        return _from_tables(angles)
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


def _from_tables(angles: Angles) -> Rotation:
    """Older exports look each position's cosines and sines up."""
    cosines, sines = map(_table, angles)
    gain = float(cosines[0, 0])

    def turns(positions: np.ndarray | np.integer) -> np.ndarray:
        return (cosines[positions] + 1j * sines[positions]) / gain

    # The table is rounded. Each doubling of the position halves what that leaves unknown of a frequency.
    frequencies = np.zeros(cosines.shape[1])
    for position in 2 ** np.arange((len(cosines) - 1).bit_length()):
        frequencies += np.angle(turns(position) * np.exp(-1j * position * frequencies)) / position
    first_half, _ = np.split(frequencies, 2)
    checked = np.linspace(0, len(cosines) - 1, _ROWS_CHECKED).astype(int)
    wanted = np.exp(1j * np.outer(checked, np.tile(first_half, 2)))
    require(np.abs(turns(checked) - wanted).max() < _TABLE_TOLERANCE, angles.cosines)
    return Rotation(tuple(first_half.astype(np.float32).tolist()), gain)


def _table(rows: ov.Output) -> np.ndarray:
    table, positions, axis = operands(rows, "Gather")
    require(patterns.is_input(skip(positions, *LAYOUT), "position_ids") and patterns.scalar(axis) == 0, rows)
    if graph.kind(table) == "Slice":  # to the length of the text
        table, start, *_ = operands(table, "Slice")
        require(patterns.scalar(start) == 0, rows)
    return patterns.constant(table).reshape(-1, patterns.width(rows))
