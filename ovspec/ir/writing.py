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
from ovspec.graph.weights import Weight
from ovspec.ir import stateful
from ovspec.ir.nodes import ints
from ovspec.ir.storage import PLANES, SCALE, VALUES, ZERO_POINT, StoredTensor, aligned, write_rows

_DECOMPRESSED = "/decompressed"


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
        for name, bit in PLANES.items():
            if name in parts:
                high = ops.multiply(ops.convert(parts[name], ov.Type.u8), ops.constant(2**bit, ov.Type.u8))
                node = ops.add(_as_type(node, ov.Type.u8), high)
        if SCALE in parts:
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
        found = {}
        for name in (VALUES, *PLANES, ZERO_POINT, SCALE):
            if part := stored.get(name):
                _, columns = part.shape
                shape = [*leading, columns] if groups == 1 else [*leading, groups, columns // groups]
                label = weight.name if name == VALUES else f"{weight.name}/{name}"
                found[name] = ops.parameter(shape, getattr(ov.Type, part.element_type), name=label)
                found[name].output(0).set_names(set())
                self.parameters.append(found[name])
                self.parts[label] = (weight.name, name)
        return found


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
