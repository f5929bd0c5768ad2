"""A GGUF file's tensors, under transformers' names and in its layouts."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ovspec.errors import ModelError
from ovspec.graph.weights import Quantised, Weight
from ovspec.loaders.gguf.blocks import FLOATS, as_weight
from ovspec.loaders.gguf.config import ROPE_TENSORS, read_config
from ovspec.loaders.gguf.file import GgufFile
from ovspec.loaders.stored import Checkpoint

_TENSOR = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_NAMES_OF_FAMILY = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma2": _GEMMA_NORMS,
    "gemma3": _GEMMA_NORMS,
    "qwen3moe": {
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps": "mlp.experts.{expert}.gate_proj",
        "ffn_up_exps": "mlp.experts.{expert}.up_proj",
        "ffn_down_exps": "mlp.experts.{expert}.down_proj",
    },
}
_IN_EVERY_LAYER = ("attn_norm", "attn_output", "ffn_norm")
_PROJECTIONS = ("attn_q", "attn_k", "attn_v")
_MLP = ("ffn_gate", "ffn_up", "ffn_down")
_HEAD_NORMS = ("attn_q_norm", "attn_k_norm")
_LAYER_OF_FAMILY = {
    "phi3": ("attn_qkv", "ffn_up", "ffn_down"),
    "qwen3": (*_PROJECTIONS, *_HEAD_NORMS, *_MLP),
    "qwen3moe": (*_PROJECTIONS, *_HEAD_NORMS, *_NAMES_OF_FAMILY["qwen3moe"]),
    "gemma2": (*_PROJECTIONS, *_MLP, *_GEMMA_NORMS),
    "gemma3": (*_PROJECTIONS, *_HEAD_NORMS, *_MLP, *_GEMMA_NORMS),
}
_ROTATES_NEIGHBOURS = ("llama", "granite", "smollm3")  # where transformers pairs a head's two halves


def open_gguf(path: Path) -> Checkpoint:
    return checkpoint_of(GgufFile(path))


def checkpoint_of(file: GgufFile) -> Checkpoint:
    names = [name for name in file.tensors if name not in ROPE_TENSORS]
    with file.checking_values():
        config = read_config(file)
        _check_names(file, config)
        tensors = {weight.name: weight for name in names for weight in _weights(file, config, name)}
    is_quantised = any(tensor.type.name not in FLOATS for tensor in file.tensors.values())
    return Checkpoint(config, tensors, file.weight_type if is_quantised else None)


def _check_names(file: GgufFile, config: dict[str, Any]) -> None:
    """In a family that optimum-intel exports, a missing tensor would get random values."""
    layer = _layer_tensors(file.architecture, config)
    needed = {f"blk.{index}.{name}" for index in range(config["num_hidden_layers"]) for name in layer}
    needed |= {"token_embd.weight", "output_norm.weight"}
    if unknown := sorted(file.tensors.keys() - needed - {"output.weight", *ROPE_TENSORS}):
        raise ModelError(
            f"{file.path.name} has the tensor {unknown[0]}, which ovspec does not know how to use. "
            "Give the original model's Hugging Face id instead."
        )
    if missing := sorted(needed - file.tensors.keys()):
        raise ModelError(f"{file.path} lacks some of its tensors, such as {missing[0]}. Download it again.")


def _layer_tensors(architecture: str, config: dict[str, Any]) -> list[str]:
    weights = [*_IN_EVERY_LAYER, *_LAYER_OF_FAMILY.get(architecture, (*_PROJECTIONS, *_MLP))]
    biases: list[str] = []
    if config["attention_bias"]:
        biases += [*_PROJECTIONS, "attn_output"]
    elif architecture == "qwen2":
        biases += _PROJECTIONS
    if config["mlp_bias"]:
        biases += _MLP
    return [f"{name}.weight" for name in weights] + [f"{name}.bias" for name in biases]


def _weights(file: GgufFile, config: dict[str, Any], stored_name: str) -> Iterator[Weight]:
    """One, or one for each expert."""
    tensor = file.tensors[stored_name]
    parts = _TENSOR.fullmatch(stored_name)
    assert parts is not None
    layer, role, kind = parts.groups()
    module = (_NAMES | _NAMES_OF_FAMILY.get(file.architecture, {}))[role]
    name = f"model.layers.{layer}.{module}.{kind}" if layer else f"{module}.{kind}"
    if "{expert}" in name:
        one = replace(tensor, shape=tensor.shape[1:])
        for expert in range(tensor.shape[0]):
            yield as_weight(name.format(expert=expert), replace(one, offset=one.offset + expert * one.total_bytes))
        return
    weight = as_weight(name, tensor)
    if role in ("attn_q", "attn_k") and file.architecture in _ROTATES_NEIGHBOURS:
        yield _in_halves(weight, config["head_dim"])
    elif role.endswith("norm") and file.architecture.startswith("gemma"):  # its norms multiply by 1 + weight
        yield Weight(name, weight.shape, "f32", lambda rows: weight.floats(rows) - np.float32(1))
    else:
        yield weight


def _in_halves(weight: Weight, head_size: int) -> Weight:
    """Each head's even rows, and then its odd ones."""
    if head_size % 2 or weight.shape[0] % head_size:
        raise ModelError(f"The rows of {weight.name} do not make heads of {head_size}. Download the file again.")

    def read_rows(rows: slice) -> np.ndarray | Quantised:
        whole_heads = slice(rows.start - rows.start % head_size, rows.stop + -rows.stop % head_size)
        order = np.arange(whole_heads.stop - whole_heads.start).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()
        return weight.read(whole_heads)[order[rows.start - whole_heads.start : rows.stop - whole_heads.start]]

    return replace(weight, read_rows=read_rows)
