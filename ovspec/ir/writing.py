"""Saves a model as an .xml and a .bin file, with only a few rows of one weight in memory at a time.

OpenVINO saves a graph only with all its constants at hand. So the matrices go into the graph as inputs, and once it is
saved, those are turned into constants that point at the end of the .bin file, where the weights are then streamed to.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from xml.etree import ElementTree

import openvino as ov
from openvino import opset13 as ops

from ovspec.graph.model import Model
from ovspec.graph.weights import Grid, Weight
from ovspec.ir import stateful
from ovspec.ir.nodes import ints, scalar
from ovspec.ir.storage import PLANES, SCALE, SUPER_SCALES, VALUES, ZERO_POINT, StoredTensor, aligned, write_rows

_DECOMPRESSED = "/decompressed"
COMPACT = "/compact"  # ends the name of the node that multiplies such a matrix's levels by its scales


def write_ir(
    model: Model,
    tensors: Mapping[str, Weight],
    graph_file: Path,
    on_progress: Callable[[float], None],
    lower: Callable[[Model, stateful.Matrices], ov.Model] = stateful.lower,
) -> dict[str, StoredTensor]:
    """`tensors` are those that the model was built from. Returns where each lies in the .bin file."""
    inputs = _WeightInputs()
    ov.save_model(lower(model, inputs), graph_file, compress_to_fp16=False)

    weights_file = graph_file.with_suffix(".bin")
    stored = {}
    end = weights_file.stat().st_size
    for name, weight in tensors.items():
        stored[name] = StoredTensor(weight.shape, weight.format, aligned(end))
        end = stored[name].end

    with weights_file.open("r+b") as file:
        for name, weight in tensors.items():
            for rows in weight.chunks(multiple=2):
                write_rows(file, stored[name], rows, weight.read(rows))
            on_progress(stored[name].end / end)
    _turn_into_constants(graph_file, inputs.parts, stored)
    return stored


class _WeightInputs:
    def __init__(self) -> None:
        self.parameters: list[ov.op.Parameter] = []
        self.parts: dict[str, tuple[str, str]] = {}  # by a parameter's name, its tensor and which part of that

    def matrix(self, weight: Weight, experts: int = 0) -> ov.Node:
        """NNCF's chain of nodes, which the plugins turn into a product with the compressed values."""
        outputs, inputs = weight.shape
        leading = [experts, outputs // experts] if experts else [outputs]
        parts = self._parameters_for(weight, leading)
        node = parts[VALUES]
        if weight.grid and weight.grid.is_compact:
            node = ops.multiply(_compact_levels(parts, weight.grid), _compact_scales(parts), name=weight.name + COMPACT)
        elif SCALE in parts:
            float_type = parts[SCALE].get_element_type()
            node = ops.convert(node, float_type)
            if ZERO_POINT in parts:
                node = ops.subtract(node, _as_type(parts[ZERO_POINT], float_type))
            node = ops.multiply(node, parts[SCALE])
        if len(node.get_output_shape(0)) > len(leading) + 1:
            node = ops.reshape(node, ints(*leading, inputs), False)
        if node.get_element_type() == ov.Type.f32:
            return node
        return ops.convert(node, ov.Type.f32, name=weight.name + _DECOMPRESSED)

    def _parameters_for(self, weight: Weight, leading: list[int]) -> dict[str, ov.op.Parameter]:
        stored = StoredTensor(weight.shape, weight.format, 0).parts
        groups = stored[SCALE].shape[1] if SCALE in stored else 1
        is_compact = weight.grid and weight.grid.is_compact
        found = {}
        for name in stored if is_compact else (VALUES, ZERO_POINT, SCALE):
            if part := stored.get(name):
                _, columns = part.shape
                runs = min(groups, columns)  # super scales are fewer than the groups
                shape = [*leading, columns] if groups == 1 else [*leading, runs, columns // runs]
                label = weight.name if name == VALUES else f"{weight.name}/{name}"
                found[name] = ops.parameter(shape, getattr(ov.Type, part.element_type), name=label)
                found[name].output(0).set_names(set())
                self.parameters.append(found[name])
                self.parts[label] = (weight.name, name)
        return found


def _compact_levels(parts: Mapping[str, ov.Node], grid: Grid) -> ov.Node:
    codes = ops.convert(parts[VALUES], ov.Type.i32)
    for name, bit in PLANES.items():
        if name in parts:
            plane = ops.convert(parts[name], ov.Type.i32)
            codes = ops.add(codes, ops.multiply(plane, ops.constant(2**bit, ov.Type.i32)))
    return ops.convert(ops.gather(ops.constant(grid.centred_levels), codes, scalar(0)), ov.Type.f16)


def _compact_scales(parts: Mapping[str, ov.Node]) -> ov.Node:
    if SUPER_SCALES not in parts:
        return parts[SCALE]
    *super_groups, _ = parts[SUPER_SCALES].get_output_shape(0)
    multiples = ops.reshape(ops.convert(parts[SCALE], ov.Type.f16), ints(*super_groups, -1), False)
    return ops.reshape(ops.multiply(multiples, parts[SUPER_SCALES]), ints(*parts[SCALE].get_output_shape(0)), False)


def _as_type(node: ov.Node, element_type: ov.Type) -> ov.Node:
    return node if node.get_element_type() == element_type else ops.convert(node, element_type)


def _turn_into_constants(
    graph_file: Path, parts: Mapping[str, tuple[str, str]], stored: Mapping[str, StoredTensor]
) -> None:
    tree = ElementTree.parse(graph_file)
    for layer in tree.iterfind("layers/layer"):
        name = layer.attrib["name"]
        data = layer.find("data")
        if name in parts and data is not None:
            tensor, which = parts[name]
            part = stored[tensor].parts[which]
            layer.set("type", "Const")
            data.set("offset", str(part.offset))
            data.set("size", str(part.size))
        elif name.endswith(_DECOMPRESSED):  # without this mark, which Python cannot set, plugins widen the weights
            marks = ElementTree.Element("rt_info")
            ElementTree.SubElement(marks, "attribute", name="decompression", version="0")
            layer.insert(1, marks)
    tree.write(graph_file, encoding="utf-8", xml_declaration=True)
