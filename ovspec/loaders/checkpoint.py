"""A checkpoint of any format, as its text decoder's config and tensors, or its vision tower's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from ovspec.errors import ModelError
from ovspec.graph.weights import FLOAT_TYPES, Weight
from ovspec.loaders.pickled import read_pickled
from ovspec.loaders.quantised.layouts import unpack_tensors
from ovspec.loaders.quantised.scheme import QUANTISATION_KEYS, read_scheme
from ovspec.loaders.safetensors import read_safetensors
from ovspec.loaders.stored import Checkpoint, StoredTower, refuse_lfs_pointer
from ovspec.utils.files import read_json, read_optional_json

# From a tensor's stored name and a config, to its name in one part of the model. None if it is another part's.
Naming = Callable[[str, Mapping[str, Any]], str | None]

# The one file's name, and a pattern for the shards. With an index, that names them.
_WEIGHT_FILES = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
_SETTINGS_FILES = {"quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}
_AUTOGPTQ_FILE = re.compile(r"gptq_model-[\w-]+\.safetensors")

_TOWER = re.compile(
    r"(model\.)?(?P<name>(vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision)\..*)"
)
_SIGLIP_PREFIX = re.compile(r"^vision_tower\.(vision_model\.)?")  # as Gemma 3 has it, in one release or another
# A tower for sound, and tables that older checkpoints store although a config implies them.
_UNUSED = re.compile(r"(model\.)?(audio_tower|embed_audio)\..*|.*\.(rotary_emb\.\w+|position_ids)")
_DECODER_PREFIXES = (
    (re.compile(r"^language_model\."), ""),
    (re.compile(r"^model\.(language|text)_model\."), "model."),
    (re.compile(r"^(?=embed_tokens\.|layers\.|norm\.)"), "model."),  # saved without its LM head
)
# By a vision-language model's type, the type and the class of its text part.
_TEXT_PARTS = {
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "gemma4": ("gemma4_text", "Gemma4ForCausalLM"),
    "idefics3": ("llama", "LlamaForCausalLM"),
    "smolvlm": ("llama", "LlamaForCausalLM"),
    "qwen3_vl": ("qwen3", "Qwen3ForCausalLM"),
    "qwen3_vl_moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
    "qwen3_5": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe": ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
}
_QWEN3_VL_DEFAULTS = {"rope_theta": 500_000.0, "max_position_embeddings": 128_000}  # where they are not Qwen3's
_TOWER_KEYS = ("model_type", "vision_config", "scale_factor", "mm_tokens_per_image")
_SHARED_WITH_THE_DECODER = ("eos_token_id", "bos_token_id", "pad_token_id", "tie_word_embeddings")


def decoder_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """From a `config.json`, so before any download. Refuses a quantisation that cannot be read."""
    if read_scheme(config):
        config = _without_quantisation(config)
    if config.get("model_type") not in _TEXT_PARTS:
        return {key: value for key, value in config.items() if key != "gguf"}
    if not isinstance(config.get("text_config"), dict):
        raise ModelError("The model's config has no text_config. Download it again.")
    shared = {key: config[key] for key in _SHARED_WITH_THE_DECODER if config.get(key) is not None}
    model_type, class_name = _TEXT_PARTS[config["model_type"]]
    text = {key: value for key, value in config["text_config"].items() if key != "pixel_shuffle_factor"}  # the tower's
    if config["model_type"].startswith("qwen3_vl"):
        text = _QWEN3_VL_DEFAULTS | text | ({"norm_topk_prob": True} if model_type == "qwen3_moe" else {})
    return text | shared | {"model_type": model_type, "architectures": [class_name]}


def text_model_type(config: Mapping[str, Any]) -> str:
    """The `model_type` that `decoder_config` gives."""
    model_type = str(config.get("model_type"))
    return _TEXT_PARTS[model_type][0] if model_type in _TEXT_PARTS else model_type


def _without_quantisation(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantisation(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in QUANTISATION_KEYS
    }


def read_config(folder: Path) -> dict[str, Any]:
    """Its `config.json`, with any quantisation settings that are in a file of their own."""
    config = read_json(folder / "config.json")
    for name, method in _SETTINGS_FILES.items():
        if not config.get("quantization_config") and (settings := read_optional_json(folder / name)):
            config["quantization_config"] = {"quant_method": method} | settings
    return config


def is_quantised(config: Mapping[str, Any]) -> bool:
    """From a model's config, or the one that stands for a GGUF file."""
    if isinstance(gguf := config.get("gguf"), dict) and "weight_type" in gguf:
        return gguf["weight_type"].lower() not in FLOAT_TYPES
    return read_scheme(config) is not None


def open_checkpoint(path: Path) -> Checkpoint:
    """A folder in transformers' layout, or a GGUF file. Little more than headers is read."""
    if not path.is_dir():
        from ovspec.loaders.gguf.tensors import open_gguf

        return open_gguf(path).tied_if_stored_twice()
    raw = read_config(path)
    config = decoder_config(raw)
    return _open_part(path, raw, config, decoder_name).tied_if_stored_twice()


def open_tower(folder: Path) -> StoredTower:
    """Of a folder in transformers' layout, whose config has a `vision_config`. Only its small files are read."""
    raw = read_config(folder)
    config = {key: raw[key] for key in _TOWER_KEYS if key in raw} | {"text_config": decoder_config(raw)}
    preprocessor = read_optional_json(folder / "processor_config.json").get("image_processor")
    preprocessor = preprocessor or read_optional_json(folder / "preprocessor_config.json")
    if not preprocessor:
        raise ModelError(
            "The model has no preprocessor_config.json, which says how to scale an image for it. "
            "Copy that from the original model."
        )
    open_tensors = partial(_open_part, folder, raw, raw, tower_name)
    return StoredTower(_without_paths(config), _without_paths(preprocessor), open_tensors)


def _without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key != "_name_or_path"
    }


def _open_part(folder: Path, raw: Mapping[str, Any], config: dict[str, Any], name_of: Naming) -> Checkpoint:
    stored = {name: weight for name, weight in read_tensors(folder).items() if name_of(name, config)}
    scheme = read_scheme(raw)
    if scheme:
        stored = unpack_tensors(stored, scheme)
    tensors = {
        name: replace(weight, name=name)
        for stored_name, weight in stored.items()
        if (name := name_of(stored_name, config))
    }
    return Checkpoint(config, tensors, scheme.name if scheme else None)


def tower_name(name: str, config: Mapping[str, Any]) -> str | None:
    """What a stored tensor is called in the vision tower. None if that has no use for it."""
    found = _TOWER.fullmatch(name)
    if not found or _UNUSED.fullmatch(name):
        return None
    return _SIGLIP_PREFIX.sub("vision_model.", found["name"]) if config["model_type"] == "gemma3" else found["name"]


def decoder_name(name: str, config: Mapping[str, Any]) -> str | None:
    """What a stored tensor is called in the model that `decoder_config` describes. None if that has no use for it."""
    if "text_config" in config:  # a vision-language model that stays whole, for optimum-intel
        return name
    if _TOWER.fullmatch(name) or _UNUSED.fullmatch(name):
        return None
    for prefix, replacement in _DECODER_PREFIXES:
        name = prefix.sub(replacement, name)
    return name


def read_tensors(folder: Path) -> dict[str, Weight]:
    """Under the names that they are stored by."""
    names = weight_files(folder)
    if not names:
        raise ModelError(f"{folder} has no weights (model.safetensors or pytorch_model.bin). Download all its files.")
    tensors: dict[str, Weight] = {}
    for name in names:
        found = read_file(folder / name)
        if twice := sorted(found.keys() & tensors.keys()):
            raise ModelError(f"{folder} holds {twice[0]} in two files. Remove those that are left from another model.")
        tensors |= found
    return tensors


def read_file(file: Path) -> dict[str, Weight]:
    refuse_lfs_pointer(file)
    return read_safetensors(file) if file.suffix == ".safetensors" else read_pickled(file)


def weight_files(folder: Path, names: list[str] | None = None) -> list[str]:
    """Which of these `names`, or of the folder's files, hold the weights. A shard may be named, but missing."""
    names = sorted(file.name for file in folder.iterdir()) if names is None else names
    for single, pattern in _WEIGHT_FILES.items():
        if single in names:
            return [single]
        if f"{single}.index.json" in names:
            return _shards(folder / f"{single}.index.json")
        if shards := [name for name in names if "/" not in name and Path(name).match(pattern)]:
            return shards
    return [name for name in names if _AUTOGPTQ_FILE.fullmatch(name)][:1]


def _shards(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    if not (places and isinstance(places, dict) and all(isinstance(name, str) for name in places.values())):
        raise ModelError(f"{index} does not say which file holds each tensor. Download it again.")
    shards = sorted(set(places.values()))
    for name in shards:
        path = PureWindowsPath(name)  # which knows both kinds of slash
        if path.anchor or ".." in path.parts:
            raise ModelError(f"{index} names {name!r}, which is outside its folder. Download the model again.")
    return shards
