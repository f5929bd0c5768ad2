"""A model as the kernels run it: native ops over numbered buffers, and where each weight lies in the packed file.

An op has the name and the fields of its struct in native/abi.h, which says what they mean. A plan is read back from the
cache, and the kernels trust it. So each op says in `fits` whether its sizes agree, and `binding` checks the rest.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from ovspec.backends.kernels import abi
from ovspec.graph.model import HeadKind
from ovspec.graph.ops import Activation, Rotation
from ovspec.graph.weights import Borrowed, Grid
from ovspec.utils.integers import round_up

FLOAT_BYTES = 4
NO_WINDOW = 2**31 - 1

Rows = Literal["own", "context", "all", "pairs"]


@dataclass(frozen=True)
class Span:
    """Bytes of the packed file."""

    offset: int
    size: int


@dataclass(frozen=True)
class Matrix:
    tiles: Span
    shape: tuple[int, int]  # outputs, inputs
    grid: Grid | None  # None for FP16
    block_size: int
    experts: int = 1  # each has a matrix of that shape


@dataclass(frozen=True)
class Place:
    buffer: int
    column: int
    width: int

    def part(self, start: int, width: int) -> "Place":
        return Place(self.buffer, self.column + start, width)

    def overlaps(self, other: "Place") -> bool:
        return self.buffer == other.buffer and -other.width < other.column - self.column < self.width


@dataclass(frozen=True)
class Norm:
    weight: Span
    width: int
    epsilon: float

    def fits(self, width: int) -> bool:
        return _has_floats(self.weight, self.width) and self.width > 0 and width % self.width == 0


@dataclass(frozen=True)
class Angles:
    column: int
    width: int


@dataclass(frozen=True)
class KvLayer:
    """Its place in a block depends on the cache's type, which is chosen at load."""

    index: int
    kv_heads: int
    head_size: int
    slides: bool = False

    @property
    def width(self) -> int:
        return self.kv_heads * self.head_size

    def block_bytes(self, tile: int, key_bytes: int, value_bytes: int) -> int:
        """As native/cache.h lays them out."""
        keys_and_values = round_up(self.head_size, tile) * (key_bytes + value_bytes)
        return self.kv_heads * abi.BLOCK_SIZE * (keys_and_values + abi.SLOT_FLOATS * FLOAT_BYTES)

    def fits(self, queries: Place) -> bool:
        return self.kv_heads > 0 and self.head_size > 0 and queries.width % self.width == 0


@dataclass(frozen=True)
class StateLayer:
    state: int
    log: int


@dataclass(frozen=True)
class _Op:
    rows: Rows = field(default="own", kw_only=True)

    @property
    def places(self) -> list[Place]:
        return [value for value in vars(self).values() if isinstance(value, Place)]

    def fits(self) -> bool:
        return True


@dataclass(frozen=True)
class EmbedOp(_Op):
    output: Place
    matrix: Matrix | Borrowed
    scale: float = 1.0
    kind: Literal["embed"] = "embed"

    def fits(self) -> bool:
        return self.matrix.shape[1] == self.output.width


@dataclass(frozen=True)
class ImageOp(_Op):
    """No stored plan has one. `schedule` adds them for a model that takes images."""

    output: Place
    column: int
    adds: bool
    kind: Literal["image"] = "image"


@dataclass(frozen=True)
class LinearOp(_Op):
    output: Place
    x: Place
    matrix: Matrix | Borrowed
    bias: Span | None = None
    input_scales: Span | None = None
    scale: float = 1.0
    adds: bool = False
    is_lm_head: bool = False
    kind: Literal["linear"] = "linear"

    def fits(self) -> bool:
        outputs, inputs = self.matrix.shape
        experts = self.matrix.experts if isinstance(self.matrix, Matrix) else 1
        has_vectors = _has_floats(self.bias, experts * outputs) and _has_floats(self.input_scales, inputs)
        return has_vectors and (self.output.width, self.x.width) == (outputs, inputs)


@dataclass(frozen=True)
class NormOp(_Op):
    output: Place
    x: Place
    norm: Norm
    adds: bool = False
    kind: Literal["norm"] = "norm"

    def fits(self) -> bool:
        return self.output.width == self.x.width and self.norm.fits(self.x.width)


@dataclass(frozen=True)
class RopeOp(_Op):
    output: Place
    head_size: int
    angles: Angles
    kind: Literal["rope"] = "rope"

    def fits(self) -> bool:
        return 0 < self.angles.width <= self.head_size and self.output.width % self.head_size == 0


@dataclass(frozen=True)
class CacheOp(_Op):
    queries: Place
    keys: Place
    values: Place
    layer: KvLayer
    query_norm: Norm | None
    key_norm: Norm | None
    query_angles: Angles | None
    key_angles: Angles | None
    kind: Literal["cache"] = "cache"

    def fits(self) -> bool:
        size = self.layer.head_size
        return (
            self.layer.fits(self.queries)
            and self.keys.width == self.values.width == self.layer.width
            and all(norm.fits(size) for norm in (self.query_norm, self.key_norm) if norm)
            and all(angles.width <= size for angles in (self.query_angles, self.key_angles) if angles)
        )


@dataclass(frozen=True)
class AttendOp(_Op):
    output: Place
    queries: Place
    layer: KvLayer
    window: int
    is_causal: bool
    window_ends_at_anchor: bool
    scale: float
    softcap: float
    sinks: Span | None = None
    kind: Literal["attend"] = "attend"

    def fits(self) -> bool:
        has_shape = self.layer.fits(self.queries) and self.output.width == self.queries.width
        has_sinks = _has_floats(self.sinks, self.queries.width // max(self.layer.head_size, 1))
        return has_shape and has_sinks and 0 < self.window <= NO_WINDOW and self.rows == "own"


@dataclass(frozen=True)
class GateOp(_Op):
    output: Place
    gate: Place
    up: Place
    activation: Activation
    kind: Literal["gate"] = "gate"

    def fits(self) -> bool:
        return self.output.width == self.up.width and self.gate.width in (1, self.up.width)


@dataclass(frozen=True)
class RouteOp(_Op):
    output: Place
    x: Place
    scores: Place
    top_k: int
    uses_sigmoid: bool
    normalises: bool
    score_bias: Span | None
    expert_scales: Span | None
    kind: Literal["route"] = "route"

    def fits(self) -> bool:
        experts = self.scores.width
        has_vectors = _has_floats(self.score_bias, experts) and _has_floats(self.expert_scales, experts)
        has_choices = 0 < self.top_k <= min(experts, abi.MAX_TOP_K)
        return has_vectors and has_choices and self.output.width == self.x.width and self.rows == "own"


@dataclass(frozen=True)
class MixOp(_Op):
    output: Place
    x: Place
    top_k: int
    scale: float = 1.0
    adds: bool = False
    kind: Literal["mix"] = "mix"

    def fits(self) -> bool:
        return self.output.width == self.x.width and self.rows == "own"


@dataclass(frozen=True)
class ConvolveOp(_Op):
    output: Place
    x: Place
    layer: StateLayer
    weights: Span
    bias: Span | None
    taps: int
    activation: Activation
    kind: Literal["convolve"] = "convolve"

    def fits(self) -> bool:
        width = self.x.width
        has_vectors = _has_floats(self.weights, self.taps * width) and _has_floats(self.bias, width)
        return has_vectors and 0 < self.taps <= abi.MAX_TAPS and self.output.width == width and self.rows == "own"

    def layer_end(self, tile: int) -> StateLayer:
        """As native/recurrent.h lays it out."""
        width = round_up(self.x.width, tile)
        return StateLayer(self.layer.state + (self.taps - 1) * width, self.layer.log + width)


@dataclass(frozen=True)
class DeltaOp(_Op):
    output: Place
    queries: Place
    keys: Place
    values: Place
    decays: Place
    strengths: Place
    layer: StateLayer
    decay_rates: Span
    decay_biases: Span
    key_size: int
    cycles_keys: bool
    kind: Literal["delta"] = "delta"

    def fits(self) -> bool:
        heads = self.decays.width
        return (
            self.key_size > 0
            and self.keys.width % self.key_size == self.values.width % heads == 0
            and (self.queries.width, self.strengths.width) == (self.keys.width, heads)
            and self.output.width == self.values.width
            and _has_floats(self.decay_rates, heads)
            and _has_floats(self.decay_biases, heads)
            and self.rows == "own"
        )

    def head_floats(self, tile: int) -> tuple[int, int]:
        """Of one head's state, and of its part of a row of the log."""
        value_size = round_up(self.values.width // self.decays.width, tile)
        return self.key_size * value_size, value_size + round_up(self.key_size + 1, tile)

    def layer_end(self, tile: int) -> StateLayer:
        state, log = self.head_floats(tile)
        return StateLayer(self.layer.state + self.decays.width * state, self.layer.log + self.decays.width * log)


@dataclass(frozen=True)
class CopyOp(_Op):
    output: Place
    x: Place
    scale: float = 1.0
    adds: bool = False
    kind: Literal["copy"] = "copy"

    def fits(self) -> bool:
        return self.output.width == self.x.width


@dataclass(frozen=True)
class SoftcapOp(_Op):
    output: Place
    cap: float
    kind: Literal["softcap"] = "softcap"


@dataclass(frozen=True)
class TopOp(_Op):
    logits: Place
    kind: Literal["top"] = "top"


RowOp = LinearOp | NormOp | GateOp | CopyOp | SoftcapOp  # these need no token and no position
RecurrentOp = ConvolveOp | DeltaOp
Op = Annotated[
    RowOp | RecurrentOp | EmbedOp | RopeOp | CacheOp | AttendOp | RouteOp | MixOp | TopOp,
    Field(discriminator="kind"),
]


@dataclass(frozen=True)
class Tap:
    """Where a value is once so many ops have run. Later ones may overwrite it."""

    after: int
    place: Place


@dataclass(frozen=True)
class HeadPlan:
    kind: HeadKind
    projection: tuple[Op, ...]  # `fc` and what is before it, from `features` to `projected`
    features: Place
    projected: Place
    hidden: Place  # where a pass takes such states in
    target_ids: Span | None  # None if it drafts from the target's whole vocabulary


@dataclass(frozen=True)
class Plan:
    ops: tuple[Op, ...]
    widths: tuple[int, ...]  # of the buffers
    rotations: tuple[Rotation, ...]  # whose angles lie side by side
    taps: tuple[Tap, ...]  # each layer's input, the last one's output, and what the LM head reads
    logits: Place
    head: HeadPlan | None = None
    kv_taps: tuple[Tap, ...] = ()  # what an assistant attends to

    @property
    def all_taps(self) -> tuple[Tap, ...]:
        return self.taps + self.kv_taps

    @property
    def angle_count(self) -> int:
        return sum(2 * len(rotation.frequencies) for rotation in self.rotations)

    @property
    def is_dflash(self) -> bool:
        return self.head is not None and self.head.kind == "dflash"

    @property
    def embedding(self) -> Matrix | Borrowed:
        return next(op.matrix for op in self.ops if isinstance(op, EmbedOp))

    @property
    def lm_head(self) -> Matrix | Borrowed:
        return next(op.matrix for op in reversed(self.ops) if isinstance(op, LinearOp))


def _has_floats(vector: Span | None, count: int) -> bool:
    return vector is None or vector.size == count * FLOAT_BYTES
