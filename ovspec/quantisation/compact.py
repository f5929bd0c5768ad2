"""The grids that a fit uses for the CPU's kernels: groups of 32 weights, each with a scale and nothing else.

Small groups lose least for their bits, mostly because a search can try many scales and keep the luckiest.
"""

from functools import cache

import numpy as np

from ovspec.graph.weights import SUPER_GROUP, Grid, Quantised

GROUP_SIZE = 32

# Four bits are closer together near zero, where most weights are. A search found these best for bell-shaped random
# groups. Their range is within six bits, which AVX2 multiplies faster.
_FOUR_BIT_LEVELS = (-34, -28, -22, -17, -13, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28)

# Where a group's largest weight may land, in steps from the outermost level.
_SHIFTS = np.linspace(-0.8, 0.8, 7, dtype=np.float32)

_HALVES = 256  # of a level, on each side of zero. They reach beyond any grid's

_LARGEST_MULTIPLE = 127
_HEADROOM = 1.25  # for a scale that the search, or the errors of other groups, make larger
_FACTOR_BITS = 4  # so that a factor times a byte is exactly an FP16 number, as OpenVINO's scales are
_SMALLEST_HALF = np.float32(np.finfo(np.float16).smallest_subnormal)


def compact_grid(bits: int, inputs: int) -> Grid:
    """With scales of one byte, where the rows are whole super groups."""
    return Grid(
        bits,
        GROUP_SIZE,
        zero_point=0 if bits == 4 else 2 ** (bits - 1),
        table=_FOUR_BIT_LEVELS if bits == 4 else None,
        scale_format="f16" if inputs % SUPER_GROUP else "i8",
        is_compact=True,
    )


class GroupRounder:
    """Rounds a matrix one group of inputs at a time, in any order. A group's weights are [input, output]."""

    def __init__(self, values: np.ndarray, grid: Grid, *, searches: bool = True) -> None:
        outputs, inputs = values.shape
        self._grid = grid
        self._levels = grid.centred_levels.astype(np.float32)
        outermost, second = self._levels[:2]
        self._landings = outermost + (second - outermost) * (_SHIFTS if searches else np.zeros(1, np.float32))
        self._codes = np.empty((inputs, outputs), np.uint8)
        self._scales = np.empty((inputs // GROUP_SIZE, outputs), np.float32)
        self._factors = self._choose_factors(values) if grid.scale_format == "i8" else None

    def round(self, inputs: np.ndarray, weights: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Returns what the weights become. An error `e` in these `inputs` costs `e @ costs @ e`."""
        group = inputs[0] // GROUP_SIZE
        outputs = np.arange(weights.shape[1])
        extremes = weights[np.abs(weights).argmax(0), outputs]
        tried = self._storable(extremes / self._landings[:, None], group)
        level_at = _codes_by_halves(self._grid, as_levels=True)
        weighted = costs @ weights

        # Each try's levels get the scale that suits them best, by least squares.
        refitted = np.empty_like(tried)
        losses = np.empty_like(tried)
        for index, scales in enumerate(tried):
            levels = _nearest(weights, scales, level_at)
            agreement = np.einsum("io,io->o", levels, weighted)
            energy = np.einsum("io,io->o", levels, costs @ levels) + np.finfo(np.float32).tiny
            best = refitted[index] = self._storable(agreement / energy, group)
            # The loss is a small difference of large sums, so it is taken from the errors themselves.
            errors = levels * best - weights
            losses[index] = np.einsum("io,io->o", errors, costs @ errors)

        chosen = losses.argmin(0), outputs
        codes = _nearest(weights, tried[chosen], _codes_by_halves(self._grid, as_levels=False))
        self._codes[inputs] = codes
        self._scales[group] = refitted[chosen]
        return self._levels[codes] * refitted[chosen]

    def result(self) -> Quantised:
        codes = np.ascontiguousarray(self._codes.T)
        if self._factors is None:
            return Quantised(self._grid, codes, self._scales.T.astype(np.float16, order="C"))
        multiples = np.rint(self._scales / self._factors.repeat(SUPER_GROUP // GROUP_SIZE, 0))
        factors = self._factors.T.astype(np.float16, order="C")
        return Quantised(self._grid, codes, multiples.T.astype(np.int8, order="C"), super_scales=factors)

    def _choose_factors(self, values: np.ndarray) -> np.ndarray:
        """As [super group, output]. Each of its groups' scales is a multiple of it."""
        peaks = np.abs(values.reshape(len(values), -1, SUPER_GROUP)).max(-1).T
        mantissas, exponents = np.frexp(peaks * (_HEADROOM / _LARGEST_MULTIPLE / -self._levels[0]))
        factors = np.ldexp(np.ceil(mantissas * 2**_FACTOR_BITS), exponents - _FACTOR_BITS)
        return np.maximum(np.ceil(factors / _SMALLEST_HALF), 1) * _SMALLEST_HALF

    def _storable(self, scales: np.ndarray, group: int) -> np.ndarray:
        """The nearest that the grid can hold, other than zero."""
        if self._factors is None:
            return np.copysign(np.maximum(np.abs(scales).astype(np.float16), _SMALLEST_HALF, dtype=np.float32), scales)
        factors = self._factors[group * GROUP_SIZE // SUPER_GROUP]
        return np.copysign(np.rint(np.abs(scales) / factors).clip(1, _LARGEST_MULTIPLE) * factors, scales)


def round_to_compact(values: np.ndarray, grid: Grid) -> Quantised:
    """Plain rounding, in which each group's largest weight gets the outermost level."""
    rounder = GroupRounder(values, grid, searches=False)
    costs = np.eye(GROUP_SIZE, dtype=np.float32)
    for inputs in np.arange(values.shape[1]).reshape(-1, GROUP_SIZE):
        rounder.round(inputs, values.T[inputs], costs)
    return rounder.result()


@cache
def _codes_by_halves(grid: Grid, *, as_levels: bool) -> np.ndarray:
    """Levels are whole numbers, so all the values between two halves have the same nearest one."""
    levels = grid.centred_levels.astype(np.float32)
    middles = (np.arange(-_HALVES, _HALVES) + 0.5) / 2
    codes = np.abs(middles[:, None] - levels).argmin(1)
    return levels[codes] if as_levels else codes.astype(np.uint8)


def _nearest(weights: np.ndarray, scales: np.ndarray, by_halves: np.ndarray) -> np.ndarray:
    halves = weights * (2 / scales)
    halves += _HALVES
    return by_halves.take(halves.astype(np.intp), mode="clip")
