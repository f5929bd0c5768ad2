"""The ops that every model is made of. Each reads values, which have a row for each token, and gives one."""

from dataclasses import dataclass, fields
from typing import Literal

import numpy as np

from ovspec.graph.weights import Borrowed, Weight

# gpt-oss's `clamped_silu` limits both inputs of its gate, has a steeper sigmoid, and adds one to `up`.
Activation = Literal["silu", "gelu_tanh", "sigmoid", "identity", "clamped_silu", "gelu", "relu", "tanh"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
CLAMP_LIMIT = 7.0
CLAMPED_STEEPNESS = 1.702
L2_EPSILON = 1e-6


@dataclass(frozen=True)
class Value:
    name: str
    width: int


@dataclass(frozen=True, eq=False)
class Op:
    output: Value

    @property
    def inputs(self) -> list[Value]:
        found: list[Value] = []
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            found += [one for one in (value if isinstance(value, tuple) else [value]) if isinstance(one, Value)]
        return found


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """Each token's row of the table."""

    table: Weight | Borrowed


@dataclass(frozen=True, eq=False)
class Features(Op):
    """A head's input: the target's tapped hidden states, side by side."""


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """(x * input_scales) @ weight.T + bias"""

    x: Value
    weight: Weight | Borrowed
    bias: Weight | None = None
    input_scales: Weight | None = None  # as AWQ leaves them in an export
    least_bits: int = 4  # below which its weight is not rounded. 16 keeps it in floats


@dataclass(frozen=True, eq=False)
class RmsNorm(Op):
    """A weight that is shorter than the row is a head's, and each head is then normalised alone."""

    x: Value
    weight: Weight
    epsilon: float


@dataclass(frozen=True)
class Rotation:
    """A rotary embedding. Whatever scaling the model has comes down to the first two."""

    frequencies: tuple[float, ...]
    gain: float = 1.0  # on the cosines and sines, as YaRN and LongRoPE have it
    shift: int = 0  # added to each row's position
    axes: tuple[int, ...] = ()  # where a position has several, as a patch's does, the one that each frequency reads

    def angles(self, positions: np.ndarray) -> np.ndarray:
        """[row, frequency], from positions that are [row] or [row, axis]."""
        by_frequency = positions[:, None] if positions.ndim == 1 else positions[:, self.axes]
        return (by_frequency + self.shift).astype(np.float32) * np.array(self.frequencies, np.float32)


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """Turns each head by its row's position. With n frequencies, value i pairs with i + n, and those past 2n stay."""

    x: Value
    head_size: int
    rotation: Rotation


@dataclass(frozen=True)
class Lookahead:
    """How the rows of DFlash's block, which are not cached, see each other and the text."""

    is_causal: bool = False
    window_ends_at_anchor: bool = False  # the block's first row, in place of each row's own position


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Causal attention over the KV cache, to which it adds its keys and values. Queries may share a KV head.

    One that has the very `keys` and `values` of an earlier one reads that one's cache.
    With a `lookahead`, its inputs come after a `PrependContext`, and its output has the block's rows alone.
    """

    queries: Value
    keys: Value
    values: Value
    head_size: int
    scale: float
    window: int | None = None  # the positions that a row sees, its own included
    softcap: float | None = None  # on the scaled scores
    lookahead: Lookahead | None = None
    sinks: Weight | None = None  # a score for each head, which takes its share of the softmax and has no value


@dataclass(frozen=True, eq=False)
class Gate(Op):
    """activation(gate) * up, as in the middle of a gated MLP. A gate of one column serves the whole row."""

    gate: Value
    up: Value
    activation: Activation


@dataclass(frozen=True, eq=False)
class Routing:
    """How a router's scores choose a row's experts, and weigh them."""

    top_k: int
    uses_sigmoid: bool = False  # in place of a softmax
    normalises: bool = True  # the chosen ones' weights, so that they add up to one
    score_bias: Weight | None = None  # on the sigmoids, and only in choosing
    expert_scales: Weight | None = None  # on each one's weight, last of all


@dataclass(frozen=True, eq=False)
class Stacked:
    """One projection of all a layer's experts: the first one's rows, then the second one's, and so on."""

    weight: Weight
    bias: Weight | None = None  # [expert, output]


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """The weighted sum of the gated MLPs that `scores` choose for each row."""

    x: Value
    scores: Value
    routing: Routing
    gate: Stacked
    up: Stacked
    down: Stacked
    activation: Activation
    gate_up: Stacked | None = None  # if `gate` and `up` are its even and odd rows, as gpt-oss stores them

    @property
    def count(self) -> int:
        return self.scores.width

    @property
    def weights(self) -> list[Weight]:
        """As they are stored. The last is `down`'s, and the others read `x`."""
        return [part.weight for part in ([self.gate_up] if self.gate_up else [self.gate, self.up])] + [self.down.weight]


@dataclass(frozen=True, eq=False)
class Convolution(Op):
    """Over each column alone, of a row and those before it."""

    x: Value
    weight: Weight  # [column, 1, tap], with the row's own tap last
    bias: Weight | None = None
    activation: Activation = "identity"

    @property
    def taps(self) -> int:
        return self.weight.shape[-1]


@dataclass(frozen=True, eq=False)
class DeltaRule(Op):
    """Gated DeltaNet's recurrence. Queries and keys get unit length. Then each value head does this for each row:

    state *= exp(-exp(log_rate) * softplus(decay + decay_bias))
    state += outer(key, (value - key @ state) * sigmoid(strength))
    output = query @ state / sqrt(key_size)
    """

    queries: Value
    keys: Value
    values: Value
    decays: Value  # one for each value head, like the next three
    strengths: Value
    log_rates: Weight
    decay_biases: Weight
    key_size: int
    cycles_keys: bool = False  # whether value heads take the key heads in turn. Otherwise neighbours share one

    @property
    def heads(self) -> int:
        return self.decays.width

    @property
    def key_heads(self) -> list[int]:
        """The one that each value head reads."""
        count = self.keys.width // self.key_size
        return [head % count if self.cycles_keys else head * count // self.heads for head in range(self.heads)]


@dataclass(frozen=True, eq=False)
class Add(Op):
    stream: Value
    branch: Value


@dataclass(frozen=True, eq=False)
class Scale(Op):
    x: Value
    factor: float


@dataclass(frozen=True, eq=False)
class Softcap(Op):
    """cap * tanh(x / cap)"""

    x: Value
    cap: float


@dataclass(frozen=True, eq=False)
class Slice(Op):
    """The columns from `start` on, as many as the output is wide."""

    x: Value
    start: int


@dataclass(frozen=True, eq=False)
class Concat(Op):
    """Side by side."""

    parts: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class PrependContext(Op):
    """The rows of DFlash's context, which has one for each new token of the text, and then those of its block."""

    context: Value
    block: Value


# The ops below are for embedders and rerankers, which read each text whole and keep no cache.


@dataclass(frozen=True, eq=False)
class EmbedPositions(Op):
    """The table's row for each token's position."""

    table: Weight


@dataclass(frozen=True, eq=False)
class EmbedTokenTypes(Op):
    """The table's first row for a pair's first text, and its second row for the second."""

    table: Weight


@dataclass(frozen=True, eq=False)
class LayerNorm(Op):
    x: Value
    weight: Weight
    bias: Weight | None
    epsilon: float


@dataclass(frozen=True, eq=False)
class Activate(Op):
    x: Value
    activation: Activation


@dataclass(frozen=True, eq=False)
class BidirectionalAttention(Attention):
    """Each row sees the rows after it too. A window reaches as far ahead as it does back."""

    # [distance, head], added to the scores. The middle row is for a key at the query's own position, and later rows
    # are for later keys. The first and the last row serve every greater distance too.
    distance_bias: Weight | None = None


@dataclass(frozen=True, eq=False)
class Pool(Op):
    """One row for each text, from the rows of its tokens."""

    x: Value
    mode: PoolingMode


@dataclass(frozen=True, eq=False)
class Normalise(Op):
    """Each row gets unit length."""

    x: Value


# The ops below are for vision towers, whose rows are the patches of one tile of an image.


@dataclass(frozen=True, eq=False)
class PatchPixels(Op):
    """A tower's input."""


@dataclass(frozen=True, eq=False)
class EmbedPlaces(Op):
    """For each patch, the weighted sum of the table's rows that it is given."""

    table: Weight


@dataclass(frozen=True, eq=False)
class MergeRows(Op):
    """Neighbouring rows side by side, as many as fit the output's width."""

    x: Value


@dataclass(frozen=True, eq=False)
class AverageRows(Op):
    """One row for each `count` neighbouring ones."""

    x: Value
    count: int


@dataclass(frozen=True, eq=False)
class Clamp(Op):
    x: Value
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Standardise(Op):
    """(x - mean) * scale"""

    x: Value
    mean: Weight
    scale: Weight
