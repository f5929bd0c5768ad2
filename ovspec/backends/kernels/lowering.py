"""From a model's ops to the kernels' ones, with one method for each op.

A value that nothing reads again may be overwritten, which is all that the fusions here rest on:

- Projections of one input that are stored alike, such as q/k/v or gate/up, become one matrix.
- A scale, and then the sum with the residual stream, are done as the op before them stores its result.
- A head's norm and rotation are done on the way into the KV cache.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels import abi, plan, tiles
from ovspec.backends.kernels.packing import Packer
from ovspec.backends.kernels.plan import Place, Plan
from ovspec.graph import ops
from ovspec.graph.model import Model
from ovspec.graph.ops import Value
from ovspec.graph.weights import Borrowed, Weight

_SCALES_ON_STORE = (plan.LinearOp, plan.CopyOp, plan.MixOp)
_ADDS_ON_STORE = (plan.LinearOp, plan.CopyOp, plan.MixOp, plan.NormOp)

_Heads = tuple[Value, ops.RmsNorm | None, ops.Rope | None]


def lower(model: Model, packer: Packer, borrowed: Mapping[str, Weight] | None = None) -> Plan:
    """Raises `UnsupportedError`. No matrix is read: the `packer` is left ready to write them.

    A head packs its own copy of the target's weights that are given in `borrowed`, by their role. It finds the others
    in the target's packed file, once the two are loaded.
    """
    _check_formats(model, borrowed or {})
    lowering = _Lowering(model, packer, borrowed or {})
    given = {}
    head = None
    if model.head:
        features = lowering.new_buffer(model.head.features.width)
        projection, (projected,) = lowering.run([model.head.hidden], {model.head.features: features})
        hidden = given[model.head.hidden] = lowering.new_buffer(projected.width)
        ids = model.head.target_ids
        target_ids = None if ids is None else packer.array(ids.astype(np.int64))
        head = plan.HeadPlan(model.head.kind, projection, features, projected, hidden, target_ids)

    has_context = model.head is not None and model.head.kind == "dflash"
    tapped = [*model.streams, model.normed]
    results = [model.logits, *tapped[-2:]]
    native, (logits, *_) = lowering.run(results, given, "context" if has_context else "own", [*tapped, *model.lent_kv])
    taps = tuple(lowering.taps[value] for value in tapped)
    kv_taps = tuple(lowering.taps[value] for value in model.lent_kv)
    native = (*native, plan.TopOp(logits))
    return Plan(native, tuple(lowering.widths), tuple(lowering.angles), taps, logits, head, kv_taps)


def _check_formats(model: Model, borrowed: Mapping[str, Weight]) -> None:
    """OpenVINO is quicker with floats. The few that a quantised model has, such as a head's `fc`, become FP16."""
    projection = model.ops_for([model.head.hidden]) if model.head else []
    exempt = {op.weight for op in model.ops_of(ops.Linear) if op in projection or op.least_bits == abi.HALF_BITS}
    stored = [one for one in model.matrices() if one not in exempt]
    matrices = [borrowed.get(one.role) if isinstance(one, Borrowed) else one for one in stored]
    floats = [matrix for matrix in matrices if matrix and not matrix.grid]
    if 2 * len(floats) > len(matrices):
        raise UnsupportedError("its weights are not int8 or int4")


class _Lowering:
    def __init__(self, model: Model, packer: Packer, borrowed: Mapping[str, Weight]) -> None:
        self.widths: list[int] = []
        self.angles: dict[ops.Rotation, plan.Angles] = {}
        self.taps: dict[Value, plan.Tap] = {}
        self._model = model
        self._lm_head = model.lm_head
        self._packer = packer
        self._borrowed = borrowed
        self._producers = {op.output: op for op in model.ops}
        self._sensitive = self._find_sensitive()
        # A matrix that several ops read, or that a head may borrow, stays apart from its neighbours.
        readers = Counter([*(op.table for op in model.ops_of(ops.Embed)), model.lm_head.weight])
        readers.update(op.weight for op in model.ops_of(ops.Linear))
        self._shared = {weight for weight, count in readers.items() if count > 1}
        self._input_scales: dict[Weight, bytes] = {}
        self._kv_layers: dict[Value, plan.KvLayer] = {}  # by their keys
        self._next_state = plan.StateLayer(0, 0)

    def new_buffer(self, width: int) -> Place:
        self.widths.append(width)
        return Place(len(self.widths) - 1, 0, width)

    def run(
        self,
        results: Sequence[Value],
        given: Mapping[Value, Place],
        given_rows: plan.Rows = "own",
        tapped: Sequence[Value] = (),
    ) -> tuple[tuple[plan.Op, ...], list[Place]]:
        """The native ops from the `given` values to the `results`, and where those then are."""
        needed = self._model.ops_for([*results, *tapped], given)
        self._native: list[plan.Op] = []
        self._settled = 0  # so many of them must stay as they are
        self._tapped = set(tapped)
        # Of the attention ops that have the same keys, only the first reads them. The others read its cache.
        owners = {op.keys: op for op in reversed(needed) if isinstance(op, ops.Attention)}
        sharing = {op for op in needed if isinstance(op, ops.Attention) and op is not owners[op.keys]}
        inputs = (op.inputs[:1] if op in sharing else op.inputs for op in needed)
        self._reads_left = Counter(chain(results, *inputs))
        self._live: dict[Value, Place] = {}  # the values that will be read again
        self._rows: dict[Value, plan.Rows] = {}
        self._projections: dict[Value, list[ops.Linear]] = {}  # by their input
        self._heads: dict[Value, _Heads] = {}
        self._done: set[ops.Op] = set()  # or left to another op
        for op in needed:
            if isinstance(op, ops.Linear):
                self._projections.setdefault(op.x, []).append(op)
            if isinstance(op, ops.Attention) and op not in sharing:
                for heads in (op.queries, op.keys):
                    self._heads[heads] = self._before_cache(heads, op.head_size)
                    self._done.update(filter(None, self._heads[heads][1:]))

        for value, place in given.items():
            self._define(value, place, given_rows)
        for op in needed:
            if op not in self._done:
                self._lower(op)
        return tuple(self._native), [self._live[value] for value in results]

    def _lower(self, op: ops.Op) -> None:
        match op:
            case ops.Embed():
                self._embed(op)
            case ops.Linear():
                self._linear(op)
            case ops.RmsNorm():
                self._rms_norm(op)
            case ops.Rope():
                self._rope(op)
            case ops.Attention():
                self._attention(op)
            case ops.Gate():
                self._gate(op)
            case ops.Experts():
                self._experts(op)
            case ops.Convolution():
                self._convolution(op)
            case ops.DeltaRule():
                self._delta_rule(op)
            case ops.Add():
                self._add(op)
            case ops.Scale():
                self._scale(op)
            case ops.Softcap():
                self._softcap(op)
            case ops.Slice():
                self._define(op.output, self._read(op.x).part(op.start, op.output.width), self._rows[op.x])
            case ops.Concat():
                self._concat(op)
            case ops.PrependContext():
                self._prepend_context(op)
            case _:
                raise UnsupportedError(f"the kernels have no {type(op).__name__} op")

    # ---- One method for each op ----

    def _embed(self, op: ops.Embed) -> None:
        self._emit(op.output, plan.EmbedOp(self.new_buffer(op.output.width), self._matrix([op.table])))

    def _linear(self, op: ops.Linear) -> None:
        joined = [other for other in self._projections[op.x] if other is op or self._can_join(op, other)]
        self._done.update(joined)
        x, *_ = [self._read(part.x) for part in joined]
        matrix = self._matrix([part.weight for part in joined], is_sensitive=op in self._sensitive)
        bias = None
        if any(part.bias for part in joined):
            biases = [part.bias.floats() if part.bias else np.zeros(part.output.width, np.float32) for part in joined]
            bias = self._packer.array(np.concatenate(biases))
        input_scales = None
        if op.input_scales:
            if isinstance(matrix, plan.Matrix) and not matrix.grid:
                raise UnsupportedError("the kernels' Linear op takes no input scales beside float weights")
            input_scales = self._packer.array(np.frombuffer(self._input_scales_of(op), np.float32))

        output = self.new_buffer(matrix.shape[0])
        linear = plan.LinearOp(output, x, matrix, bias, input_scales, rows=self._rows[op.x])
        self._native.append(replace(linear, is_lm_head=op is self._lm_head))
        start = 0
        for part in joined:
            self._define(part.output, output.part(start, part.output.width), self._rows[op.x])
            start += part.output.width

    def _rms_norm(self, op: ops.RmsNorm) -> None:
        output = self.new_buffer(op.output.width)
        self._emit(op.output, plan.NormOp(output, self._read(op.x), self._norm(op), rows=self._rows[op.x]))

    def _rope(self, op: ops.Rope) -> None:
        heads = self._read_to_overwrite(op.x)
        self._emit(op.output, plan.RopeOp(heads, op.head_size, self._angles(op), rows=self._rows[op.x]))

    def _attention(self, op: ops.Attention) -> None:
        queries = self._read(op.queries) if op.keys in self._kv_layers else self._add_to_cache(op)
        lookahead = op.lookahead or ops.Lookahead(is_causal=True)
        attend = plan.AttendOp(
            self.new_buffer(queries.width),
            queries,
            self._kv_layers[op.keys],
            window=min(op.window or plan.NO_WINDOW, plan.NO_WINDOW),
            is_causal=lookahead.is_causal,
            window_ends_at_anchor=lookahead.window_ends_at_anchor,
            scale=op.scale,
            softcap=op.softcap or 0.0,
            sinks=self._vector(op.sinks),
        )
        self._emit(op.output, attend)

    def _add_to_cache(self, op: ops.Attention) -> Place:
        """Returns the queries, which get their norm and rotation along with the keys."""
        raw_queries, query_norm, query_rope = self._heads[op.queries]
        raw_keys, key_norm, key_rope = self._heads[op.keys]
        queries = self._read_to_overwrite(raw_queries)
        keys = self._read_to_overwrite(raw_keys)
        layer = plan.KvLayer(len(self._kv_layers), keys.width // op.head_size, op.head_size, self._slides(op.keys))
        self._kv_layers[op.keys] = layer
        cache = plan.CacheOp(
            queries,
            keys,
            self._read(op.values),
            layer,
            query_norm=self._norm(query_norm) if query_norm else None,
            key_norm=self._norm(key_norm) if key_norm else None,
            query_angles=self._angles(query_rope) if query_rope else None,
            key_angles=self._angles(key_rope) if key_rope else None,
            rows=self._rows[raw_keys],
        )
        self._native.append(cache)
        return queries

    def _slides(self, keys: Value) -> bool:
        """Whether its old rows can go. A head's cache is small, and a recurrent model has checkpoints of its own."""
        model = self._model
        if model.head or any(isinstance(op, ops.Convolution | ops.DeltaRule) for op in model.ops):
            return False
        return all(op.window for op in model.ops_of(ops.Attention) if op.keys == keys)

    def _gate(self, op: ops.Gate) -> None:
        up = self._read_to_overwrite(op.up)
        self._emit(op.output, plan.GateOp(up, self._read(op.gate), up, op.activation, rows=self._rows[op.up]))

    def _experts(self, op: ops.Experts) -> None:
        routing = op.routing
        if routing.top_k > abi.MAX_TOP_K:
            raise UnsupportedError(f"the kernels choose at most {abi.MAX_TOP_K} experts for a token")
        x = self.new_buffer(op.x.width)
        route = plan.RouteOp(
            x,
            self._read(op.x),
            self._read(op.scores),
            top_k=routing.top_k,
            uses_sigmoid=routing.uses_sigmoid,
            normalises=routing.normalises,
            score_bias=self._vector(routing.score_bias),
            expert_scales=self._vector(routing.expert_scales),
        )
        self._native.append(route)
        if op.gate.weight.grid == op.up.weight.grid:
            both = self._project_pairs(x, op.count, op.gate, op.up)
            width = both.width // 2
            gate, up = both.part(0, width), both.part(width, width)
        else:
            gate, up = (self._project_pairs(x, op.count, part) for part in (op.gate, op.up))
        self._native.append(plan.GateOp(up, gate, up, op.activation, rows="pairs"))
        down = self._project_pairs(up, op.count, op.down)
        self._emit(op.output, plan.MixOp(self.new_buffer(down.width), down, routing.top_k))

    def _project_pairs(self, x: Place, experts: int, *parts: ops.Stacked) -> Place:
        matrix = self._matrix([part.weight for part in parts], experts=experts)
        biases = [part.bias.floats() for part in parts if part.bias]
        bias = self._packer.array(np.concatenate(biases, 1)) if biases else None
        output = self.new_buffer(matrix.shape[0])
        self._native.append(plan.LinearOp(output, x, matrix, bias, rows="pairs"))
        return output

    def _convolution(self, op: ops.Convolution) -> None:
        if op.taps > abi.MAX_TAPS:
            raise UnsupportedError(f"the kernels' convolution has at most {abi.MAX_TAPS} taps")
        convolve = plan.ConvolveOp(
            self.new_buffer(op.output.width),
            self._read(op.x),
            self._next_state,
            weights=self._packer.array(op.weight.floats()[:, 0].T),
            bias=self._vector(op.bias),
            taps=op.taps,
            activation=op.activation,
        )
        self._emit_recurrent(op.output, convolve)

    def _delta_rule(self, op: ops.DeltaRule) -> None:
        queries, keys, values, decays, strengths = map(self._read, op.inputs)
        delta = plan.DeltaOp(
            self.new_buffer(op.output.width),
            queries,
            keys,
            values,
            decays,
            strengths,
            self._next_state,
            decay_rates=self._packer.array(-np.exp(op.log_rates.floats())),
            decay_biases=self._packer.vector(op.decay_biases),
            key_size=op.key_size,
            cycles_keys=op.cycles_keys,
        )
        self._emit_recurrent(op.output, delta)

    def _emit_recurrent(self, value: Value, native: plan.RecurrentOp) -> None:
        self._next_state = native.layer_end(self._packer.library.tile)
        self._emit(value, native)

    def _add(self, op: ops.Add) -> None:
        stream = self._read_to_overwrite(op.stream)
        branch = self._read(op.branch)
        last = self._last_op_for(branch)
        if isinstance(last, _ADDS_ON_STORE) and not (last.adds or last.x.overlaps(stream)):
            self._native.pop()
            self._emit(op.output, replace(last, output=stream, adds=True))
        else:
            self._emit(op.output, plan.CopyOp(stream, branch, adds=True, rows=self._rows[op.stream]))

    def _scale(self, op: ops.Scale) -> None:
        x = self._read(op.x)
        last = self._last_op_for(x)
        if isinstance(last, plan.EmbedOp) or (isinstance(last, _SCALES_ON_STORE) and not last.adds):
            self._native.pop()
            self._emit(op.output, replace(last, scale=last.scale * op.factor))
        else:
            output = x if self._is_dead(x) else self.new_buffer(x.width)
            self._emit(op.output, plan.CopyOp(output, x, op.factor, rows=self._rows[op.x]))

    def _softcap(self, op: ops.Softcap) -> None:
        self._emit(op.output, plan.SoftcapOp(self._read_to_overwrite(op.x), op.cap, rows=self._rows[op.x]))

    def _concat(self, op: ops.Concat) -> None:
        output = self.new_buffer(op.output.width)
        start = 0
        for part in op.parts:
            self._native.append(plan.CopyOp(output.part(start, part.width), self._read(part), rows=self._rows[part]))
            start += part.width
        self._define(op.output, output, self._rows[op.parts[0]])

    def _prepend_context(self, op: ops.PrependContext) -> None:
        """The context's rows have their own numbers in every buffer, so each part keeps its rows."""
        output = self.new_buffer(op.output.width)
        for part in (op.context, op.block):
            self._native.append(plan.CopyOp(output, self._read(part), rows=self._rows[part]))
        self._settled = len(self._native)
        self._define(op.output, output, "all")

    # ---- Where values are ----

    def _emit(self, value: Value, native: plan.Op) -> None:
        self._native.append(native)
        self._define(value, native.places[0], native.rows)

    def _define(self, value: Value, place: Place, rows: plan.Rows) -> None:
        self._rows[value] = rows
        if self._reads_left[value]:
            self._live[value] = place
        if value in self._tapped:
            self.taps[value] = plan.Tap(len(self._native), place)
            self._settled = len(self._native)

    def _read(self, value: Value) -> Place:
        self._reads_left[value] -= 1
        return self._live[value] if self._reads_left[value] else self._live.pop(value)

    def _read_to_overwrite(self, value: Value) -> Place:
        """A copy, if anything else has yet to read those columns."""
        place = self._read(value)
        if self._is_dead(place):
            return place
        copy = self.new_buffer(place.width)
        self._native.append(plan.CopyOp(copy, place, rows=self._rows[value]))
        return copy

    def _is_dead(self, place: Place) -> bool:
        return not any(place.overlaps(other) for other in self._live.values())

    def _last_op_for(self, place: Place) -> plan.Op | None:
        """The last op, if it wrote just these columns, and nothing else needs them as it left them."""
        if len(self._native) == self._settled or not self._is_dead(place):
            return None
        last = self._native[-1]
        return last if last.places[0] == place else None

    # ---- What is fused ----

    def _before_cache(self, heads: Value, head_size: int) -> _Heads:
        """Queries or keys before their norm and rotation, and those two ops, as far as attention alone reads them."""

        def producer(value: Value) -> ops.Op | None:
            return self._producers[value] if self._reads_left[value] == 1 and value not in self._tapped else None

        norm = rope = None
        if isinstance(op := producer(heads), ops.Rope) and op.head_size == head_size:
            rope, heads = op, op.x
        if isinstance(op := producer(heads), ops.RmsNorm) and op.weight.size == head_size:
            norm, heads = op, op.x
        return heads, norm, rope

    def _can_join(self, first: ops.Linear, second: ops.Linear) -> bool:
        if not (isinstance(first.weight, Weight) and isinstance(second.weight, Weight)):
            return False
        return (
            first.weight.grid == second.weight.grid
            and self._shared.isdisjoint([first.weight, second.weight])
            and (first in self._sensitive) == (second in self._sensitive)
            and self._input_scales_of(first) == self._input_scales_of(second)
        )

    def _find_sensitive(self) -> set[ops.Op]:
        """The projections whose inputs' rounding matters most: q/k/v, and the LM head of a model that is not a head."""
        found: set[ops.Op] = set() if self._model.head else {self._model.lm_head}
        for attention in self._model.ops_of(ops.Attention):
            for value in attention.inputs:
                op = self._producers[value]
                while op.inputs and not isinstance(op, ops.Linear):
                    op = self._producers[op.inputs[0]]
                found.add(op)
        return found

    # ---- Weights ----

    def _matrix(
        self, parts: Sequence[Weight | Borrowed], *, is_sensitive: bool = False, experts: int = 1
    ) -> plan.Matrix | Borrowed:
        weights = [self._borrowed.get(part.role, part) if isinstance(part, Borrowed) else part for part in parts]
        first = weights[0]
        if isinstance(first, Borrowed):
            return first
        if first.grid and not tiles.has_format(first.grid, first.shape[1]):
            raise UnsupportedError(f"the kernels have no tiles for the format of {first.name}")
        own = [one for one in weights if isinstance(one, Weight)]
        return self._packer.matrix(own, is_sensitive=is_sensitive, experts=experts)

    def _vector(self, weight: Weight | None) -> plan.Span | None:
        return self._packer.vector(weight) if weight else None

    def _input_scales_of(self, op: ops.Linear) -> bytes:
        if op.input_scales is None:
            return b""
        if op.input_scales not in self._input_scales:
            self._input_scales[op.input_scales] = op.input_scales.floats().tobytes()
        return self._input_scales[op.input_scales]

    def _norm(self, op: ops.RmsNorm) -> plan.Norm:
        return plan.Norm(self._packer.vector(op.weight), op.weight.size, op.epsilon)

    def _angles(self, op: ops.Rope) -> plan.Angles:
        column = sum(angles.width for angles in self.angles.values())
        return self.angles.setdefault(op.rotation, plan.Angles(column, 2 * len(op.rotation.frequencies)))
