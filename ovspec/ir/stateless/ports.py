"""Collects a stateless graph's inputs and outputs while its layers are written."""

import openvino as ov
from openvino import opset13 as ops

from ovspec.ir.nodes import new_input, new_result
from ovspec.ir.stateless.inputs import OUTPUT_SUFFIX, Sizes


class Ports:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.inputs: dict[str, ov.op.Parameter] = {}
        self.results: list[ov.op.Result] = []

    def shared(self, name: str, shape: list[int], element_type: ov.Type = ov.Type.f32) -> ov.Node:
        """An input that several layers may read."""
        if name not in self.inputs:
            self.inputs[name] = new_input(name, element_type, shape)
        return self.inputs[name]

    def read_kept(self, name: str, shape: list[int]) -> ov.Node:
        return ops.convert(self.shared(name, shape, self.sizes.kept_type), ov.Type.f32)

    def write_kept(self, name: str, node: ov.Node) -> None:
        self.results.append(new_result(name + OUTPUT_SUFFIX, ops.convert(node, self.sizes.kept_type)))
