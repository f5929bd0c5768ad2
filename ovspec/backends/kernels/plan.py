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
    rope: int | None = 0  # which of the geometry's
    output_norm: Norm | None = None
    down_norm: Norm | None = None
    is_causal: bool = True
    window_ends_at_anchor: bool = False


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
    ropes: tuple[Rope, ...]
    uses_gelu: bool = False


@dataclass(frozen=True)
class HeadParts:
    """What an Eagle3 head or DFlash has besides a decoder's parts."""

    tap_norms: tuple[Norm, ...]
    fc: Linear
    target_ids: Span | None  # None if it drafts from the target's whole vocabulary
    embedding_norm: Norm | None = None  # Eagle3's
    norms_residual: bool = False  # whether the stream goes on from the normalised hidden state
    context_norm: Norm | None = None  # DFlash's
    feature_scale: float = 1.0  # on `fc`'s input


@dataclass(frozen=True)
class Decoder:
    geometry: Geometry
    embedding: Matrix | None  # None for a head that uses its target's
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    lm_head: Linear  # empty for a head that uses its target's
    head: HeadParts | None = None
    embedding_scale: float = 1.0

    @property
    def is_eagle3(self) -> bool:
        return bool(self.head and self.head.embedding_norm)

    @property
    def is_dflash(self) -> bool:
        return bool(self.head and self.head.context_norm)
