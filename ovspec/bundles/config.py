"""What ovspec needs from a decoder's `config.json`, whichever family's words it is written in."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovspec.errors import ModelError
from ovspec.loaders.sentence_transformers import retrieval_task
from ovspec.utils.files import read_json

# Older families' names for the sizes.
_SYNONYMS = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "block_ff_dim"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "n_ctx"),
    "vocab_size": ("padded_vocab_size",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "sliding_window": ("window_size",),
    "layer_types": ("attention_layers",),
}
# What published configs leave to transformers' defaults.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma2": {"sliding_window_pattern": 2},
    "gemma4_text": {"sliding_window": 512, "max_position_embeddings": 131_072},
    "gemma3_text": {
        "sliding_window_pattern": 6,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
    },
}
_UNSTATED_CONTEXT = 2048  # for a model with no position embeddings to run out of
_MLP_RATIO = 4
_SLIDING = ("sliding_attention", "local")
_ATTENTION = (*_SLIDING, "full_attention", "chunked_attention", "attention", "global")


def head_kind(raw: Mapping[str, Any]) -> str | None:
    """Of a config that describes a head, and not a model."""
    names = f"{raw.get('architectures')} {raw.get('speculators_model_type')}".lower()
    if str(raw.get("model_type")).endswith("_assistant"):
        return "assistant"
    if "dflash" in names or "dflash_config" in raw:
        return "dflash"
    return "eagle3" if "eagle" in names or "draft_vocab_size" in raw else None


class ModelConfig:
    def __init__(self, folder: Path) -> None:
        file = folder / "config.json"
        if not file.is_file() and (files := sorted(folder.glob("*.gguf"))):
            raise ModelError(f"{folder} holds GGUF files. Give one of them, such as {files[0]}.")
        if not file.is_file():
            raise ModelError(
                f"{folder} has no config.json, so it is not a model folder. Check the path. "
                "Of a GGUF model, download one file and give that."
            )
        whole = read_json(file)
        if kind := head_kind(whole):
            raise ModelError(f"{folder} is a draft head, not a model. Use `ovspec convert MODEL --{kind} HEAD`.")
        if task := retrieval_task(folder):
            kind, route = ("an embedding model", "embeddings") if task == "embed" else ("a reranker", "rerank")
            raise ModelError(
                f"{folder} is {kind}, which cannot generate text. "
                f"Use ovspec.Embedder, or /v1/{route} of `ovspec serve`."
            )
        self.model_type = str(whole.get("model_type"))
        if whole.get("is_encoder_decoder"):
            raise ModelError(f"{self.model_type} is an encoder-decoder model, and ovspec runs decoders alone.")
        self.has_vision = "vision_config" in whole
        try:
            self.raw = raw = _in_todays_words(whole)
            self.layers = int(raw["num_hidden_layers"])
            self.hidden_size = int(raw["hidden_size"])
            self.vocab_size = int(raw["vocab_size"])
            self.max_context = _context_limit(raw)
            self.windows = _windows(raw, self.layers)  # each attention layer's, or None where it sees everything
            self.lists_mtp_head = bool(raw.get("mtp_num_hidden_layers"))
            self.lists_recurrent_layers = _lists_recurrent_layers(raw)
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise ModelError(
                f"{file} lacks a valid {error}. If it is a text decoder, download it again; no other kind runs here."
            ) from None


def _in_todays_words(whole: Mapping[str, Any]) -> dict[str, Any]:
    """Of a vision-language model, its text part."""
    text = whole.get("text_config") or whole.get("llm_config") or whole
    raw = _DEFAULTS.get(str(text.get("model_type")), {}) | {
        key: value for key, value in text.items() if value is not None
    }
    for name, synonyms in _SYNONYMS.items():
        if known := [raw[key] for key in (name, *synonyms) if key in raw]:
            raw[name] = known[0]
    raw.setdefault("intermediate_size", _MLP_RATIO * int(raw["hidden_size"]))
    raw.setdefault("max_position_embeddings", _UNSTATED_CONTEXT)
    raw.setdefault("num_attention_heads", 1)
    return raw


def _lists_recurrent_layers(raw: Mapping[str, Any]) -> bool:
    has_convolution = any(key in raw for key in ("conv_kernel", "conv_L_cache", "linear_conv_kernel_dim"))
    return has_convolution or any(kind not in _ATTENTION for kind in raw.get("layer_types", ()))


def _context_limit(raw: Mapping[str, Any]) -> int:
    stated = int(raw["max_position_embeddings"])
    if "chunked_attention" in raw.get("layer_types", ()):  # within its first chunk, that is plain attention
        stated = min(stated, int(raw["attention_chunk_size"]))
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type"))
    original = rope.get("original_max_position_embeddings") or raw.get("original_max_position_embeddings") or stated
    if "short_factor" in rope:  # long rope, under any of its names
        # Past this length the model changes its rope for the whole call, so drafts would change the text.
        return min(stated, int(original))
    if kind == "yarn":  # model cards say to add this block, and to leave the stated length as it is
        return max(stated, int(int(original) * float(rope.get("factor") or 1)))
    return stated


def _windows(raw: Mapping[str, Any], layers: int) -> list[int | None]:
    family = str(raw.get("model_type"))
    is_qwen = family.startswith("qwen")
    window = raw.get("sliding_window")
    if not window or family == "llama" or not raw.get("use_sliding_window", not is_qwen):
        return [None] * layers
    if kinds := raw.get("layer_types"):
        return [window if kind in _SLIDING else None for kind in kinds if kind in _ATTENTION]
    if period := raw.get("sliding_window_pattern"):
        return [window if (layer + 1) % period else None for layer in range(layers)]
    first = raw.get("max_window_layers", 0) if is_qwen else 0
    return [window if layer >= first else None for layer in range(layers)]
