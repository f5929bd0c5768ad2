"""Weights that are other weights' rows in another arrangement. Nothing is read until it is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

import numpy as np

from ovspec.errors import ModelError
from ovspec.graph.weights import Quantised, Weight

Rows = np.ndarray | Quantised

_LARGEST_STEP = 2  # between rows that are read together, with those between them


def join_rows(parts: Sequence[Rows]) -> Rows:
    first = parts[0]
    if len(parts) == 1:
        return first
    if not isinstance(first, Quantised):
        return np.concatenate([np.asarray(part) for part in parts])
    arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in first.arrays}
    return Quantised(first.grid, **arrays)


def take_rows(weight: Weight, name: str, count: int, source_of: Callable[[np.ndarray], np.ndarray]) -> Weight:
    """`source_of` maps the numbers of the new weight's `count` rows to those of the old one's."""

    def read_rows(rows: slice) -> Rows:
        sources = source_of(np.arange(rows.start, rows.stop))
        steps = np.diff(sources)
        runs = np.split(sources, np.flatnonzero((steps < 1) | (steps > _LARGEST_STEP)) + 1)
        return join_rows([weight.read(slice(run[0], run[-1] + 1))[run - run[0]] for run in runs])

    return Weight(name, (count, *weight.shape[1:]), weight.format, read_rows)


def share(weight: Weight, index: int, count: int) -> Weight:
    """One of `count` equal runs of its rows."""
    size = weight.shape[0] // count
    start = index * size
    shape = (size, *weight.shape[1:])
    return Weight(
        weight.name, shape, weight.format, lambda rows: weight.read(slice(start + rows.start, start + rows.stop))
    )


def deal_rows(weight: Weight, names: Sequence[str], run: int) -> list[Weight]:
    """The first `run` rows go to the first name, the next ones to the second, and so on round."""
    period = run * len(names)
    if run < 1 or weight.shape[0] % period:
        raise ModelError(f"The rows of {weight.name} do not fit the model's config. Download the model again.")

    def dealt(name: str, start: int) -> Weight:
        return take_rows(
            weight, name, weight.shape[0] // len(names), lambda rows: rows // run * period + start + rows % run
        )

    return [dealt(name, index * run) for index, name in enumerate(names)]


def stack(name: str, parts: Sequence[Weight]) -> Weight:
    """One below the other. If they differ in format, it has floats."""
    first = parts[0]
    for part in parts:
        if part.shape[1:] != first.shape[1:]:
            raise ModelError(f"The shapes of {first.name} and {part.name} differ. Download the model again.")
    is_uniform = all(part.format == first.format for part in parts)
    starts = np.cumsum([0, *(part.shape[0] for part in parts)]).tolist()

    def read_rows(rows: slice) -> Rows:
        pieces = []
        for part, start in zip(parts, starts, strict=False):
            if start < rows.stop and rows.start < start + part.shape[0]:
                own = slice(max(rows.start - start, 0), rows.stop - start)
                pieces.append(part.read(own) if is_uniform else part.floats(own))
        return join_rows(pieces)

    return Weight(name, (starts[-1], *first.shape[1:]), first.format if is_uniform else "f32", read_rows)


def interleave(name: str, even: Weight, odd: Weight) -> Weight:
    """Their rows take turns."""
    count = even.shape[0]
    both = stack(name, [even, odd])

    def read_rows(rows: slice) -> Rows:
        first, end = rows.start // 2, -(-rows.stop // 2)
        halves = join_rows([both.read(slice(start + first, start + end)) for start in (0, count)])
        wanted = np.arange(rows.start, rows.stop)
        return halves[wanted // 2 - first + wanted % 2 * (end - first)]

    return replace(both, read_rows=read_rows)


def flatten(weight: Weight, name: str, *, transposes: bool = False) -> Weight:
    """From [expert, row, ...] to all the experts' rows, each as one axis."""
    count, *inner = weight.shape
    rows, *rest = inner[::-1] if transposes else inner

    def one(expert: int) -> Weight:
        return Weight(name, (rows, prod(rest)), weight.format, lambda own: _expert(weight, expert, transposes)[own])

    return stack(name, [one(expert) for expert in range(count)])


@lru_cache(maxsize=2)  # the codes and the scales of one, until its last rows have been read
def _expert(weight: Weight, index: int, transposes: bool) -> np.ndarray:
    values = weight.array(slice(index, index + 1))[0]
    return np.ascontiguousarray(values.T) if transposes else values.reshape(len(values), -1)


def reshape(weight: Weight, name: str, *shape: int) -> Weight:
    """Of a small tensor, which is read whole, as floats."""
    if prod(shape) != weight.size:
        raise ModelError(f"The size of {weight.name} does not fit the model's config. Download the model again.")
    return Weight(name, shape, "f32", lambda rows: weight.floats().reshape(shape)[rows])


def computed(weight: Weight, name: str, function: Callable[[np.ndarray], np.ndarray]) -> Weight:
    """A function of each value."""
    return Weight(name, weight.shape, "f32", lambda rows: function(weight.floats(rows)).astype(np.float32))
