"""Gives the coarse op that computes a node of a traced graph, and so, walking back, all the ops before it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import openvino as ov

from ovspec.graph import ops
from ovspec.graph.builder import Builder
from ovspec.graph.ops import Rotation, Value
from ovspec.graph.weights import Borrowed, Weight
from ovspec.importing import patterns
from ovspec.importing.patterns import LAYOUT, name_of, operands, require, skip
from ovspec.importing.rope import Angles, read_rotation, split_rope
from ovspec.importing.weights import read_matrix, stored_constant
from ovspec.transforms import graph
from ovspec.transforms.share_embedding import EMBEDS

_ACTIVATIONS = ("Swish", "Gelu")
_SCALE_INPUT = 4  # of an attention. Any input after it, such as attention sinks, is unknown here
_ROW_AXIS = 1


class Translator:
    def __init__(self, model: ov.Model, masks: Sequence[Mapping[str, Any]], max_context: int, vocab_size: int) -> None:
        """The graph's own masks are not read. `masks` has the options that stand for them in each `Attention`."""
        self.builder = Builder({})
        self._model = model
        self._masks = list(masks)
        self._max_context = max_context
        self._vocab_size = vocab_size
        self._values: dict[tuple[int, int], Value] = {}
        self._matrices: dict[tuple[int, int], Weight] = {}
        self._rotations: dict[tuple[tuple[int, int], ...], Rotation] = {}

    def value(self, output: ov.Output) -> Value:
        output = graph.before_converts(output)
        key = graph.identity(output)
        if key not in self._values:
            self._values[key] = self._translate(output)
        return self._values[key]

    def _translate(self, output: ov.Output) -> Value:
        if patterns.is_norm(output):
            norm = patterns.read_norm(output)
            return self._norm(output, norm, self.value(norm.source))
        unscaled, factor = patterns.split_scalar(output)
        if not patterns.same(unscaled, output):
            return self.builder.scale(self.value(unscaled), factor)
        if biased := patterns.split_constant(output, "Add"):
            return self._linear(*biased)
        if graph.kind(attention := skip(output, "Slice", *LAYOUT)) == "ScaledDotProductAttention":
            return self._attention(attention)  # the Slice is where DFlash drops its context's rows

        match graph.kind(output):
            case "MatMul":
                return self._linear(output)
            case "Add":
                stream, branch = operands(output, "Add")
                added = self.value(branch)
                return self.builder.add(self.value(stream), added)
            case "Slice" | "VariadicSplit":
                source, columns = patterns.read_slice(output)
                width = columns.stop - columns.start
                return self.builder.emit(ops.Slice, "slice", width, self.value(source), columns.start)
            case "Concat":
                return self._concat(output)
            case "Gather":
                table, token_ids, axis = operands(output, "Gather")
                require(patterns.is_input(token_ids, "input_ids") and patterns.scalar(axis) == 0, output)
                return self.builder.embed(self._matrix(table))
        if patterns.is_input(output, EMBEDS):
            return self.builder.embed(Borrowed("embedding", (self._vocab_size, patterns.width(output))))
        require(patterns.is_input(output, graph.HIDDEN_IN), output)
        return self.builder.features(patterns.width(output))

    def _matrix(self, output: ov.Output) -> Weight:
        key = graph.identity(stored_constant(output))
        if key not in self._matrices:
            self._matrices[key] = read_matrix(output)
        return self._matrices[key]

    def _norm(self, output: ov.Output, norm: patterns.Norm, x: Value) -> Value:
        weight = Weight.of(f"{name_of(output)}.weight", norm.weight)
        return self.builder.emit(ops.RmsNorm, "norm", x.width, x, weight, norm.epsilon)

    def _concat(self, output: ov.Output) -> Value:
        parts = [self.value(part) for part in operands(output, "Concat")]
        axis = output.get_node().get_attributes()["axis"]
        if patterns.is_last_axis(axis, output):
            return self.builder.concat(*parts)
        require(axis == _ROW_AXIS and len(parts) == 2, output)
        return self.builder.prepend_context(*parts)

    def _linear(self, output: ov.Output, bias: np.ndarray | None = None) -> Value:
        source, matrix = operands(output, "MatMul")
        attributes = output.get_node().get_attributes()
        require(attributes["transpose_b"] and not attributes["transpose_a"], output)
        weight = self._matrix(matrix)
        name = name_of(output)

        source, factors = patterns.split_factors(source)
        if graph.kind(source) == "Multiply" and not patterns.is_norm(source):
            x, gate_factors = self._gate(source)
            factors = factors * gate_factors
        else:
            x = self.value(source)

        input_scales = None
        if patterns.is_uniform(factors):
            x = self.builder.scale(x, float(factors[0]))
        else:
            input_scales = Weight.of(f"{name}.input_scales", factors)
        outputs = weight.shape[0]
        biases = None if bias is None else Weight.of(f"{name}.bias", np.resize(bias, outputs))
        return self.builder.emit(ops.Linear, "linear", outputs, x, weight, biases, input_scales)

    def _gate(self, output: ov.Output) -> tuple[Value, np.ndarray]:
        """activation(gate) * up, in either order, and the factors that AWQ has put on the activation."""
        activated, up = operands(output, "Multiply")
        if graph.kind(activated) not in (*_ACTIVATIONS, "Multiply"):
            activated, up = up, activated
        activation, factors = patterns.split_factors(activated)
        is_gelu = graph.kind(activation) == "Gelu"
        inputs = operands(activation, "Gelu" if is_gelu else "Swish")
        is_tanh_form = str(activation.get_node().get_attributes().get("approximation_mode")).lower() == "tanh"
        require(len(inputs) == 1 and is_tanh_form == is_gelu, activation)
        gated = self.builder.gate(self.value(inputs[0]), self.value(up), "gelu_tanh" if is_gelu else "silu")
        return gated, factors

    def _attention(self, output: ov.Output) -> Value:
        inputs = operands(output, "ScaledDotProductAttention")
        head_size = patterns.width(inputs[0])
        require(len(inputs) <= _SCALE_INPUT + 1 and patterns.width(output) == head_size and self._masks, output)
        scale = patterns.scalar(inputs[_SCALE_INPUT]) if len(inputs) > _SCALE_INPUT else head_size**-0.5

        queries, query_angles = split_rope(inputs[0])
        keys, key_angles = split_rope(_new_rows(inputs[1]))
        heads = [skip(one, *LAYOUT) for one in (queries, keys, _new_rows(inputs[2]))]
        norms = {index: patterns.read_norm(heads[index]) for index in (0, 1) if patterns.is_norm(heads[index])}
        projections = [skip(norms[index].source, *LAYOUT) if index in norms else heads[index] for index in range(3)]

        qkv = [self.value(projection) for projection in projections]
        for index, norm in norms.items():
            require(len(norm.weight) == head_size, output)
            qkv[index] = self._norm(heads[index], norm, qkv[index])
        rotation = self._rotation(query_angles)
        require(rotation == self._rotation(key_angles), output)
        if rotation:
            qkv[:2] = [self.builder.rope(x, head_size, rotation) for x in qkv[:2]]
        return self.builder.attention(*qkv, head_size=head_size, scale=scale, **self._masks.pop(0))

    def _rotation(self, angles: Angles | None) -> Rotation | None:
        if angles is None:
            return None
        key = tuple(map(graph.identity, angles))
        if key not in self._rotations:
            self._rotations[key] = read_rotation(self._model, angles, self._max_context)
        return self._rotations[key]


def _new_rows(value: ov.Output) -> ov.Output:
    """The keys or values that this call adds to the state."""
    joined = skip(value, *LAYOUT)
    parts = operands(joined, "Concat")
    require(len(parts) == 2 and graph.kind(skip(parts[0], "Gather")) == "ReadValue", joined)
    return parts[1]
