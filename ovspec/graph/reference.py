"""Runs a model in NumPy, in float32 and one op at a time. This defines what each op means.

It holds only a part of one weight at a time, so a conversion can measure a model that does not fit in memory.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ovspec.graph import ops
from ovspec.graph.model import Model
from ovspec.graph.ops import Value
from ovspec.graph.views import share
from ovspec.graph.weights import Borrowed, Weight

WEIGHTS_AT_ONCE = 2**21  # enough for a matrix product to run at full speed
_QUERIES_AT_ONCE = 256
_GELU_SCALE = np.float32(np.sqrt(2 / np.pi))
_GELU_CUBIC = np.float32(0.044715)
_LEAST_LENGTH = np.float32(1e-12)  # so that a row of zeros stays one


@dataclass
class Rows:
    """The rows of one pass, of one or more texts. With a DFlash block, `tokens` are the block's alone."""

    tokens: Sequence[int]
    positions: np.ndarray
    visible: np.ndarray  # bool [row, key]: what each row may see of the cached keys and the new ones

    @classmethod
    def of_texts(cls, texts: Sequence[Sequence[int]]) -> "Rows":
        """Each from its start, one after the other."""
        owners = np.concatenate([np.full(len(text), index) for index, text in enumerate(texts)])
        positions = np.concatenate([np.arange(len(text)) for text in texts])
        tokens = [token for text in texts for token in text]
        return cls(tokens, positions, owners[:, None] == owners)


@dataclass
class Reference:
    model: Model
    borrowed: Mapping[str, Weight] = field(default_factory=dict)  # the target's, by their role in a head
    keeps_cache: bool = False  # of attention. A recurrent op needs each text from its start
    watch: Callable[[ops.Op, np.ndarray], None] | None = None  # gets each op with its output
    _cache: dict[ops.Attention, tuple[np.ndarray, ...]] = field(default_factory=dict)

    def run(
        self, rows: Rows | None, wanted: Sequence[Value], given: Mapping[Value, np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """`rows` may be None if only ops that treat each row alone lie between `given` and `wanted`."""
        values = dict(given or {})
        needed = self.model.ops_for(wanted, values)
        uses = Counter([*wanted, *(value for op in needed for value in op.inputs)])
        for op in needed:
            values[op.output] = self.apply(op, [values[value] for value in op.inputs], rows)
            if self.watch:
                self.watch(op, values[op.output])
            for value in op.inputs:
                uses[value] -= 1
                if not uses[value]:
                    del values[value]
        return [values[value] for value in wanted]

    def apply(self, op: ops.Op, inputs: list[np.ndarray], rows: Rows | None) -> np.ndarray:
        match op:
            case ops.Embed() if rows:
                table = self._own(op.table)
                return np.concatenate([table.floats(slice(token, token + 1)) for token in rows.tokens])
            case ops.Linear():
                return _linear(op, self._own(op.weight), inputs[0])
            case ops.RmsNorm():
                return _rms_norm(op, inputs[0])
            case ops.LayerNorm():
                return _layer_norm(op, inputs[0])
            case ops.Normalise():
                return normalise(inputs[0])
            case ops.Activate():
                return activate(inputs[0], op.activation)
            case ops.Rope() if rows:
                return rope(op, inputs[0], rows.positions)
            case ops.Attention() if rows and not isinstance(op, ops.BidirectionalAttention):
                return self._attend(op, inputs, rows)
            case ops.Gate():
                return gated(inputs[0], inputs[1], op.activation)
            case ops.Experts():
                return _experts(op, *inputs)
            case ops.Convolution() if rows:
                return activate(convolve(op, inputs[0], rows.positions), op.activation)
            case ops.DeltaRule() if rows:
                return _delta_rule(op, inputs, rows.positions)
            case ops.Add():
                return inputs[0] + inputs[1]
            case ops.Scale():
                return inputs[0] * np.float32(op.factor)
            case ops.Softcap():
                return softcap(inputs[0], op.cap)
            case ops.Slice():
                return inputs[0][:, op.start : op.start + op.output.width]
            case ops.Concat():
                return np.concatenate(inputs, 1)
            case ops.PrependContext():
                return np.concatenate(inputs, 0)
        raise ValueError(f"{op.output.name} was not given, and cannot be computed.")

    def _own(self, weight: Weight | Borrowed) -> Weight:
        return self.borrowed[weight.role] if isinstance(weight, Borrowed) else weight

    def _attend(self, op: ops.Attention, inputs: list[np.ndarray], rows: Rows) -> np.ndarray:
        queries, keys, values = inputs
        cached: tuple[np.ndarray, ...] = (keys, values, rows.positions)
        if op in self._cache:
            cached = tuple(np.concatenate(pair) for pair in zip(self._cache[op], cached, strict=True))
        if self.keeps_cache:
            self._cache[op] = cached
        keys, values, key_positions = cached

        block = slice(-len(rows.tokens), None)  # all the rows, unless DFlash's context is before them
        visible = rows.visible[block] & in_reach(op, rows.positions[block], key_positions)
        queries, keys, values = (by_head(x, op.head_size) for x in (queries[block], keys, values))
        attended = np.empty_like(queries)
        for own, seen, weights in attention_weights(op, queries, keys, visible):
            attended[own] = weights @ values[seen]
        return by_row(attended)


_Block = tuple[int, slice]  # a head, and some of its rows


def attention_weights(
    op: ops.Attention, queries: np.ndarray, keys: np.ndarray, visible: np.ndarray
) -> Iterator[tuple[_Block, _Block, np.ndarray]]:
    """Some queries, the keys that they see, and the weights between them. Keys that none of them sees cost nothing."""
    sinks = op.sinks.floats() if op.sinks else np.full(len(queries), -np.inf, np.float32)
    for start in range(0, len(visible), _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        columns = np.flatnonzero(visible[rows].any(0))
        seen = slice(columns[0], columns[-1] + 1)
        mask = np.where(visible[rows, seen], np.float32(0), np.float32(-np.inf))
        for head, sink in enumerate(sinks):
            kv_head = head * len(keys) // len(queries)
            scores = (queries[head, rows] * np.float32(op.scale)) @ keys[kv_head, seen].T
            if op.softcap:
                scores = softcap(scores, op.softcap)
            scores += mask
            peaks = np.maximum(scores.max(-1, keepdims=True), sink)
            scores -= peaks
            growths = np.exp(scores, out=scores)
            growths /= growths.sum(-1, keepdims=True) + np.exp(sink - peaks)
            yield (head, rows), (kv_head, seen), growths


def in_reach(op: ops.Attention, positions: np.ndarray, key_positions: np.ndarray) -> np.ndarray:
    """By causality and the window."""
    positions = positions[:, None]
    lookahead = op.lookahead or ops.Lookahead(is_causal=True)
    is_in_reach = (key_positions <= positions) | (not lookahead.is_causal)
    if op.window:
        end = positions[0] if lookahead.window_ends_at_anchor else positions + 1
        is_in_reach &= key_positions >= end - op.window
    return is_in_reach


def by_head(x: np.ndarray, head_size: int) -> np.ndarray:
    return np.ascontiguousarray(x.reshape(len(x), -1, head_size).transpose(1, 0, 2))


def by_row(heads: np.ndarray) -> np.ndarray:
    return heads.transpose(1, 0, 2).reshape(heads.shape[1], -1)


def _linear(op: ops.Linear, weight: Weight, x: np.ndarray) -> np.ndarray:
    if op.input_scales:
        x = x * op.input_scales.floats()
    output = np.empty((len(x), op.output.width), np.float32)
    for outputs in weight.chunks(weights=WEIGHTS_AT_ONCE):
        np.matmul(x, weight.floats(outputs).T, out=output[:, outputs])
    return output + op.bias.floats() if op.bias else output


def _rms_norm(op: ops.RmsNorm, x: np.ndarray) -> np.ndarray:
    parts = x.reshape(len(x), -1, op.weight.size)
    normed = parts / np.sqrt(np.square(parts).mean(-1, keepdims=True) + np.float32(op.epsilon))
    return (normed * op.weight.floats()).reshape(x.shape)


def _layer_norm(op: ops.LayerNorm, x: np.ndarray) -> np.ndarray:
    normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + np.float32(op.epsilon))
    return normed * op.weight.floats() + (op.bias.floats() if op.bias else 0)


def normalise(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), _LEAST_LENGTH)


def pool(x: np.ndarray, mode: ops.PoolingMode, start: int = 0) -> np.ndarray:
    """One text's rows, from `start` on, as one."""
    kept = x[start:]
    match mode:
        case "cls":
            return kept[0]
        case "lasttoken":
            return kept[-1]
        case "max":
            return kept.max(0)
        case "mean":
            return kept.mean(0)
        case "mean_sqrt_len_tokens":
            return kept.sum(0) / math.sqrt(len(kept))
        case "weightedmean":
            return np.average(kept, 0, np.arange(start, len(x), dtype=np.float32) + 1)


def rope(op: ops.Rope, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    frequencies = op.rotation.frequencies
    angles = op.rotation.angles(positions)[:, None]
    gain = np.float32(op.rotation.gain)
    cos = np.cos(angles) * gain
    sin = np.sin(angles) * gain
    heads = x.reshape(len(x), -1, op.head_size)
    first, second, rest = np.split(heads, [len(frequencies), 2 * len(frequencies)], -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1).reshape(x.shape)


def _experts(op: ops.Experts, x: np.ndarray, scores: np.ndarray) -> np.ndarray:
    output = np.zeros_like(x)
    for expert in run_experts(op, x, scores):
        output[expert.rows] += _project(op, op.down, expert.index, expert.gated) * expert.weights
    return output


@dataclass(frozen=True)
class ExpertRows:
    """The rows that chose one expert, on their way through it."""

    index: int
    rows: np.ndarray
    weights: np.ndarray  # [row, 1], the router's
    gate: np.ndarray
    up: np.ndarray
    gated: np.ndarray


def run_experts(op: ops.Experts, x: np.ndarray, scores: np.ndarray) -> Iterator[ExpertRows]:
    """Each expert that any row chose, up to its last projection."""
    chosen, weights = _route(op.routing, scores)
    for index in np.unique(chosen).tolist():
        rows, ranks = np.nonzero(chosen == index)
        gate = _project(op, op.gate, index, x[rows])
        up = _project(op, op.up, index, x[rows])
        yield ExpertRows(index, rows, weights[rows, ranks, None], gate, up, gated(gate, up, op.activation))


def _project(op: ops.Experts, part: ops.Stacked, expert: int, x: np.ndarray) -> np.ndarray:
    product = x @ share(part.weight, expert, op.count).floats().T
    return product + part.bias.floats()[expert] if part.bias else product


def _route(routing: ops.Routing, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's experts, and their weights."""
    shares = sigmoid(scores) if routing.uses_sigmoid else softmax(scores)
    ranked = shares + routing.score_bias.floats() if routing.score_bias else shares
    chosen = np.argsort(-ranked, -1, kind="stable")[:, : routing.top_k]
    weights = np.take_along_axis(shares, chosen, -1)
    if routing.normalises:
        weights /= weights.sum(-1, keepdims=True)
    if routing.expert_scales:
        weights *= routing.expert_scales.floats()[chosen]
    return chosen, weights


def convolve(op: ops.Convolution, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    output = np.zeros_like(x) + (op.bias.floats() if op.bias else 0)
    for distance, weights in enumerate(op.weight.floats()[:, 0, ::-1].T):
        has_ancestor = positions[:, None] >= distance
        output += np.roll(x, distance, 0) * has_ancestor * weights
    return output


class Recurrence:
    """The delta rule's inputs, as [row, head, 1, value], and its state after each row."""

    def __init__(self, op: ops.DeltaRule, inputs: list[np.ndarray], positions: np.ndarray) -> None:
        def unit_heads(x: np.ndarray) -> np.ndarray:
            heads = x.reshape(len(x), -1, 1, op.key_size)[:, op.key_heads]
            return heads / np.sqrt(np.square(heads).sum(-1, keepdims=True) + np.float32(ops.L2_EPSILON))

        self.queries = unit_heads(inputs[0]) * np.float32(op.key_size**-0.5)
        self.keys = unit_heads(inputs[1])
        self.values = inputs[2].reshape(len(positions), op.heads, 1, -1)
        decays = np.exp(-np.exp(op.log_rates.floats()) * np.logaddexp(0, inputs[3] + op.decay_biases.floats()))
        self.decays = (decays * (positions[:, None] > 0))[..., None, None]  # a text starts with no state
        self.strengths = sigmoid(inputs[4])[..., None, None]
        self.state_shape = (op.heads, op.key_size, self.values.shape[-1])

    def steps(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each row, the value that it wrote, and the state after that. The next step overwrites the state."""
        state = np.zeros(self.state_shape, np.float32)
        for key, value, decay, strength in zip(self.keys, self.values, self.decays, self.strengths, strict=True):
            state *= decay
            written = (value - key @ state) * strength
            state += key.swapaxes(1, 2) * written
            yield written, state


def _delta_rule(op: ops.DeltaRule, inputs: list[np.ndarray], positions: np.ndarray) -> np.ndarray:
    recurrence = Recurrence(op, inputs, positions)
    outputs = [query @ state for query, (_, state) in zip(recurrence.queries, recurrence.steps(), strict=True)]
    return np.reshape(outputs, (len(outputs), -1))


def gated(gate: np.ndarray, up: np.ndarray, activation: ops.Activation) -> np.ndarray:
    if activation != "clamped_silu":
        return activate(gate, activation) * up
    gate = np.minimum(gate, ops.CLAMP_LIMIT)
    return gate * sigmoid(gate * ops.CLAMPED_STEEPNESS) * (up.clip(-ops.CLAMP_LIMIT, ops.CLAMP_LIMIT) + 1)


def activate(x: np.ndarray, activation: ops.Activation) -> np.ndarray:
    match activation:
        case "silu":
            return x * sigmoid(x)
        case "gelu_tanh":
            return x * (1 + np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))) / 2
        case "sigmoid":
            return sigmoid(x)
        case "gelu":  # NumPy has no erf
            return x * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))) / 2
        case "relu":
            return np.maximum(x, 0)
        case "tanh":
            return np.tanh(x)
    return x


def sigmoid(x: np.ndarray) -> np.ndarray:
    result = np.tanh(x / 2)  # which cannot overflow, as an exponential can
    result += 1
    result /= 2
    return result


def softmax(x: np.ndarray) -> np.ndarray:
    growths = np.exp(x - x.max(-1, keepdims=True))
    return growths / growths.sum(-1, keepdims=True)


def softcap(x: np.ndarray, cap: float) -> np.ndarray:
    return np.float32(cap) * np.tanh(x / np.float32(cap))
