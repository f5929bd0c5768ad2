"""A model as the kernels run it: native ops over numbered buffers, and where each weight lies in the packed file.

An op has the name and the fields of its struct in native/abi.h, which says what they mean. A plan is read back from the
cache, and the kernels trust it. So each op says in `fits` whether its sizes agree, and `binding` checks the rest.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from ovspec.backends.kernels import abi
from ovspec.backends.kernels.memory import round_up
from ovspec.graph.ops import Rotation
from ovspec.graph.weights import Borrowed, Grid

FLOAT_BYTES = 4
NO_WINDOW = 2**31 - 1

Rows = Literal["own", "context", "all"]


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
    offset: int
    kv_heads: int
    head_size: int

    @property
    def width(self) -> int:
        return self.kv_heads * self.head_size

    def halves(self, tile: int) -> int:
        """In one block, as native/cache.h lays them out."""
        return self.kv_heads * abi.BLOCK_SIZE * (self.head_size + round_up(self.head_size, tile))

    def fits(self, queries: Place) -> bool:
        return self.offset >= 0 and self.kv_heads > 0 and self.head_size > 0 and queries.width % self.width == 0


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
class LinearOp(_Op):
    output: Place
    x: Place
    matrix: Matrix | Borrowed
    bias: Span | None = None
    input_scales: Span | None = None
    scale: float = 1.0
    adds: bool = False
    kind: Literal["linear"] = "linear"

    def fits(self) -> bool:
        outputs, inputs = self.matrix.shape
        has_vectors = _has_floats(self.bias, outputs) and _has_floats(self.input_scales, inputs)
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
    kind: Literal["attend"] = "attend"

    def fits(self) -> bool:
        has_shape = self.layer.fits(self.queries) and self.output.width == self.queries.width
        return has_shape and 0 < self.window <= NO_WINDOW and self.rows == "own"


@dataclass(frozen=True)
class GateOp(_Op):
    output: Place
    gate: Place
    up: Place
    uses_gelu: bool
    kind: Literal["gate"] = "gate"

    def fits(self) -> bool:
        return self.output.width == self.gate.width == self.up.width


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


Op = Annotated[
    EmbedOp | LinearOp | NormOp | RopeOp | CacheOp | AttendOp | GateOp | CopyOp | SoftcapOp | TopOp,
    Field(discriminator="kind"),
]


@dataclass(frozen=True)
class Tap:
    """Where a value is once so many ops have run. Later ones may overwrite it."""

    after: int
    place: Place


@dataclass(frozen=True)
class HeadPlan:
    kind: Literal["eagle3", "dflash"]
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
