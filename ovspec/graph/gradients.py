"""Backpropagation through one op of the NumPy reference, which tells how much an error in a matrix matters.

The small paths through a router's scores, a recurrence's gates and the cap on attention's scores are left out.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ovspec.graph import ops, reference
from ovspec.graph.reference import Rows, by_head, by_row
from ovspec.graph.views import share
from ovspec.graph.weights import Weight

# Gets a weight, the part of it that was used (all but for an expert), that one's inputs, and its outputs' gradients.
OnProduct = Callable[[Weight, Weight, np.ndarray, np.ndarray], None]

_NUDGE = np.float32(2**-6)  # for an activation's slope. A smaller one would drown in float32's rounding


def backward(
    op: ops.Op, inputs: list[np.ndarray], gradient: np.ndarray, rows: Rows, on_product: OnProduct
) -> Sequence[np.ndarray]:
    """From the gradient of the op's output to those of its inputs. Inputs that get none are the last ones."""
    match op:
        case ops.Linear() if isinstance(op.weight, Weight):
            on_product(op.weight, op.weight, inputs[0], gradient)
            return [_times(gradient, op.weight)]
        case ops.RmsNorm():
            parts = inputs[0].reshape(len(gradient), -1, op.weight.size)
            scaled = gradient.reshape(parts.shape) * op.weight.floats() * np.float32(op.weight.size**0.5)
            return [_unit_length(parts, scaled, op.epsilon * op.weight.size).reshape(gradient.shape)]
        case ops.Rope():
            return [reference.rope(op, gradient, -rows.positions)]
        case ops.Attention():
            return _attention(op, inputs, gradient, rows)
        case ops.Gate():
            return _gate(inputs[0], inputs[1], op.activation, gradient)
        case ops.Experts():
            return [_experts(op, inputs[0], inputs[1], gradient, on_product)]
        case ops.Convolution():
            return [_convolution(op, inputs[0], gradient, rows.positions)]
        case ops.DeltaRule():
            return _delta_rule(op, inputs, gradient, rows.positions)
        case ops.Add():
            return [gradient, gradient]
        case ops.Scale():
            return [gradient * np.float32(op.factor)]
        case ops.Softcap():
            return [gradient * (1 - np.square(np.tanh(inputs[0] / np.float32(op.cap))))]
        case ops.Slice():
            return [np.pad(gradient, [(0, 0), (op.start, op.x.width - op.start - op.output.width)])]
        case ops.Concat():
            return np.split(gradient, np.cumsum([part.width for part in op.parts])[:-1], 1)
    raise ValueError(f"{op.output.name} has no gradient.")


def _times(gradient: np.ndarray, weight: Weight) -> np.ndarray:
    product = np.zeros((len(gradient), weight.shape[1]), np.float32)
    for outputs in weight.chunks(weights=reference.WEIGHTS_AT_ONCE):
        product += gradient[:, outputs] @ weight.floats(outputs)
    return product


def _slope(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """Of a function that treats each value alone."""
    return (function(x + _NUDGE) - function(x - _NUDGE)) / (2 * _NUDGE)


def _unit_length(x: np.ndarray, gradient: np.ndarray, epsilon: float) -> np.ndarray:
    """Back through x / sqrt(sum(x ** 2) + epsilon)."""
    squares = np.square(x).sum(-1, keepdims=True) + np.float32(epsilon)
    return (gradient - x * ((x * gradient).sum(-1, keepdims=True) / squares)) / np.sqrt(squares)


def _gate(gate: np.ndarray, up: np.ndarray, activation: ops.Activation, gradient: np.ndarray) -> list[np.ndarray]:
    of_gate = gradient * _slope(lambda nudged: reference.gated(nudged, up, activation), gate)
    of_up = gradient * _slope(lambda nudged: reference.gated(gate, nudged, activation), up)
    return [of_gate if gate.shape == up.shape else of_gate.sum(1, keepdims=True), of_up]


def _attention(op: ops.Attention, inputs: list[np.ndarray], gradient: np.ndarray, rows: Rows) -> list[np.ndarray]:
    queries, keys, values, gradient = (by_head(x, op.head_size) for x in (*inputs, gradient))
    of_queries, of_keys, of_values = (np.zeros_like(x) for x in (queries, keys, values))
    visible = rows.visible & reference.in_reach(op, rows.positions, rows.positions)
    for own, seen, weights in reference.attention_weights(op, queries, keys, visible):
        of_values[seen] += weights.T @ gradient[own]
        of_weights = gradient[own] @ values[seen].T
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True)) * np.float32(op.scale)
        of_queries[own] = of_scores @ keys[seen]
        of_keys[seen] += of_scores.T @ queries[own]
    return [by_row(x) for x in (of_queries, of_keys, of_values)]


def _experts(
    op: ops.Experts, x: np.ndarray, scores: np.ndarray, gradient: np.ndarray, on_product: OnProduct
) -> np.ndarray:
    def through(part: ops.Stacked, expert: int, inputs: np.ndarray, of_outputs: np.ndarray) -> np.ndarray:
        own = share(part.weight, expert, op.count)
        whole = op.gate_up if op.gate_up and part is not op.down else part
        on_product(whole.weight, own, inputs, of_outputs)
        return _times(of_outputs, own)

    of_x = np.zeros_like(x)
    for expert in reference.run_experts(op, x, scores):
        of_gated = through(op.down, expert.index, expert.gated, gradient[expert.rows] * expert.weights)
        of_gate, of_up = _gate(expert.gate, expert.up, op.activation, of_gated)
        of_x[expert.rows] += through(op.gate, expert.index, x[expert.rows], of_gate)
        of_x[expert.rows] += through(op.up, expert.index, x[expert.rows], of_up)
    return of_x


def _convolution(op: ops.Convolution, x: np.ndarray, gradient: np.ndarray, positions: np.ndarray) -> np.ndarray:
    sums = reference.convolve(op, x, positions)
    of_sums = gradient * _slope(lambda nudged: reference.activate(nudged, op.activation), sums)
    of_x = np.zeros_like(x)
    for distance, weights in enumerate(op.weight.floats()[:, 0, ::-1].T):
        has_ancestor = positions[:, None] >= distance
        of_x += np.roll(of_sums * has_ancestor * weights, -distance, 0)
    return of_x


def _delta_rule(
    op: ops.DeltaRule, inputs: list[np.ndarray], gradient: np.ndarray, positions: np.ndarray
) -> list[np.ndarray]:
    """The states are too large to keep, so the recurrence runs twice: before the sweep backwards, and after it."""
    recurrence = reference.Recurrence(op, inputs, positions)
    queries, keys = recurrence.queries, recurrence.keys
    gradient = gradient.reshape(recurrence.values.shape)
    written = [value for value, _ in recurrence.steps()]

    of_queries, of_keys, of_values = np.empty_like(queries), np.empty_like(keys), np.empty_like(gradient)
    of_state = np.zeros(recurrence.state_shape, np.float32)
    for row in reversed(range(len(positions))):
        of_state += queries[row].swapaxes(1, 2) * gradient[row]
        of_keys[row] = written[row] @ of_state.swapaxes(1, 2)
        of_values[row] = keys[row] @ of_state * recurrence.strengths[row]
        of_state -= keys[row].swapaxes(1, 2) * of_values[row]
        of_state *= recurrence.decays[row]

    for row, (value, state) in enumerate(recurrence.steps()):
        of_queries[row] = gradient[row] @ state.swapaxes(1, 2)
        state_before = state - keys[row].swapaxes(1, 2) * value
        of_keys[row] -= of_values[row] @ state_before.swapaxes(1, 2)

    def to_key_heads(x: np.ndarray, of_heads: np.ndarray) -> np.ndarray:
        heads = x.reshape(len(x), -1, op.key_size)
        summed = np.zeros_like(heads)
        for head, key_head in enumerate(op.key_heads):
            summed[:, key_head] += of_heads[:, head, 0]
        return _unit_length(heads, summed, ops.L2_EPSILON).reshape(x.shape)

    of_queries *= np.float32(op.key_size**-0.5)
    return [to_key_heads(inputs[0], of_queries), to_key_heads(inputs[1], of_keys), of_values.reshape(inputs[2].shape)]
