"""Reads the weights back out of a head that optimum-intel has exported."""

import re
from pathlib import Path

import numpy as np
import openvino as ov

from ovspec.graph.weights import Weight
from ovspec.loaders.heads.checkpoints import EMBEDDING
from ovspec.transforms import graph
from ovspec.transforms.draft_vocabulary import take_target_ids
from ovspec.transforms.reading import read_graph


def read_exported_tensors(folder: Path, *, with_embedding: bool = False) -> dict[str, Weight]:
    """Under the names that its checkpoint had. If that had no embedding, optimum-intel fills in a random one."""
    model = read_graph(folder)
    arrays = _projections(model) | _norms(model)
    if graph.has_output(model, "d2t"):
        target_ids = take_target_ids(model)
        arrays["d2t"] = target_ids - np.arange(len(target_ids))
    if with_embedding:
        arrays[EMBEDDING] = graph.read_weight(graph.embedding(model).input_value(0))
    return {name: Weight.of(name, values) for name, values in arrays.items()}


def _projections(model: ov.Model) -> dict[str, np.ndarray]:
    arrays = {}
    for node in graph.nodes_of(model, "MatMul"):
        if not graph.is_projection(node.output(0)):
            continue
        weight = graph.read_weight(node.input_value(1))
        arrays[f"{_module(node)}.weight"] = weight if node.get_attributes()["transpose_b"] else weight.T.copy()
        for reader in graph.readers(node.output(0)):
            if reader.get_type_name() == "Add" and graph.is_weight(reader.input_value(1)):
                arrays[f"{_module(node)}.bias"] = graph.read_weight(reader.input_value(1)).ravel()
    return arrays


def _norms(model: ov.Model) -> dict[str, np.ndarray]:
    """Export drops a weight that is all ones."""
    arrays = {}
    for norm in graph.norms(model):
        node = norm.result.get_node()
        weights = [graph.read_weight(value).ravel() for value in node.input_values() if graph.is_weight(value)]
        arrays[f"{_module(node)}.weight"] = weights[0] if weights else np.ones(graph.width(norm.result), np.float32)
    return arrays


def _module(node: ov.Node) -> str:
    """Tracing names each node after the PyTorch module that it came from."""
    if not (match := re.match(r"__module\.([\w.]+)/", node.get_friendly_name())):
        raise graph.PatternError(f"which part of the head {node.get_friendly_name()} is")
    return match[1]
