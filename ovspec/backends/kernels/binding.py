"""Turns a plan into the kernels' structs. The kernels trust those, so every size and offset is checked here."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels import abi, plan, tiles
from ovspec.backends.kernels.library import Library
from ovspec.backends.kernels.memory import CACHE_LINE
from ovspec.backends.kernels.plan import Matrix, Op, Place, Plan, Span
from ovspec.backends.kernels.schedule import KeepScored, Schedule
from ovspec.graph.weights import Borrowed
from ovspec.utils.integers import round_up
from ovspec.vision.base import Wiring


@dataclass(frozen=True)
class Packed:
    """A plan with the bytes that it points into, which are usually a mapped file."""

    plan: Plan
    data: np.ndarray
    library: Library

    @property
    def target_ids(self) -> np.ndarray | None:
        """A head's: the target's id for each of its own."""
        if self.plan.head is None or self.plan.head.target_ids is None:
            return None
        span = self.plan.head.target_ids
        return self.data[span.offset : span.offset + span.size].view(np.int64)


def _check(holds: object) -> None:
    if not holds:
        raise UnsupportedError("its weights' shapes do not fit together")


class Binding:
    """`target` lends a head its embedding or LM head. `taps` are indices into the plan's."""

    def __init__(
        self,
        packed: Packed,
        target: Packed | None = None,
        taps: Sequence[int] = (),
        has_int8_cache: bool = False,
        wiring: Wiring | None = None,
    ) -> None:
        self._packed = packed
        self._target = target
        self._arguments: list[object] = []  # what the ops point to
        self._check_plan(taps)
        model = packed.plan
        if wiring:
            _check([tap.place.width for tap in model.taps[: wiring.num_layers]] == [wiring.width] * wiring.num_layers)
            _check(not wiring.rotation or model.angle_count == 2 * len(wiring.rotation.axes))
        self.schedule = Schedule(model, taps, wiring)
        self.widest_input = 0  # of any matrix, with its groups' padding

        self._lay_out_cache(has_int8_cache)
        self.ops = self._ops(self.schedule.ops)
        self.projection = self._ops(model.head.projection if model.head else ())
        self.token_count = min(op.matrix.shape[0] for op in model.ops if isinstance(op, plan.EmbedOp))
        self.vocab_size = model.logits.width
        # What a target writes, or what a head's `fc` reads.
        self.feature_width = (model.head.features if model.head else self.schedule.features).width

        self._bind_attention()
        self._bind_experts()
        self._bind_recurrent()

    def _lay_out_cache(self, is_int8: bool) -> None:
        library = self._packed.library
        key_bytes = 1 if is_int8 else 2
        value_bytes = 1 if library.has_byte_values else key_bytes
        self._kv_structs: dict[plan.KvLayer, ctypes.Structure] = {}
        self.block_bytes = {False: 0, True: 0}  # by whether the block's layers slide
        for layer in (op.layer for op in self._packed.plan.ops if isinstance(op, plan.CacheOp)):
            offset = self.block_bytes[layer.slides]
            self._kv_structs[layer] = abi.KvLayer(offset, is_int8, layer.kv_heads, layer.head_size, layer.slides)
            self.block_bytes[layer.slides] += layer.block_bytes(library.tile, key_bytes, value_bytes)

    def _bind_attention(self) -> None:
        model = self._packed.plan
        layers = list(self._kv_structs)
        self.kv_layers: dict[bool, ctypes.Array] = {}  # by whether they slide
        for slides in (False, True):
            alike = [self._kv_structs[layer] for layer in layers if layer.slides == slides]
            self.kv_layers[slides] = (abi.KvLayer * len(alike))(*alike)
        self.largest_head = max(layer.head_size for layer in layers)
        attention = [op for op in model.ops if isinstance(op, plan.AttendOp)]
        _check({op.layer for op in attention} == set(layers))
        _check(model.is_dflash or all(op.is_causal and not op.window_ends_at_anchor for op in attention))
        self.window = max((op.window for op in attention if op.layer.slides), default=0)
        self.most_queries = max(op.queries.width // op.layer.head_size for op in attention)  # in a row

    def _bind_experts(self) -> None:
        self.most_experts = 0
        self.most_choices = 1  # of experts, for one row
        route = None
        for op in self._packed.plan.ops:
            has_experts = isinstance(op, plan.LinearOp | plan.EmbedOp) and getattr(op.matrix, "experts", 1) != 1
            if isinstance(op, plan.RouteOp):
                route = op
                self.most_experts = max(self.most_experts, op.scores.width)
                self.most_choices = max(self.most_choices, op.top_k)
            elif isinstance(op, plan.MixOp):
                _check(route and op.top_k == route.top_k and self.schedule.has_pairs(op.x))
            elif op.rows == "pairs" or has_experts:
                _check(route and op.rows == "pairs" and all(map(self.schedule.has_pairs, op.places)))
                _check(isinstance(op, plan.GateOp) or (route and _has_matrices(op, route.scores.width)))

    def _bind_recurrent(self) -> None:
        tile = self._packed.library.tile
        recurrent = [op for op in self._packed.plan.ops if isinstance(op, plan.RecurrentOp)]
        self.recurrent_ops = self._ops(recurrent)
        self.state_size = plan.StateLayer(0, 0)
        for op in recurrent:
            _check(op.layer == self.state_size)
            self.state_size = op.layer_end(tile)
        heads = [op.head_floats(tile) for op in recurrent if isinstance(op, plan.DeltaOp)]
        self.delta_scratch = max((state + 2 * entry for state, entry in heads), default=0)

    def _check_plan(self, taps: Sequence[int]) -> None:
        """What no single op can tell."""
        model = self._packed.plan
        _check({plan.EmbedOp, plan.LinearOp, plan.CacheOp} <= {type(op) for op in model.ops})
        _check(model.ops[-1] == plan.TopOp(model.logits) and len(model.taps) >= 2)
        lm_heads = [op for op in model.ops if isinstance(op, plan.LinearOp) and op.is_lm_head]
        _check([op.output.width for op in lm_heads] == [model.logits.width])
        _check(all(0 <= tap < len(model.all_taps) for tap in taps))
        _check(all(0 <= tap.after < len(model.ops) for tap in model.all_taps))
        places = [tap.place for tap in model.all_taps] + [place for op in model.ops for place in op.places]
        if head := model.head:
            # A projection is given no tokens and no positions.
            _check(not taps and all(isinstance(op, plan.RowOp) and op.rows == "own" for op in head.projection))
            _check(head.projected.width == head.hidden.width)
            own = [head.features, head.projected, *(place for op in head.projection for place in op.places)]
            places.append(head.hidden)
            _check({place.buffer for place in own}.isdisjoint(place.buffer for place in places))
            places += own
            if head.target_ids:
                _check(head.target_ids.size == model.logits.width * np.dtype(np.int64).itemsize)
                _address(self._packed, head.target_ids)
        for place in places:
            _check(0 <= place.buffer < len(model.widths))
            _check(0 <= place.column < place.column + place.width <= model.widths[place.buffer])

    def _ops(self, ops: Sequence[Op | plan.ImageOp | KeepScored]) -> ctypes.Array:
        return (abi.Op * len(ops))(*map(self._op, ops))

    def _op(self, op: Op | plan.ImageOp | KeepScored) -> ctypes.Structure:
        if isinstance(op, KeepScored):
            places = (abi.Place * len(op.places))(*map(self._convert, op.places))
            arguments = abi.KeepScoredOp(self._keep(places), len(places))
            return abi.Op(abi.OP_KEEP_SCORED, abi.ROWS_OWN, self._keep(arguments))
        _check(op.fits())
        kind = getattr(abi, f"OP_{op.kind.upper()}")
        rows = getattr(abi, f"ROWS_{op.rows.upper()}")
        return abi.Op(kind, rows, self._keep(self._struct(op)))

    def _keep(self, arguments: ctypes.Structure | ctypes.Array) -> int:
        self._arguments.append(arguments)
        return ctypes.addressof(arguments)

    def _struct(self, part: object) -> ctypes.Structure:
        """The struct of the same name. What is None stays zero."""
        struct = getattr(abi, type(part).__name__)()
        for name, value in vars(part).items():
            if value is not None and name not in ("kind", "rows"):
                setattr(struct, name, self._convert(value))
        return struct

    def _convert(self, value: object) -> Any:
        match value:
            case int() | float():
                return value
            case str():
                return getattr(abi, f"ACTIVATION_{value.upper()}")
            case Place():
                return abi.Place(value.buffer, value.column, value.width)
            case Span():
                return _address(self._packed, value)
            case plan.KvLayer():
                _check(value in self._kv_structs)
                return self._kv_structs[value]
            case Matrix():
                return self._matrix(value, self._packed)
            case Borrowed():
                _check(self._target and self._target.library is self._packed.library)
                assert self._target is not None
                lent = getattr(self._target.plan, value.role)
                _check(isinstance(lent, Matrix) and lent.shape == value.shape)
                return self._matrix(lent, self._target)
            case plan.Angles():
                _check(0 <= value.column <= value.column + value.width <= self._packed.plan.angle_count)
        return self._struct(value)

    def _matrix(self, matrix: Matrix, owner: Packed) -> ctypes.Structure:
        outputs, inputs = matrix.shape
        grid = matrix.grid
        tile = owner.library.tile
        if grid:
            _check(tiles.has_format(grid, inputs) and matrix.block_size in tiles.block_sizes(grid, owner.library))
            self.widest_input = max(self.widest_input, tiles.padded_inputs(grid, inputs))
        row_bytes = tiles.bytes_per_output(grid, inputs)
        _check(matrix.tiles.size == matrix.experts * round_up(outputs, tile) * row_bytes)

        struct = abi.Matrix(_address(owner, matrix.tiles), tile * row_bytes, inputs, outputs, bits=abi.HALF_BITS)
        if grid:
            struct.bits = grid.bits
            struct.group_size = grid.group_size
            struct.block_size = matrix.block_size
            struct.scale_format = getattr(abi, f"SCALES_{grid.scale_format.upper()}")
            struct.has_zero_points = grid.zero_point is None
            struct.has_byte_levels = tiles.has_byte_levels(grid)
            struct.has_offsets = grid.has_offsets
            struct.zero_point = grid.zero_point or 0
            if grid.table:
                struct.has_table = True
                struct.table[:] = [level + tiles.table_bias(grid) for level in grid.table]
                struct.zero_point += tiles.table_bias(grid)
        return struct


def _has_matrices(op: Op, experts: int) -> bool:
    return isinstance(op, plan.LinearOp) and isinstance(op.matrix, Matrix) and op.matrix.experts == experts


def _address(packed: Packed, span: Span) -> int:
    _check(span.offset % CACHE_LINE == 0 and 0 <= span.offset <= len(packed.data) - span.size)
    return int(packed.data.ctypes.data) + span.offset
