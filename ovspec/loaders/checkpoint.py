"""A checkpoint of any format, as its text decoder's config and tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ovspec.errors import ModelError
from ovspec.graph.weights import Weight
from ovspec.loaders.safetensors import read_safetensors
from ovspec.utils.files import read_json, read_optional_json

_EMBEDDING, _LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
# A vision tower, and the rope's tables, which older checkpoints store although their config implies them.
_NOT_THE_DECODERS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.\w+")
_DECODER_PREFIXES = (
    (re.compile(r"^language_model\."), ""),
    (re.compile(r"^model\.language_model\."), "model."),
    (re.compile(r"^(?=embed_tokens\.|layers\.|norm\.)"), "model."),  # saved without its LM head
)
_SHARED_WITH_THE_DECODER = ("eos_token_id", "bos_token_id", "pad_token_id", "tie_word_embeddings")


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]  # with no word of quantisation, which the tensors' formats have taken over
    tensors: dict[str, Weight]
    stored_format: str | None = None  # if it is quantised, the name that users know, such as Q4_K_M


def decoder_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """From a `config.json`, so before any download. Refuses a quantisation that cannot be read."""
    if config.get("model_type") != "gemma3":
        return dict(config)
    shared = {key: config[key] for key in _SHARED_WITH_THE_DECODER if config.get(key) is not None}
    own = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    return dict(config["text_config"]) | shared | own


def open_checkpoint(path: Path) -> Checkpoint:
    """A folder in transformers' layout. Only headers are read."""
    config = decoder_config(read_json(path / "config.json"))
    tensors = _of_the_decoder(read_tensors(path))
    if _is_stored_twice(tensors):
        del tensors[_LM_HEAD]
        config["tie_word_embeddings"] = True
    return Checkpoint(config, tensors)


def read_tensors(folder: Path) -> dict[str, Weight]:
    """Under the names that they are stored by."""
    index = read_optional_json(folder / "model.safetensors.index.json")
    shards = sorted({folder / name for name in index.get("weight_map", {}).values()})
    files = shards or sorted(folder.glob("model*.safetensors"))
    if not files:
        raise ModelError(f"{folder} has no weights (model.safetensors). Download the whole model.")
    return {name: weight for file in files for name, weight in read_safetensors(file).items()}


def _of_the_decoder(stored: Mapping[str, Weight]) -> dict[str, Weight]:
    tensors = {}
    for name, weight in stored.items():
        if _NOT_THE_DECODERS.fullmatch(name):
            continue
        for prefix, replacement in _DECODER_PREFIXES:
            name = prefix.sub(replacement, name)
        tensors[name] = replace(weight, name=name)
    return tensors


def _is_stored_twice(tensors: Mapping[str, Weight]) -> bool:
    """Whether the LM head is a copy of the embedding. Two that differ do so in the first rows that are read."""
    embedding = tensors.get(_EMBEDDING)
    lm_head = tensors.get(_LM_HEAD)
    if not (embedding and lm_head) or embedding.shape != lm_head.shape:
        return False
    return all(np.array_equal(embedding.floats(rows), lm_head.floats(rows)) for rows in embedding.chunks())
