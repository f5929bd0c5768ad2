"""Fits the matrices of one layer to the inputs that the original model gives them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ovspec.graph import ops
from ovspec.graph.model import Layer, Model
from ovspec.graph.ops import Value
from ovspec.graph.reference import Reference, Rows, run_experts
from ovspec.graph.views import join_rows, share
from ovspec.graph.weights import Grid, Quantised, Weight
from ovspec.quantisation.compact import GROUP_SIZE, round_to_compact
from ovspec.quantisation.gptq import Hessian, fit_to_grid, token_factors
from ovspec.quantisation.rounding import round_to_grid

_HELD_OUT_SHARE = 1 / 16  # the last rows, which judge each fit

_FEWEST_ROWS = 32  # an expert that sees fewer is rounded
_WEIGHTS_AT_ONCE = 2**24
_HEAVY_TOKEN = 20  # times a usual one's effect. Gradients are too noisy to tell lighter ones apart

Values = dict[Value, np.ndarray]


@dataclass(frozen=True)
class Fit:
    weight: Weight
    values: Quantised
    expert: int = 0  # whose rows these are, if the weight holds several experts'


def run_layer(model: Model, layer: Layer, batches: Sequence[Rows], given: Values) -> Values:
    """What the layer passes on, and what its matrices read, for the rows of all the batches."""
    products = [op for op in layer.ops if isinstance(op, ops.Linear | ops.Experts)]
    wanted = list(dict.fromkeys([*layer.passes_on, *(value for op in products for value in op.inputs)]))
    computed = [value for value in wanted if value not in given]
    count = sum(len(rows.tokens) for rows in batches)
    found = {value: np.empty((count, value.width), np.float32) for value in computed}
    start = 0
    for rows in batches:
        own = slice(start, start + len(rows.tokens))
        results = Reference(model).run(rows, computed, {value: array[own] for value, array in given.items()})
        for value, result in zip(computed, results, strict=True):
            found[value][own] = result
        start = own.stop
    return given | found


def fit_layer(
    layer: Layer, values: Values, grids: Mapping[Weight, Grid], token_weights: Mapping[Weight, np.ndarray]
) -> Iterator[Fit]:
    """Of the matrices that have a grid. `token_weights` are known for the first rows alone."""
    readers: dict[Value, list[Weight]] = defaultdict(list)
    for op in layer.ops:
        if isinstance(op, ops.Linear) and isinstance(op.weight, Weight) and op.weight in grids:
            readers[op.x].append(op.weight)
        elif isinstance(op, ops.Experts):
            yield from _fit_experts(op, values[op.x], values[op.scores], grids)
    for value, weights in readers.items():
        inputs = values[value]
        measured = np.max([token_weights[weight] for weight in weights], 0)
        fitter = _Fitter(inputs, _weigh_tokens(inputs, measured), [grids[weight] for weight in weights])
        for weight in weights:
            yield Fit(weight, fitter.fit(weight, grids[weight]))
        del fitter  # before the next one's Hessian is made


def _weigh_tokens(inputs: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """A few tokens, which start every text, matter thousands of times more than the rest: all later ones attend there.

    Those among the measured rows stand in for their like in all the other rows.
    """
    weights = np.ones(len(inputs), np.float32)
    energies = np.einsum("ti,ti->t", inputs[: len(measured)], inputs[: len(measured)])
    heavy = np.flatnonzero(measured * energies > _HEAVY_TOKEN * np.median(energies))
    weights[heavy] = measured[heavy] * len(inputs) / len(measured)
    return weights


def _fit_experts(op: ops.Experts, x: np.ndarray, scores: np.ndarray, grids: Mapping[Weight, Grid]) -> Iterator[Fit]:
    first = [weight for weight in op.weights[:-1] if weight in grids]
    last = [weight for weight in op.weights[-1:] if weight in grids]
    unchosen = set(range(op.count))
    for expert in run_experts(op, x, scores):
        unchosen.remove(expert.index)
        token_weights = np.square(expert.weights[:, 0])
        token_weights /= token_weights.mean()
        for weights, inputs in ((first, x[expert.rows]), (last, expert.gated)):
            if weights:
                fitter = _Fitter(inputs, token_weights, [grids[weight] for weight in weights])
                for weight in weights:
                    yield Fit(weight, fitter.fit(share(weight, expert.index, op.count), grids[weight]), expert.index)
    for index, weight in itertools.product(sorted(unchosen), first + last):
        yield Fit(weight, _round(share(weight, index, op.count).floats(), grids[weight]), index)


def _round(values: np.ndarray, grid: Grid) -> Quantised:
    return round_to_compact(values, grid) if grid.is_compact else round_to_grid(values, grid)


class _Fitter:
    """For the matrices that read one input."""

    def __init__(self, inputs: np.ndarray, token_weights: np.ndarray, grids: Sequence[Grid]) -> None:
        self._hessian = None
        if len(inputs) >= _FEWEST_ROWS:
            count = int(len(inputs) * (1 - _HELD_OUT_SHARE))
            group_size = GROUP_SIZE if any(grid.is_compact for grid in grids) else 1
            self._hessian = Hessian.of(inputs[:count], token_weights[:count], group_size)
            self._held_out = inputs[count:] * token_factors(inputs[count:], token_weights[count:])[:, None]

    def fit(self, weight: Weight, grid: Grid) -> Quantised:
        """Where the fit does worse than rounding on the held-out rows, it is rounded."""
        joined = join_rows([self._fit(weight.floats(rows), grid) for rows in weight.chunks(weights=_WEIGHTS_AT_ONCE)])
        assert isinstance(joined, Quantised)
        return joined

    def _fit(self, values: np.ndarray, grid: Grid) -> Quantised:
        rounded = _round(values, grid)
        if self._hessian is None:
            return rounded
        fitted = fit_to_grid(values, grid, self._hessian)
        return fitted if self._error(fitted, values) < self._error(rounded, values) else rounded

    def _error(self, quantised: Quantised, values: np.ndarray) -> float:
        errors = quantised.floats()
        errors -= values
        return float(np.linalg.norm(self._held_out @ errors.T))
