"""A whole model: its ops in the order in which they run, and the values that the engine reads."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, TypeVar

import numpy as np

from ovspec.graph.ops import Embed, Experts, Linear, Op, Value
from ovspec.graph.weights import Borrowed, Weight

HeadKind = Literal["eagle3", "dflash", "mtp", "assistant"]

_Op = TypeVar("_Op", bound=Op)


@dataclass(frozen=True, eq=False)
class Head:
    """What a draft that reads its target's hidden states has besides a decoder's parts."""

    kind: HeadKind
    features: Value
    # `fc`'s output. The ops up to it run once for each token of the text. A head feeds its own state back in here.
    hidden: Value
    target_ids: np.ndarray | None  # the target's id for each of its logits. None if it has the whole vocabulary


@dataclass(frozen=True, eq=False)
class Layer:
    ops: tuple[Op, ...]
    passes_on: list[Value]  # what later layers read: the stream, and in some models keys and values


@dataclass(frozen=True, eq=False)
class Model:
    ops: tuple[Op, ...]
    streams: tuple[Value, ...]  # each layer's input, and then the last one's output: what a head can tap
    normed: Value  # what the LM head reads
    logits: Value
    head: Head | None = None
    lent_kv: tuple[Value, ...] = ()  # the keys and values that an assistant attends to

    def ops_of(self, kind: type[_Op]) -> list[_Op]:
        return [op for op in self.ops if isinstance(op, kind)]

    def ops_for(self, wanted: Iterable[Value], given: Collection[Value] = ()) -> list[Op]:
        """Those that it takes to get from the `given` values to the `wanted` ones."""
        needed = set(wanted)
        found = []
        for op in reversed(self.ops):
            if op.output in needed and op.output not in given:
                needed.update(op.inputs)
                found.append(op)
        return found[::-1]

    def layers(self) -> list["Layer"]:
        """The ops in runs that end at each stream. The first run is the embedding, and the last one the LM head."""
        ends = [index + 1 for index, op in enumerate(self.ops) if op.output in (*self.streams, self.logits)]
        layers = []
        for start, end in pairwise([0, *ends]):
            read_later = {value for op in self.ops[end:] for value in op.inputs}
            layers.append(Layer(self.ops[start:end], [op.output for op in self.ops[:end] if op.output in read_later]))
        return layers

    @property
    def embedding(self) -> Weight | Borrowed:
        return self.ops_of(Embed)[0].table

    @property
    def lm_head(self) -> Linear:
        return self.ops_of(Linear)[-1]

    def matrices(self) -> Iterator[Weight | Borrowed]:
        """The weights that may be quantised. One that several ops read comes several times."""
        for op in self.ops:
            if isinstance(op, Embed):
                yield op.table
            elif isinstance(op, Linear):
                yield op.weight
            elif isinstance(op, Experts):
                yield from op.weights
