"""The ops that every model is made of. Each reads values, which have a row for each token, and gives one."""

from dataclasses import dataclass, fields
from typing import Literal

from ovspec.graph.weights import Borrowed, Weight

Activation = Literal["silu", "gelu_tanh"]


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


@dataclass(frozen=True, eq=False)
class RmsNorm(Op):
    """A weight that is shorter than the row is a head's, and each head is then normalised alone."""

    x: Value
    weight: Weight
    epsilon: float


@dataclass(frozen=True)
class Rotation:
    """A rotary embedding. Whatever scaling the model has comes down to these two."""

    frequencies: tuple[float, ...]
    gain: float = 1.0  # on the cosines and sines, as YaRN and LongRoPE have it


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


@dataclass(frozen=True, eq=False)
class Gate(Op):
    """activation(gate) * up, the middle of a gated MLP."""

    gate: Value
    up: Value
    activation: Activation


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
