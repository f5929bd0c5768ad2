"""A GGUF file's tensors, as floats under transformers' names. They are written one layer at a time."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import save_file

from ovspec.errors import ModelError
from ovspec.loaders.gguf.config import ROPE_TENSORS
from ovspec.loaders.gguf.file import GgufFile
from ovspec.utils.files import write_json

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
_NAMES_OF_FAMILY = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma3": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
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
    "gemma3": (*_PROJECTIONS, *_HEAD_NORMS, *_MLP, "post_attention_norm", "post_ffw_norm"),
}
_ROTATES_NEIGHBOURS = ("llama", "granite", "smollm3")  # where transformers pairs a head's two halves


def check_tensors(file: GgufFile, config: dict[str, Any]) -> None:
    """transformers would fill a missing one with random values, and drop an unknown one."""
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


def write_weights(file: GgufFile, config: dict[str, Any], folder: Path, *, fp32: bool) -> None:
    names = [name for name in sorted(file.tensors) if name not in ROPE_TENSORS]
    weight_map: dict[str, str] = {}
    for number, (_, layer) in enumerate(itertools.groupby(names, lambda name: name.split(".")[:2])):
        tensors = {
            new_name: np.ascontiguousarray(values, np.float32 if fp32 else np.float16)
            for name in layer
            for new_name, values in _unpacked(file, config, name)
        }
        shard = f"model-{number:05}.safetensors"
        save_file(tensors, folder / shard, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, shard)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def _unpacked(file: GgufFile, config: dict[str, Any], name: str) -> Iterator[tuple[str, np.ndarray]]:
    tensor = file.tensors[name]
    try:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
    except NotImplementedError:
        raise ModelError(f"The gguf library cannot read {tensor.tensor_type.name} weights. Use another file.") from None
    parts = _TENSOR.fullmatch(name)
    assert parts is not None
    layer, role, kind = parts.groups()
    if role in ("attn_q", "attn_k") and file.architecture in _ROTATES_NEIGHBOURS:
        by_pair = values.reshape(-1, config["head_dim"] // 2, 2, *values.shape[1:])
        values = by_pair.swapaxes(1, 2).reshape(values.shape)
    if role.endswith("norm") and file.architecture == "gemma3":  # its norms multiply by 1 + weight
        values = values - 1
    module = (_NAMES | _NAMES_OF_FAMILY.get(file.architecture, {}))[role]
    new_name = f"model.layers.{layer}.{module}.{kind}" if layer else f"{module}.{kind}"
    if "{expert}" in new_name:
        yield from ((new_name.format(expert=expert), own) for expert, own in enumerate(values))
    else:
        yield new_name, values
