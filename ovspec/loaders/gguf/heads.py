"""A head in a GGUF file, as the config and the tensors of the checkpoint that it was made from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ovspec.architectures import gemma4_assistant
from ovspec.errors import ModelError
from ovspec.graph.weights import Weight
from ovspec.loaders.gguf.config import read_sizes, refuse_unread
from ovspec.loaders.gguf.families import Config, for_family
from ovspec.loaders.gguf.file import GgufFile
from ovspec.loaders.gguf.tensors import DRAFT_IDS, named_weights
from ovspec.loaders.stored import Checkpoint, stored_tensor


def open_head(path: Path) -> Checkpoint:
    file = GgufFile(path)
    if file.architecture not in _CONFIGS:
        raise ModelError(f"{path.name} is a {file.architecture} model, and not a head. Give it with --draft-model.")
    with file.checking_values():
        sizes = read_sizes(file)
        config = _CONFIGS[file.architecture](file, sizes)
        refuse_unread(file)
        tensors = {weight.name: weight for weight in named_weights(file, sizes)}
        if stored := file.tensors.get(DRAFT_IDS):  # a checkpoint has each one's distance from its own id
            ids = stored_tensor(DRAFT_IDS, stored.file, stored.offset, stored.shape, np.dtype(np.int64)).array()
            tensors[DRAFT_IDS] = Weight.of(DRAFT_IDS, ids - np.arange(len(ids)))
    return Checkpoint(config, tensors)


def _eagle3(file: GgufFile, sizes: Config) -> Config:
    vocab_size = file.require("eagle3.vocab_size")
    lm_head = file.tensors.get("output.weight")
    return sizes | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "vocab_size": vocab_size,
        "draft_vocab_size": lm_head.shape[0] if lm_head else vocab_size,
        "target_hidden_size": file.get("eagle3.target_hidden_size"),
        "norm_before_residual": file.get("eagle3.norm_before_residual", False),
        "norm_before_fc": file.get("eagle3.norm_before_fc", False),
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": _tapped_outputs(file)},
    }


def _dflash(file: GgufFile, sizes: Config) -> Config:
    slides = file.get("dflash.attention.sliding_window_pattern")
    return sizes | {
        "architectures": ["DFlashDraftModel"],
        "vocab_size": len(file.require("tokenizer.ggml.tokens")),
        "block_size": file.require("dflash.block_size"),
        "is_causal": file.get("dflash.attention.causal"),
        "layer_types": slides and ["sliding_attention" if flag else "full_attention" for flag in slides],
        "mask_token_id": file.require("tokenizer.ggml.mask_token_id"),
        "target_layer_ids": _tapped_outputs(file),
    }


def _assistant(file: GgufFile, sizes: Config) -> Config:
    file.get("gemma4-assistant.nextn_predict_layers")  # which repeats the layer count
    return {
        "model_type": gemma4_assistant.MODEL_TYPE,
        "backbone_hidden_size": file.require("gemma4-assistant.embedding_length_out"),
        "text_config": for_family(file, sizes | {"vocab_size": file.tensors["token_embd.weight"].shape[0]}),
    }


def _tapped_outputs(file: GgufFile) -> list[int]:
    """The file counts the inputs of layers."""
    return [layer - 1 for layer in file.get(f"{file.architecture}.target_layers", [])]


_CONFIGS: dict[str, Callable[[GgufFile, Config], dict[str, Any]]] = {
    "eagle3": _eagle3,
    "dflash": _dflash,
    "gemma4-assistant": _assistant,
}
