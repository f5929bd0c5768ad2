"""Rounds floats to the nearest value of a grid, with NNCF's choice of scales and zero points."""

import numpy as np

from ovspec.errors import ModelError
from ovspec.graph.weights import FLOAT_TYPES, Grid, Quantised, Weight

_SMALLEST_SCALE = np.float32(np.finfo(np.float16).smallest_subnormal)


def integer_grid(bits: int, group_size: int, *, symmetric: bool) -> Grid:
    return Grid(bits, group_size, zero_point=2 ** (bits - 1) if symmetric else None)


def in_format(weight: Weight, wanted: str | Grid) -> Weight:
    """Nothing is rounded until it is read."""

    def read_rows(rows: slice) -> np.ndarray | Quantised:
        values = weight.floats(rows)
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = round_to_grid(values, wanted) if isinstance(wanted, Grid) else values.astype(FLOAT_TYPES[wanted])
        if not np.isfinite(rounded.scales if isinstance(rounded, Quantised) else rounded).all():
            raise ModelError(f"The tensor {weight.name} holds NaN, infinity or a huge value. Download it again.")
        return rounded

    if weight.grid == wanted:
        return weight
    return Weight(weight.name, weight.shape, wanted, read_rows)


def round_to_grid(values: np.ndarray, grid: Grid) -> Quantised:
    groups = values.reshape(len(values), -1, grid.group_size)
    scales, zero_points = span(*extremes(groups), grid)
    codes = groups / scales[..., None]
    codes += zero_points[..., None]
    np.rint(codes, out=codes)
    np.clip(codes, 0, 2**grid.bits - 1, out=codes)
    return on_grid(grid, codes.reshape(values.shape), scales, zero_points)


def span(lowest: np.ndarray, highest: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The scales and zero points with which the grid reaches from each group's `lowest` value to its `highest`."""
    if grid.zero_point is None:
        largest_code = 2**grid.bits - 1
        lowest = np.minimum(lowest, 0)
        scales = _storable((np.maximum(highest, 0) - lowest) / largest_code)
        return scales, np.rint(-lowest / scales).clip(0, largest_code)
    # The grid has one more level below zero than above it, so the scale's sign gives that to the largest weight.
    scales = _storable(np.where(-lowest >= highest, -lowest, -highest) / grid.zero_point)
    return scales, np.full_like(scales, grid.zero_point)


def on_grid(grid: Grid, codes: np.ndarray, scales: np.ndarray, zero_points: np.ndarray) -> Quantised:
    """From arrays of floats, to those that the grid stores."""
    return Quantised(
        grid,
        codes=codes.astype(np.uint8, order="C"),
        scales=scales.astype(np.float16, order="C"),
        zero_points=zero_points.astype(np.uint8, order="C") if grid.zero_point is None else None,
    )


def extremes(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """NumPy is several times quicker at this through `reduceat` than along a short last axis."""
    flat = groups.reshape(-1)
    starts = np.arange(0, flat.size, groups.shape[-1])
    shape = groups.shape[:-1]
    return np.minimum.reduceat(flat, starts).reshape(shape), np.maximum.reduceat(flat, starts).reshape(shape)


def _storable(scales: np.ndarray) -> np.ndarray:
    """Rounded to FP16 before they are used, so that the codes make up for that."""
    scales = np.where(np.abs(scales) < _SMALLEST_SCALE, _SMALLEST_SCALE, scales)
    return scales.astype(np.float16).astype(np.float32)
