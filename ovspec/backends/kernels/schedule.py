"""What depends on how a plan is used: taps, images, when unscored rows are dropped, and which buffers share memory."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ovspec.backends.kernels.plan import (
    NO_WINDOW,
    AttendOp,
    CacheOp,
    CopyOp,
    ImageOp,
    Op,
    Place,
    Plan,
    RecurrentOp,
    RouteOp,
)
from ovspec.vision.base import Wiring


@dataclass(frozen=True)
class KeepScored:
    places: list[Place]


class Memory(NamedTuple):
    """The rows of one or more buffers."""

    width: int
    has_scored_rows_only: bool
    has_pairs: bool  # a row for each expert of each row


class Schedule:
    """`taps` are indices into the plan's, and their values are written side by side into `features`."""

    def __init__(self, plan: Plan, taps: Sequence[int], wiring: Wiring | None = None) -> None:
        self.widths = [*plan.widths, sum(plan.all_taps[tap].place.width for tap in taps)]
        self.features = Place(len(plan.widths), 0, self.widths[-1])
        self.stream = plan.taps[-2].place
        self.normed = plan.taps[-1].place
        self.memories: list[Memory] = []
        self.memory_of: dict[int, int] = {}  # by buffer
        self._pair_buffers = {op.places[0].buffer for op in plan.ops if isinstance(op, RouteOp) or op.rows == "pairs"}

        ops = self._with_taps_and_images(plan, taps, wiring)
        inputs = [plan.head.hidden] if plan.head else []
        results = [self.stream, self.normed, plan.logits]
        lifetimes = _lifetimes(ops, [*inputs, self.features], [*results, self.features])

        # Once the last keys, state and tap are written, only the scored rows matter.
        needs_all_rows = [
            isinstance(op, CacheOp | RecurrentOp) or op.places[0].buffer == self.features.buffer for op in ops
        ]
        cut = len(ops) - needs_all_rows[::-1].index(True)
        kept = [buffer for buffer, (first, last) in lifetimes.items() if first < cut <= last]
        places = [Place(buffer, 0, self.widths[buffer]) for buffer in kept if buffer != self.features.buffer]
        self.ops: list[Op | ImageOp | KeepScored] = [*ops[:cut], KeepScored(places), *ops[cut:]]
        self._share_memory(lifetimes, cut)

        if plan.head:
            projection = plan.head.projection
            self._share_memory(_lifetimes(projection, [plan.head.features], [plan.head.projected]), len(projection))

    def has_pairs(self, place: Place) -> bool:
        return place.buffer in self._pair_buffers

    def _with_taps_and_images(self, plan: Plan, taps: Sequence[int], wiring: Wiring | None) -> list[Op | ImageOp]:
        ops = plan.ops
        copies: dict[int, list[Op | ImageOp]] = defaultdict(list)
        if wiring:
            ops = tuple(_seeing_images(op, wiring) if isinstance(op, AttendOp) else op for op in ops)
            for layer, tap in enumerate(plan.taps[: wiring.num_layers]):
                copies[tap.after].append(ImageOp(tap.place, plan.angle_count + layer * wiring.width, adds=layer > 0))
        column = 0
        for tap in (plan.all_taps[index] for index in taps):
            copies[tap.after].append(CopyOp(self.features.part(column, tap.place.width), tap.place))
            column += tap.place.width
        return [one for index, op in enumerate(ops) for one in (*copies.get(index, ()), op)]

    def _share_memory(self, lifetimes: dict[int, tuple[int, int]], cut: int) -> None:
        """A buffer takes over from one of its width that is done with, so every layer works in the same few."""
        busy_until: dict[int, int] = {}  # by memory
        for buffer, (first, last) in lifetimes.items():
            wanted = Memory(self.widths[buffer], first >= cut, buffer in self._pair_buffers)
            will_do = (wanted, wanted._replace(has_scored_rows_only=False))
            free = (index for index, end in busy_until.items() if end < first and self.memories[index] in will_do)
            index = next(free, len(self.memories))
            if index == len(self.memories):
                self.memories.append(wanted)
            self.memory_of[buffer] = index
            busy_until[index] = last


def _seeing_images(op: AttendOp, wiring: Wiring) -> AttendOp:
    return replace(op, is_causal=not wiring.is_bidirectional(None if op.window == NO_WINDOW else op.window))


def _lifetimes(
    ops: Sequence[Op | ImageOp], inputs: Collection[Place], results: Collection[Place]
) -> dict[int, tuple[int, int]]:
    """The first and the last op that use each buffer, in the order of the first."""
    uses = [(-1, inputs), *((index, op.places) for index, op in enumerate(ops)), (len(ops), results)]
    lifetimes: dict[int, tuple[int, int]] = {}
    for index, places in uses:
        for place in places:
            first, _ = lifetimes.get(place.buffer, (index, index))
            lifetimes[place.buffer] = (first, index)
    return lifetimes
