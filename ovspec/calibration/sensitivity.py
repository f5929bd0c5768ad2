"""What rounding each matrix would cost the model's predictions, and on which tokens. One backward pass tells it all.

If the labels are drawn from the model's own predictions, a small change in a matrix's outputs adds about half of
(gradient * change) ** 2 to the KL divergence. That is the Fisher information.
"""

from dataclasses import dataclass

import numpy as np

from ovspec.calibration.layers import Values
from ovspec.graph.gradients import OnProduct, backward
from ovspec.graph.model import Layer, Model
from ovspec.graph.ops import Embed
from ovspec.graph.reference import Reference, Rows, softmax
from ovspec.graph.weights import Weight
from ovspec.quantisation.rounding import extremes
from ovspec.utils import progress

_LOGITS_AT_ONCE = 2**24
_UNSCORED_START = 24  # tokens of each text, which are the chat template's. Nobody asks the model to predict those
_RIDGE = 0.1  # of a usual token's squared length
_USUAL_SHARE = 0.95  # of the tokens, leaving out the few whose gradients dwarf the rest
_SEED = 0


@dataclass
class Sensitivity:
    losses: dict[Weight, float]  # in proportion to the KL divergence that is left once it is fitted at four bits
    token_weights: dict[Weight, np.ndarray]  # how much each row's outputs matter, where a usual row has one


def measure_sensitivity(model: Model, rows: Rows, group_sizes: dict[Weight, int]) -> Sensitivity:
    """Of the matrices that have a group size. Experts get no token weights."""
    found = Sensitivity(dict.fromkeys(group_sizes, 0.0), {})
    last_inputs = last_surprises = np.empty(0)  # q, k and v share theirs

    def on_product(weight: Weight, part: Weight, inputs: np.ndarray, gradient: np.ndarray) -> None:
        nonlocal last_inputs, last_surprises
        if weight not in group_sizes:
            return
        if inputs is not last_inputs:
            last_inputs, last_surprises = inputs, np.square(_unexplained(inputs))
        size = group_sizes[weight]
        squares = np.square(gradient)
        exposures = squares.T @ last_surprises.reshape(len(inputs), -1, size).sum(-1)  # [output, group]
        for outputs in part.chunks():
            values = part.floats(outputs)
            lowest, highest = extremes(values.reshape(len(values), -1, size))
            found.losses[weight] += float((np.square(highest - lowest) * exposures[outputs]).sum())
        if part is weight:
            by_token = squares.sum(1)
            usual = by_token[by_token <= np.quantile(by_token, _USUAL_SHARE)].mean()
            found.token_weights[weight] = by_token / max(usual, np.finfo(np.float32).tiny)

    backpropagate(model, rows, on_product)
    return found


def _unexplained(inputs: np.ndarray) -> np.ndarray:
    """What is left of each half of the rows, once the other half has explained what it can.

    A fit cancels its error on whatever recurs, such as an attention sink, so only this part will cost anything.
    """
    rows = inputs.astype(np.float64)  # a sink is too large for float32's precision
    products = rows @ rows.T
    ridge = _RIDGE * np.median(products.diagonal()) + np.finfo(np.float32).eps
    halves = slice(len(rows) // 2), slice(len(rows) // 2, None)
    left = np.empty_like(inputs)
    for own, other in (halves, halves[::-1]):
        among = products[other, other]
        mixtures = np.linalg.solve(among + ridge * np.eye(len(among)), products[other, own])
        left[own] = rows[own] - mixtures.T @ rows[other]
    return left


def backpropagate(model: Model, rows: Rows, on_product: OnProduct) -> None:
    """Only what passes between layers is kept. Each layer is run again on the way back."""
    reference = Reference(model)
    layers = model.layers()
    steps = 3 * len(layers)  # the way back is twice the work
    inputs: list[Values] = [{}]
    for layer in layers[:-1]:
        inputs.append(dict(zip(layer.passes_on, reference.run(rows, layer.passes_on, inputs[-1]), strict=True)))
        progress.report(len(inputs) / steps)
    gradients = _from_logits(reference, layers[-1], rows, inputs.pop())
    for layer in layers[-2:0:-1]:
        _step_back(reference, layer, rows, inputs.pop(), gradients, on_product)
        progress.report(1 - 2 * len(inputs) / steps)


def _from_logits(reference: Reference, layer: Layer, rows: Rows, inputs: Values) -> Values:
    """The gradient of the last stream. The logits are too many to hold, so a few rows go there and back at a time."""
    random = np.random.default_rng(_SEED)
    logits = reference.model.logits
    ((stream, states),) = inputs.items()
    found = np.zeros_like(states)
    scored = np.flatnonzero(rows.positions >= min(_UNSCORED_START, rows.positions.max() // 2))
    for some in np.array_split(scored, len(scored) * logits.width // _LOGITS_AT_ONCE + 1):
        values = {stream: states[some]}
        _run_keeping_all(reference, layer, rows, values)
        gradient = softmax(values[logits])
        labels = (gradient.cumsum(1) > random.random((len(some), 1), np.float32)).argmax(1)
        gradient[np.arange(len(some)), labels] -= 1
        for op in reversed(layer.ops):
            (gradient,) = backward(op, [values[value] for value in op.inputs], gradient, rows, lambda *_: None)
        found[some] = gradient
    return {stream: found}


def _step_back(
    reference: Reference, layer: Layer, rows: Rows, values: Values, gradients: Values, on_product: OnProduct
) -> None:
    _run_keeping_all(reference, layer, rows, values)
    for op in reversed(layer.ops):
        del values[op.output]
        gradient = gradients.pop(op.output, None)
        if gradient is None or isinstance(op, Embed):
            continue
        found = backward(op, [values[value] for value in op.inputs], gradient, rows, on_product)
        for value, part in zip(op.inputs, found, strict=False):
            gradients[value] = gradients[value] + part if value in gradients else part


def _run_keeping_all(reference: Reference, layer: Layer, rows: Rows, values: Values) -> None:
    """The way back needs every op's inputs."""
    for op in layer.ops:
        values[op.output] = reference.apply(op, [values[value] for value in op.inputs], rows)
