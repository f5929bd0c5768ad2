"""Lends the matrices of a graph that ovspec wrote to another graph of the same model, without copying them."""

import openvino as ov
from openvino import opset13 as ops

from ovspec.graph.weights import Weight
from ovspec.ir.nodes import ints, scalar
from ovspec.transforms import graph

_STACKED_RANK = 3  # at least: expert, output and input


class LentMatrices:
    """It finds each by its constant's name, so make it before a pass replaces constants. It then lends the new ones."""

    def __init__(self, lender: ov.Model) -> None:
        constants = graph.nodes_of(lender, "Constant")
        self._decompressed = {node.get_friendly_name(): _decompressed(node) for node in constants}

    def matrix(self, weight: Weight) -> ov.Node:
        return _output_of(self._clone(weight))

    def gathered(self, weight: Weight, experts: ov.Node) -> ov.Node:
        """They are picked while they are still compressed."""
        clone = self._clone(weight)
        nodes = clone.get_ordered_ops()
        for node in nodes:
            if node.get_type_name() == "Constant" and len(node.shape) >= _STACKED_RANK:
                graph.reroute(node.output(0).get_target_inputs(), ops.gather(node, experts, scalar(0)).output(0))
            elif node.get_type_name() == "Reshape":
                _, outputs, inputs = node.shape
                node.input(1).replace_source_output(ints(-1, outputs, inputs).output(0))
            node.validate_and_infer_types()
        return _output_of(clone)

    def _clone(self, weight: Weight) -> ov.Model:
        return ov.Model([self._decompressed[weight.name].output(0)], []).clone()


def _decompressed(node: ov.Node) -> ov.Node:
    while (readers := graph.readers(node.output(0))) and graph.is_weight(readers[0].output(0)):
        node = readers[0]
    return node


def _output_of(clone: ov.Model) -> ov.Node:
    return clone.get_result().input_value(0).get_node()
