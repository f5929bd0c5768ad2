"""What the kernels know of a model: its sizes, and where each weight lies in the packed file."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """Bytes of the packed file."""

    offset: int
    size: int


@dataclass(frozen=True)
class Matrix:
    tiles: Span
    bias: Span | None
    input_scales: Span | None
    bits: int
    inputs: int
    outputs: int
    group_size: int
    block_size: int


# Matrices with one input, whose outputs lie side by side.
Linear = tuple[Matrix, ...]


@dataclass(frozen=True)
class Norm:
    weight: Span
    width: int
    epsilon: float


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    window: int | None


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    gain: float  # on the cosines and sines, as YaRN and LongRoPE have it


@dataclass(frozen=True)
class Geometry:
    """What all layers have in common."""

    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    rope: Rope


@dataclass(frozen=True)
class HeadParts:
    """What an Eagle3 head has besides a decoder's parts."""

    tap_norms: tuple[Norm, ...]
    fc: Linear
    embedding_norm: Norm
    norms_residual: bool  # whether the stream goes on from the normalised hidden state
    target_ids: Span


@dataclass(frozen=True)
class Decoder:
    geometry: Geometry
    embedding: Matrix | None  # None for a head that uses its target's
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    lm_head: Linear
    head: HeadParts | None = None

    @property
    def vocab_size(self) -> int:
        return sum(matrix.outputs for matrix in self.lm_head)
