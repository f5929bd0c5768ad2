"""A GGUF file's sizes, as the `config.json` of the model that it was made from.

transformers has a reader too, but it drops head sizes and rope scaling without a word.
"""

import re
from typing import Any

from ovspec.errors import ModelError
from ovspec.loaders.gguf.blocks import as_weight
from ovspec.loaders.gguf.file import GgufFile

# transformers' name for each of GGUF's architectures.
_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "phi3": "phi3",
    "smollm3": "smollm3",
    "granite": "granite",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
}
_REQUIRED = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_OPTIONAL = {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}
_YARN = {
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_REDUNDANT = re.compile(
    r"vocab_size|attention\.value_length"  # the tensors' shapes say them too
    r"|rope\.scaling\.finetuned|attention\.layer_norm_epsilon"  # remarks
    r"|ssm\..*"  # written for a Granite 4 with no such layers, whose tensors would be refused
    r"|rope\.dimension_sections|deepstack_mapping"  # they matter only to images
)
# What a key that nothing reads must hold. For the rest, that is 0.
_NEUTRAL = {"attention.causal": True, "rope.scaling.attn_factor": 1, "rope.scaling.yarn_ext_factor": 1}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_DEFAULT_ROPE_BASE = 10000.0
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # the one size that scales its queries by another width than a head's
_GEMMA_WINDOW_PERIOD = {"gemma2": 2, "gemma3": 6}  # the last layer of each period sees everything


def check_architecture(name: str, architecture: str) -> None:
    if architecture not in _MODEL_TYPES:
        raise ModelError(
            f"{name} is a GGUF of the architecture {architecture!r}, and ovspec reads {', '.join(_MODEL_TYPES)}. "
            "Give the original model's Hugging Face id instead."
        )


def read_config(file: GgufFile) -> dict[str, Any]:
    prefix = file.architecture
    check_architecture(file.path.name, prefix)
    config = {name: file.require(f"{prefix}.{key}") for name, key in _REQUIRED.items()}
    config |= {name: value for name, key in _OPTIONAL.items() if (value := file.get(f"{prefix}.{key}"))}
    config = {name: _for_all_layers(file, name, value) for name, value in config.items()}
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    if "token_embd.weight" not in file.tensors or config["num_hidden_layers"] > len(file.tensors):
        raise ModelError(f"{file.path} lacks some of its tensors, so it is not a whole model. Download it again.")
    config |= {
        "model_type": _MODEL_TYPES[prefix],
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,  # Qwen2's other three need no flag
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
        "rope_parameters": _rope(file, config),
        "bos_token_id": file.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }
    config |= _of_family(file, config)
    _refuse_unread(file)
    return config


def _refuse_unread(file: GgufFile) -> None:
    """A setting of the architecture changes its arithmetic, so going without one would give other answers."""
    prefix = f"{file.architecture}."
    for key in file.unread_keys():
        setting = key.removeprefix(prefix)
        if setting != key and not _REDUNDANT.fullmatch(setting) and (file.get(key) or 0) != _NEUTRAL.get(setting, 0):
            raise _unusable(file, key)


def _unusable(file: GgufFile, key: str) -> ModelError:
    return ModelError(
        f"{file.path.name} sets {key}, which ovspec does not know how to use. "
        "Give the original model's Hugging Face id instead."
    )


def _for_all_layers(file: GgufFile, name: str, value: Any) -> Any:
    """Some files list a size for each layer."""
    if not isinstance(value, list):
        return value
    if len(set(value)) != 1:
        raise ModelError(
            f"The layers of {file.path.name} differ in {name}. Give the original's Hugging Face id instead."
        )
    return value[0]


def _rope(file: GgufFile, config: dict[str, Any]) -> dict[str, Any]:
    def setting(key: str, default: Any = None) -> Any:
        return file.get(f"{file.architecture}.rope.{key}", default)

    rope = {"rope_type": "default", "rope_theta": setting("freq_base", _DEFAULT_ROPE_BASE)}
    if (rotated := setting("dimension_count", config["head_dim"])) != config["head_dim"]:
        rope["partial_rotary_factor"] = rotated / config["head_dim"]
    context = config["max_position_embeddings"]
    original = {"original_max_position_embeddings": setting("scaling.original_context_length", context)}
    kind = setting("scaling.type", "none")
    factor = setting("scaling.factor") or 1.0
    # Llama 3's and Phi-3's scaling come as a divisor for each frequency, which is what long rope takes.
    if divisors := [as_weight(n, file.tensors[n]).floats().tolist() for n in ROPE_TENSORS if n in file.tensors]:
        if factor != 1:
            raise _unusable(file, f"{file.architecture}.rope.scaling.factor")
        factors = {"short_factor": divisors[0], "long_factor": divisors[-1], "factor": 1.0}
        gain = {"attention_factor": setting("scaling.attn_factor", 1.0)}
        stated = original if len(divisors) > 1 else {"original_max_position_embeddings": context}
        return rope | stated | factors | gain | {"rope_type": "longrope"}
    if kind == "none":
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        stated = {name: setting(f"scaling.{key}") for name, key in _YARN.items()}
        rope |= original | {name: value for name, value in stated.items() if value or value is False}
    return rope


def _of_family(file: GgufFile, config: dict[str, Any]) -> dict[str, Any]:
    """What llama.cpp knows from the architecture's name alone."""
    architecture = file.architecture
    rope = config["rope_parameters"]
    if architecture == "llama" and "sliding_window" in config:  # Llama itself has none
        return {"model_type": "mistral"}
    if architecture == "qwen3moe":
        return {"norm_topk_prob": True}
    if architecture == "phi3":
        context = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
        rotated_share = rope.get("partial_rotary_factor", 1.0)  # optimum-intel looks for it at the top
        return {"original_max_position_embeddings": context, "partial_rotary_factor": rotated_share}
    if architecture == "smollm3" and (has_rope := file.get("smollm3.attention.rope_pattern")):
        return {"no_rope_layers": [int(flag) for flag in has_rope]}
    if architecture == "granite":
        if file.get("granite.rope.scaling.finetuned") is False:  # its switch for having no rope at all
            raise _unusable(file, "granite.rope.scaling.finetuned")
        # Granite 4's dense models keep their one MLP as a shared expert.
        shared_width = file.get("granite.expert_shared_feed_forward_length")
        return {"intermediate_size": shared_width} if shared_width else {}
    return _of_gemma(file, config) if architecture in _GEMMA_WINDOW_PERIOD else {}


def _of_gemma(file: GgufFile, config: dict[str, Any]) -> dict[str, Any]:
    architecture = file.architecture
    layers = config["num_hidden_layers"]
    is_27b = layers == _GEMMA_27B_LAYERS[architecture]
    query_width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    slides = file.get(f"{architecture}.attention.sliding_window_pattern", _GEMMA_WINDOW_PERIOD[architecture])
    if isinstance(slides, int):
        slides = [slides == 0 or (layer + 1) % slides for layer in range(layers)]
    has_window = "sliding_window" in config
    own = {
        "query_pre_attn_scalar": query_width,
        "final_logit_softcapping": file.get(f"{architecture}.final_logit_softcapping") or None,
        "layer_types": ["sliding_attention" if has_window and flag else "full_attention" for flag in slides],
    }
    if architecture == "gemma2":
        return own | {"attn_logit_softcapping": file.get("gemma2.attn_logit_softcapping") or None}
    local_rope = {"rope_type": "default", "rope_theta": file.get("gemma3.rope.freq_base_swa", _DEFAULT_ROPE_BASE)}
    return own | {"rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local_rope}}
