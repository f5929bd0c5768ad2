"""Reads how a model's weights are stored from its graph, which cannot be out of date as a config can."""

from dataclasses import dataclass

import openvino as ov

from ovspec.transforms import graph

_NAMES = {"u4": "int4", "i4": "int4", "nf4": "nf4", "u8": "int8", "i8": "int8", "f16": "fp16", "bf16": "bf16"}


@dataclass(frozen=True)
class StoredWeights:
    name: str  # of the narrowest format among the projections
    asymmetric_int4: bool
    has_lone_group: bool  # whether a matrix is stored in groups, of which its rows have only one


def stored_weights(model: ov.Model) -> StoredWeights:
    types, asymmetric, has_lone_group = [], False, False
    for node in graph.nodes_of(model, "MatMul"):
        if graph.is_projection(node.output(0)):
            value, has_zero_points = node.input_value(1), False
            while graph.kind(value) != "Constant":
                # Older symmetric exports subtract one zero point, 8, from every weight.
                has_zero_points |= graph.kind(value) == "Subtract" and max([0, *graph.sources(value)[1].shape]) > 1
                value = graph.sources(value)[0]
            types.append(value.get_element_type())
            asymmetric |= has_zero_points and types[-1].bitwidth == 4
            has_lone_group |= len(value.shape) == 3 and value.shape[1] == 1
    if not types:
        raise graph.PatternError("any projection")
    narrowest = min(types, key=lambda element: element.bitwidth)
    return StoredWeights(_NAMES.get(narrowest.to_string(), "fp32"), asymmetric, has_lone_group)
