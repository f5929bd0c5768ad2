"""The vision tower that goes with a GGUF model, from its `mmproj` file, with transformers' names and values."""

import re
from collections.abc import Callable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ovspec.errors import ModelError
from ovspec.graph import views
from ovspec.graph.weights import Weight
from ovspec.loaders.gguf.blocks import as_weight
from ovspec.loaders.gguf.file import GgufFile
from ovspec.loaders.stored import Checkpoint, StoredTower

Config = dict[str, Any]

_TENSOR = re.compile(
    r"(?:v\.(?P<kind>blk|deepstack)\.(?P<layer>\d+)\.)?(?P<role>.+?)(?P<ending>\.weight|\.bias|\.\w+put_m..)?"
)
_SOUND = ("a.", "mm.a.")
_SECOND_FRAME = "v.patch_embd.weight.1"
_GEMMA3_POOL = 4
_GEMMA4_POOL = 3
_QWEN_AREA = {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}  # as published. The file does not say

_SIGLIP = {
    "v.patch_embd": "vision_model.embeddings.patch_embedding",
    "v.position_embd": "vision_model.embeddings.position_embedding",
    "v.post_ln": "vision_model.post_layernorm",
    "blk": "vision_model.encoder.layers",
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
    "mm.model.fc": "connector.modality_projection.proj",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
}
_QWEN = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
    "blk": "visual.blocks",
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
    "deepstack": "visual.deepstack_merger_list",
    "norm": "norm",
    "fc1": "linear_fc1",
    "fc2": "linear_fc2",
}
_GEMMA4 = {
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "vision_tower.std_bias",
    "v.std_scale": "vision_tower.std_scale",
    "mm.input_projection": "embed_vision.embedding_projection",
    "blk": "vision_tower.encoder.layers",
    "ln1": "input_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    **{f"attn_{part}": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "out")},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def open_mmproj(path: Path, text_config: Config) -> StoredTower:
    """`text_config` is that of the model that it lies beside."""
    file = GgufFile(path)
    kind = file.get("clip.projector_type") or file.get("clip.vision.projector_type")
    if kind not in _PROJECTORS:
        raise ModelError(
            f"{path.name} has a vision tower of the kind {kind!r}, and ovspec reads {', '.join(_PROJECTORS)}."
        )
    projector = _PROJECTORS[kind]
    width = file.get("clip.vision.projection_dim")
    if text_config["model_type"] not in projector.decoders or width != text_config["hidden_size"]:
        raise ModelError(f"{path.name} belongs to another model. Put this model's own mmproj file beside it.")
    with file.checking_values():
        sizes = {name: file.require(f"clip.vision.{key}") for name, key in _SIZES.items()}
        sizes["intermediate_size"] = max(file.tensors["v.blk.0.ffn_up.weight"].shape)  # some files misstate it
        config, preprocessor = projector.read_configs(file, sizes, text_config)
        preprocessor |= {key: file.require(f"clip.vision.{key}") for key in ("image_mean", "image_std")}
    config = {"text_config": text_config} | config
    return StoredTower(config, preprocessor, lambda: Checkpoint(config, _tensors(file, projector.names, config)))


_SIZES = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "image_size": "image_size",
    "patch_size": "patch_size",
    "layer_norm_eps": "attention.layer_norm_epsilon",
}


def _smolvlm(file: GgufFile, sizes: Config, text: Config) -> tuple[Config, Config]:
    merge = file.require("clip.vision.projector.scale_factor")
    tile = sizes["image_size"]
    longest = file.get("clip.vision.preproc_image_size", 4 * tile)  # the first files lack it
    preprocessor = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tile}}
    return {"model_type": "idefics3", "vision_config": sizes, "scale_factor": merge}, preprocessor


def _gemma3(file: GgufFile, sizes: Config, text: Config) -> tuple[Config, Config]:
    side = sizes["image_size"] // sizes["patch_size"] // file.get("clip.vision.projector.scale_factor", _GEMMA3_POOL)
    return {"model_type": "gemma3", "vision_config": sizes, "mm_tokens_per_image": side**2}, {}


def _qwen3_vl(file: GgufFile, sizes: Config, text: Config) -> tuple[Config, Config]:
    is_deepstack = file.get("clip.vision.is_deepstack_layers", [])
    tower = sizes | {
        "depth": sizes["num_hidden_layers"],
        "num_heads": sizes["num_attention_heads"],
        "spatial_merge_size": file.get("clip.vision.spatial_merge_size"),
        "num_position_embeddings": file.tensors["v.position_embd.weight"].shape[0],
        "deepstack_visual_indexes": [layer for layer, flag in enumerate(is_deepstack) if flag],
    }
    model_type = "qwen3_5" if text["model_type"].startswith("qwen3_5") else "qwen3_vl"
    return {"model_type": model_type, "vision_config": tower}, {"size": _QWEN_AREA}


def _gemma4(file: GgufFile, sizes: Config, text: Config) -> tuple[Config, Config]:
    (head_size,) = file.tensors["v.blk.0.attn_q_norm.weight"].shape
    tower = sizes | {
        "head_dim": head_size,
        "num_key_value_heads": file.tensors["v.blk.0.attn_k.weight"].shape[0] // head_size,
        "rms_norm_eps": sizes["layer_norm_eps"],
        "pooling_kernel_size": file.get("clip.vision.projector.scale_factor", _GEMMA4_POOL),
        "position_embedding_size": file.tensors["v.position_embd.weight"].shape[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in file.tensors,
        "standardize": "v.std_bias" in file.tensors,
    }
    # No file says so, but only the models with an embedding for each layer read an image causally.
    attention = {"use_bidirectional_attention": None if text["hidden_size_per_layer_input"] else "vision"}
    return {"model_type": "gemma4", "vision_config": tower, "text_config": text | attention}, {}


class _Projector(NamedTuple):
    decoders: tuple[str, ...]
    names: dict[str, str]
    read_configs: Callable[[GgufFile, Config, Config], tuple[Config, Config]]  # the model's and its preprocessor's


_PROJECTORS = {
    "idefics3": _Projector(("llama",), _SIGLIP, _smolvlm),
    "gemma3": _Projector(("gemma3_text",), _SIGLIP, _gemma3),
    "gemma4v": _Projector(("gemma4_text",), _GEMMA4, _gemma4),
    "qwen3vl_merger": _Projector(("qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN, _qwen3_vl),
}


def _tensors(file: GgufFile, names: dict[str, str], config: Config) -> dict[str, Weight]:
    tower = config["vision_config"]
    if file.tensors["v.blk.0.ffn_up.weight"].shape[1] != tower["hidden_size"]:  # the first files swap these two
        names = names | {"ffn_up": names["ffn_down"], "ffn_down": names["ffn_up"]}
    tensors = {}
    for stored_name in file.tensors:
        if not stored_name.startswith(_SOUND) and stored_name != _SECOND_FRAME:
            name = _name(stored_name, names, tower.get("deepstack_visual_indexes", []))
            tensors[name] = _as_in_transformers(_read(file, stored_name, name), file)
    return tensors


def _name(stored_name: str, names: dict[str, str], deepstack_layers: list[int]) -> str:
    """One that is not known stays as it is, and is refused once the tower is built."""
    parts = _TENSOR.fullmatch(stored_name)
    if stored_name in names or not parts or parts["role"] not in names:
        return names.get(stored_name, stored_name)
    module = names[parts["role"]]
    if parts["kind"] is None:
        return module + (parts["ending"] or "")
    layer = int(parts["layer"])
    if parts["kind"] == "deepstack" and layer in deepstack_layers:
        layer = deepstack_layers.index(layer)
    if names is _GEMMA4 and module.endswith("_proj") and parts["ending"] == ".weight":
        module += ".linear"
    return f"{names.get(parts['kind'])}.{layer}.{module}{parts['ending']}"


def _read(file: GgufFile, stored_name: str, name: str) -> Weight:
    tensor = file.tensors[stored_name]
    if len(tensor.shape) <= 2:
        return as_weight(name, tensor)
    rows = as_weight(name, replace(tensor, shape=(prod(tensor.shape[:-1]), tensor.shape[-1])))
    return Weight.of(name, rows.floats().reshape(tensor.shape))


def _as_in_transformers(weight: Weight, file: GgufFile) -> Weight:
    name = weight.name
    if name.endswith("mm_soft_emb_norm.weight"):
        return views.computed(weight, name, lambda factors: factors - 1)
    if name == "visual.patch_embed.proj.weight" and _SECOND_FRAME in file.tensors:
        return Weight.of(name, np.stack([weight.floats(), _read(file, _SECOND_FRAME, name).floats()], 2))
    if name.endswith("patch_embedder.input_proj.weight") and len(weight.shape) > 2:  # its channels come last
        return Weight.of(name, np.moveaxis(weight.floats(), 1, -1).reshape(weight.shape[0], -1))
    return weight
