"""Reads the weights back out of a head that optimum-intel has exported."""

import re
from pathlib import Path

import numpy as np
import openvino as ov
import torch

from ovspec.conversion.export.checkpoint import Checkpoint, build_checkpoint
from ovspec.loaders.heads.eagle3_config import parse_head_config
from ovspec.transforms import graph
from ovspec.transforms.draft_vocabulary import take_target_ids
from ovspec.transforms.reading import read_graph
from ovspec.utils.files import read_json


def read_exported_head(folder: Path) -> Checkpoint:
    """Its embedding is left behind: optimum-intel fills that with random values unless the checkpoint had one."""
    config = parse_head_config(read_json(folder / "config.json"))
    model = read_graph(folder)
    target_ids = take_target_ids(model)
    tensors = read_weights(model) | {"d2t": torch.from_numpy(target_ids - np.arange(len(target_ids)))}
    if config.hidden_size != config.target_hidden_size:  # then the target's cannot stand in for it
        tensors["embed_tokens.weight"] = torch.from_numpy(graph.read_weight(graph.embedding(model).input_value(0)))
    return build_checkpoint(config, tensors)


def read_weights(model: ov.Model) -> dict[str, torch.Tensor]:
    """Of every projection and norm, under the names that its checkpoint had."""
    tensors = {}
    for node in graph.nodes_of(model, "MatMul"):
        if graph.is_projection(node.output(0)):
            weight, module = graph.read_weight(node.input_value(1)), _module(node)
            tensors[f"{module}.weight"] = weight if node.get_attributes()["transpose_b"] else weight.T
            for reader in graph.readers(node.output(0)):
                if reader.get_type_name() == "Add" and graph.is_weight(reader.input_value(1)):
                    tensors[f"{module}.bias"] = graph.read_weight(reader.input_value(1)).ravel()
    for norm in graph.norms(model):
        node = norm.result.get_node()
        weights = [graph.read_weight(value).ravel() for value in node.input_values() if graph.is_weight(value)]
        tensors[f"{_module(node)}.weight"] = weights[0] if weights else np.ones(graph.width(norm.result), np.float32)
    return {name: torch.from_numpy(np.ascontiguousarray(value)) for name, value in tensors.items()}


def _module(node: ov.Node) -> str:
    """Tracing names each node after the PyTorch module that it came from."""
    if not (match := re.match(r"__module\.([\w.]+)/", node.get_friendly_name())):
        raise graph.PatternError(f"which part of the head {node.get_friendly_name()} is")
    return match[1]
