"""A GGUF file's tensors, under transformers' names and with its values."""

import re
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ovspec.errors import ModelError
from ovspec.graph import views
from ovspec.graph.weights import Weight
from ovspec.loaders.gguf.blocks import FLOATS, as_weight
from ovspec.loaders.gguf.config import ROPE_TENSORS, read_config
from ovspec.loaders.gguf.file import GgufFile
from ovspec.loaders.gguf.names import transformers_name
from ovspec.loaders.stored import Checkpoint

_ROTATES_NEIGHBOURS = ("llama", "granite", "granitemoe", "smollm3", "eagle3")  # transformers pairs two halves
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe")  # whose norms multiply by 1 + weight in transformers
DRAFT_IDS = "d2t"  # of a head: the target's id for each of its own
_QUERIES_OR_KEYS = re.compile(r".*\.[qk]_proj\.\w+")
_CONVOLUTION = re.compile(r".*\.(conv1d|conv\.conv)\.weight")


def open_gguf(path: Path) -> Checkpoint:
    return checkpoint_of(GgufFile(path))


def checkpoint_of(file: GgufFile) -> Checkpoint:
    with file.checking_values():
        config = read_config(file)
        tensors = {weight.name: weight for weight in named_weights(file, config)}
        if file.architecture == "gpt-oss":
            _interleave_experts(tensors)
    is_quantised = any(tensor.type.name not in FLOATS for tensor in file.tensors.values())
    return Checkpoint(config, tensors, file.weight_type if is_quantised else None)


def named_weights(file: GgufFile, config: dict[str, Any]) -> Iterator[Weight]:
    for stored_name, tensor in file.tensors.items():
        if stored_name in (*ROPE_TENSORS, DRAFT_IDS):
            continue
        name = transformers_name(stored_name, file.architecture, config["num_hidden_layers"])
        if name is None:
            raise ModelError(
                f"{file.path.name} has the tensor {stored_name}, which ovspec does not know how to use. "
                "Give the original model's Hugging Face id instead."
            )
        if len(tensor.shape) > 2:  # all the experts' rows in turn
            tensor = replace(tensor, shape=(prod(tensor.shape[:-1]), tensor.shape[-1]))
        weight = _as_in_transformers(as_weight(name, tensor), file.architecture, config)
        yield from _two_projections(weight, config) if "+" in name else [weight]


def _two_projections(weight: Weight, config: dict[str, Any]) -> list[Weight]:
    """Newer files of Qwen3.5 store those of one input one below the other."""
    module, first, second = re.split(r"(?<=in_proj_)|\+", weight.name.removesuffix(".weight"))
    second_rows = config["linear_num_value_heads"] * (config["linear_value_head_dim"] if second == "z" else 1)
    first_rows = weight.shape[0] - second_rows
    return [
        views.take_rows(weight, f"{module}{first}.weight", first_rows, lambda rows: rows),
        views.take_rows(weight, f"{module}{second}.weight", second_rows, lambda rows: rows + first_rows),
    ]


def _as_in_transformers(weight: Weight, architecture: str, config: dict[str, Any]) -> Weight:
    name = weight.name
    if architecture in _ROTATES_NEIGHBOURS and _QUERIES_OR_KEYS.fullmatch(name):
        return _in_halves(weight, config["head_dim"])
    if architecture in _NORMS_PLUS_ONE and "norm" in name and "linear_attn" not in name:
        return views.computed(weight, name, lambda factors: factors - 1)
    if name.endswith(".A_log"):
        return views.computed(weight, name, lambda rates: np.log(-rates))
    if _CONVOLUTION.fullmatch(name):
        return views.reshape(weight, name, weight.shape[0], 1, weight.shape[-1])
    if name.endswith(".shared_expert_gate.weight"):
        return views.reshape(weight, name, 1, weight.size)
    return weight


def _in_halves(weight: Weight, head_size: int) -> Weight:
    """Each head's even rows, and then its odd ones."""
    if head_size % 2 or weight.shape[0] % head_size:
        raise ModelError(f"The rows of {weight.name} do not make heads of {head_size}. Download the file again.")
    half = head_size // 2

    def source_of(rows: np.ndarray) -> np.ndarray:
        head, place = np.divmod(rows, head_size)
        return head * head_size + place % half * 2 + place // half

    return views.take_rows(weight, weight.name, weight.shape[0], source_of)


def _interleave_experts(tensors: dict[str, Weight]) -> None:
    """gpt-oss's gates and ups take turns, which the converter has undone."""
    for name in [name for name in tensors if ".experts.gate_proj." in name]:
        gate, up = tensors.pop(name), tensors.pop(name.replace("gate_proj", "up_proj"))
        joined = name.replace("gate_proj", "gate_up_proj")
        if name.endswith(".bias"):
            both = views.interleave(joined, views.reshape(gate, name, gate.size), views.reshape(up, name, up.size))
            tensors[joined] = views.reshape(both, joined, gate.shape[0], 2 * gate.shape[1])
        else:
            tensors[joined] = views.interleave(joined, gate, up)
