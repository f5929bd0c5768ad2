"""Writes a forward pass down as ops, and takes each weight from a checkpoint's tensors by name."""

from collections.abc import Mapping
from typing import Any

from ovspec.errors import ModelError
from ovspec.graph import ops, views
from ovspec.graph.model import Head, Model
from ovspec.graph.ops import Value
from ovspec.graph.weights import FLOAT_TYPES, Borrowed, Weight

_NAMES_SHOWN = 6


class Builder:
    def __init__(self, tensors: Mapping[str, Weight], origin: str = "The model") -> None:
        self._tensors = tensors
        self._origin = origin  # how messages name the checkpoint
        self._unused = set(tensors)
        self._ops: list[ops.Op] = []
        self._streams: list[Value] = []

    def has(self, name: str) -> bool:
        return name in self._tensors

    def weight(self, name: str, *shape: int) -> Weight:
        if name not in self._tensors:
            raise ModelError(f"{self._origin} lacks the tensor {name}. Download the whole checkpoint again.")
        weight = self._tensors[name]
        if weight.shape != shape:
            raise ModelError(
                f"{self._origin}'s {name} has the shape {weight.shape}, but its config implies {shape}. "
                "Use the config that belongs to these weights."
            )
        if not (weight.grid or weight.format in FLOAT_TYPES):
            raise ModelError(
                f"{self._origin}'s {name} is quantised ({weight.format}), and its config does not say how. "
                "Use the unquantised checkpoint."
            )
        self._unused.discard(name)
        return weight

    def ignore(self, *prefixes: str) -> None:
        """Tensors that a checkpoint may have, and that its own implementation does not use either."""
        self._unused -= {name for name in self._unused if name.startswith(prefixes)}

    def emit(self, kind: type[ops.Op], name: str, width: int, *arguments: Any, **options: Any) -> Value:
        """Add any op. The methods below are short for the usual ones."""
        output = Value(f"{name}:{len(self._ops)}", width)
        self._ops.append(kind(output, *arguments, **options))
        return output

    def embed(self, table: Weight | Borrowed) -> Value:
        return self.emit(ops.Embed, "embed", table.shape[1], table)

    def features(self, width: int) -> Value:
        return self.emit(ops.Features, "features", width)

    def linear(self, x: Value, name: str, outputs: int, *, bias: bool = False, least_bits: int = 4) -> Value:
        weight = self.weight(f"{name}.weight", outputs, x.width)
        biases = self.weight(f"{name}.bias", outputs) if bias else None
        return self.emit(ops.Linear, name, outputs, x, weight, biases, least_bits=least_bits)

    def lm_head(self, x: Value, weight: Weight | Borrowed) -> Value:
        return self.emit(ops.Linear, "lm_head", weight.shape[0], x, weight)

    def rms_norm(self, x: Value, name: str, epsilon: float, *, width: int = 0, plus_one: bool = False) -> Value:
        """With a head's size as the `width`, each head is normalised alone. Gemma multiplies by one plus the weight."""
        weight = self.weight(f"{name}.weight", width or x.width)
        if plus_one:
            weight = views.computed(weight, f"{name}.factor", lambda values: values + 1)
        return self.emit(ops.RmsNorm, name, x.width, x, weight, epsilon)

    def layer_norm(self, x: Value, name: str, epsilon: float, *, bias: bool = True) -> Value:
        weight = self.weight(f"{name}.weight", x.width)
        biases = self.weight(f"{name}.bias", x.width) if bias else None
        return self.emit(ops.LayerNorm, name, x.width, x, weight, biases, epsilon)

    def activate(self, x: Value, activation: ops.Activation) -> Value:
        return x if activation == "identity" else self.emit(ops.Activate, activation, x.width, x, activation)

    def pool(self, x: Value, mode: ops.PoolingMode) -> Value:
        return self.emit(ops.Pool, "pool", x.width, x, mode)

    def rope(self, x: Value, head_size: int, rotation: ops.Rotation) -> Value:
        return self.emit(ops.Rope, "rope", x.width, x, head_size, rotation)

    def attention(self, queries: Value, keys: Value, values: Value, **options: Any) -> Value:
        return self.emit(ops.Attention, "attention", queries.width, queries, keys, values, **options)

    def gate(self, gate: Value, up: Value, activation: ops.Activation) -> Value:
        return self.emit(ops.Gate, "gate", up.width, gate, up, activation)

    def stacked(self, name: str, experts: int, outputs: int, inputs: int, *, bias: bool = False) -> ops.Stacked:
        weight = self.weight(f"{name}.weight", experts * outputs, inputs)
        return ops.Stacked(weight, self.weight(f"{name}.bias", experts, outputs) if bias else None)

    def convolution(
        self, x: Value, name: str, taps: int, *, bias: bool = False, activation: ops.Activation = "identity"
    ) -> Value:
        weight = self.weight(f"{name}.weight", x.width, 1, taps)
        biases = self.weight(f"{name}.bias", x.width) if bias else None
        return self.emit(ops.Convolution, name, x.width, x, weight, biases, activation)

    def add(self, stream: Value, branch: Value) -> Value:
        return self.emit(ops.Add, "add", stream.width, stream, branch)

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.emit(ops.Scale, "scale", x.width, x, factor)

    def softcap(self, x: Value, cap: float | None) -> Value:
        return self.emit(ops.Softcap, "softcap", x.width, x, cap) if cap else x

    def split(self, x: Value, *widths: int) -> list[Value]:
        starts = [sum(widths[:index]) for index in range(len(widths))]
        return [self.emit(ops.Slice, "slice", width, x, start) for start, width in zip(starts, widths, strict=True)]

    def concat(self, *parts: Value) -> Value:
        return self.emit(ops.Concat, "concat", sum(part.width for part in parts), parts)

    def prepend_context(self, context: Value, block: Value) -> Value:
        return self.emit(ops.PrependContext, "with_context", block.width, context, block)

    def tap(self, stream: Value) -> None:
        """Mark the residual stream before each layer, and after the last one."""
        self._streams.append(stream)

    def finish(self, normed: Value, logits: Value, head: Head | None = None) -> Model:
        """A tensor that no op took means that the checkpoint computes something else than the ops do."""
        if unused := sorted(name for name in self._unused if not self._is_zero_bias(name)):
            raise ModelError(
                f"{self._origin} has tensors that ovspec does not know how to use: {', '.join(unused[:_NAMES_SHOWN])}. "
                "Check that its config belongs to these weights."
            )
        return Model(tuple(self._ops), tuple(self._streams), normed, logits, head)

    def _is_zero_bias(self, name: str) -> bool:
        """AutoGPTQ stores one for every matrix that has none."""
        return name.endswith(".bias") and not self._tensors[name].floats().any()
