"""GPTQ: rounds a matrix's columns in turn, and lets the later ones make up for each error on the inputs that it saw."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ovspec.graph.weights import Grid, Quantised
from ovspec.quantisation.compact import GROUP_SIZE, GroupRounder
from ovspec.quantisation.rounding import on_grid, span

# Both are in units of a usual token's squared length.
# What each input counts for before any token is seen. The fewer the tokens, the nearer this keeps a fit to rounding.
_DAMPING = 1.8
# The most that one token counts for. Attention sinks have more, but float32 can factor only so much of one direction.
# Many short texts have many sinks, and then need a later limit.
_ENERGY_LIMITS = (30_000, 1000, 30)

_TOKENS_AT_ONCE = 1024
_COLUMNS_AT_ONCE = 128
_CLIPPED_STEPS = (0.0, 0.6, 1.2, 1.8, 2.4, 3.0)  # how much narrower than its weights a group's range may be


@dataclass(frozen=True)
class Hessian:
    """The sum of the inputs' outer products, as L @ diag(costs) @ L.T. Columns are rounded from the last back."""

    order: np.ndarray  # of the inputs, with the largest last
    feedback: np.ndarray  # L: [i, j] is how much of the error in column i goes to column j < i
    costs: np.ndarray  # of an error in each input once the others have made up for it, in the matrix's own order

    @classmethod
    def of(cls, inputs: np.ndarray, token_weights: np.ndarray, group_size: int = 1) -> "Hessian":
        """Its order keeps each group of so many inputs together."""
        for limit in _ENERGY_LIMITS[:-1]:
            with suppress(np.linalg.LinAlgError):
                return cls._factor(inputs, token_factors(inputs, token_weights, limit), group_size)
        return cls._factor(inputs, token_factors(inputs, token_weights, _ENERGY_LIMITS[-1]), group_size)

    @classmethod
    def _factor(cls, inputs: np.ndarray, factors: np.ndarray, group_size: int) -> "Hessian":
        from scipy.linalg import blas, cholesky  # which the slim install lacks. NumPy's would work in float64

        energies = np.einsum("t,ti,ti->i", np.square(factors), inputs, inputs).reshape(-1, group_size)
        order = np.arange(energies.size).reshape(energies.shape)[energies.sum(1).argsort(kind="stable")].ravel()
        sums = np.zeros((len(order), len(order)), np.float32, order="F")
        np.fill_diagonal(sums, _DAMPING)
        for start in range(0, len(inputs), _TOKENS_AT_ONCE):
            tokens = slice(start, start + _TOKENS_AT_ONCE)
            rows = inputs[tokens].take(order, 1)
            rows *= factors[tokens, None]
            sums = blas.ssyrk(1.0, rows.T, beta=1.0, c=sums, overwrite_c=True)
        feedback = cholesky(sums, overwrite_a=True, check_finite=False).T
        roots = feedback.diagonal().copy()
        feedback /= roots
        return cls(order, feedback, np.square(roots)[order.argsort()])


def token_factors(inputs: np.ndarray, token_weights: np.ndarray, limit: float = _ENERGY_LIMITS[0]) -> np.ndarray:
    """What gives a usual token a length of one, and each other one its weight, within the `limit`."""
    energies = np.einsum("ti,ti->t", inputs, inputs) + np.finfo(np.float32).eps
    return np.sqrt(np.minimum(token_weights / np.median(energies), limit / energies), dtype=np.float32)


def fit_to_grid(values: np.ndarray, grid: Grid, hessian: Hessian) -> Quantised:
    return (_fit_by_groups if grid.is_compact else _fit_by_columns)(values, grid, hessian)


def _fit_by_groups(values: np.ndarray, grid: Grid, hessian: Hessian) -> Quantised:
    """A group's scale is chosen only when its turn comes, since the errors of the others change which one is lucky."""
    rounder = GroupRounder(values, grid)
    errors = values.T[hessian.order]  # each column's weights, until it is rounded
    for end in range(len(errors), 0, -_COLUMNS_AT_ONCE):
        start = max(end - _COLUMNS_AT_ONCE, 0)
        passed_on = hessian.feedback[end:, start:end].T @ errors[end:]
        for first in range(end - GROUP_SIZE, start - 1, -GROUP_SIZE):
            own = slice(first, first + GROUP_SIZE)
            done = slice(own.stop, end)
            owed = passed_on[first - start : own.stop - start] + hessian.feedback[done, own].T @ errors[done]
            within = hessian.feedback[own, own]
            inputs = hessian.order[own]
            wanted = errors[own] + np.linalg.inv(within.T) @ owed
            errors[own] -= rounder.round(inputs, wanted, within * hessian.costs[inputs] @ within.T)
    return rounder.result()


def _fit_by_columns(values: np.ndarray, grid: Grid, hessian: Hessian) -> Quantised:
    columns = np.ascontiguousarray(values.T)
    scales, zero_points = _search_clipping(columns, grid, hessian.costs)
    lowest, highest = -zero_points, 2**grid.bits - 1 - zero_points

    errors = columns[hessian.order]  # each column's weights, until it is rounded
    codes = np.empty(columns.shape, np.uint8)
    del columns
    for end in range(len(errors), 0, -_COLUMNS_AT_ONCE):
        start = max(end - _COLUMNS_AT_ONCE, 0)
        block = errors[start:end] + hessian.feedback[end:, start:end].T @ errors[end:]
        within = np.ascontiguousarray(hessian.feedback[start:end, start:end].T)
        for index in reversed(range(end - start)):
            column = hessian.order[start + index]
            group = column // grid.group_size
            wanted = block[index] + within[index, index + 1 :] @ errors[start + index + 1 : end]
            levels = np.minimum(np.maximum(np.rint(wanted / scales[group]), lowest[group]), highest[group])
            errors[start + index] -= levels * scales[group]
            codes[column] = levels + zero_points[group]
    return on_grid(grid, codes.T, scales.T, zero_points.T)


def _search_clipping(columns: np.ndarray, grid: Grid, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scales and zero points, as [group, output]. A narrower range has finer steps, and cuts off the extremes."""
    largest_code = 2**grid.bits - 1
    shares = 1 - np.array(_CLIPPED_STEPS, np.float32)[:, None] / largest_code
    groups = columns.reshape(-1, grid.group_size, columns.shape[1])
    best = np.empty((2, len(groups), columns.shape[1]), np.float32)
    for index, (group, group_costs) in enumerate(zip(groups, costs.reshape(len(groups), -1), strict=True)):
        candidates = np.array(span(group.min(0) * shares, group.max(0) * shares, grid))
        losses = []
        for scales, zero_points in zip(*candidates, strict=True):
            exact = group / scales
            errors = np.rint(exact)
            np.maximum(errors, -zero_points, out=errors)
            np.minimum(errors, largest_code - zero_points, out=errors)
            errors -= exact
            losses.append(group_costs @ np.square(errors, out=errors) * np.square(scales))
        best[:, index] = candidates[:, np.argmin(losses, 0), np.arange(columns.shape[1])]
    return best[0], best[1]
