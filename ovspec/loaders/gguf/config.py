"""A GGUF file's sizes, as the `config.json` of the model that it was made from.

transformers has a reader too, but it drops head sizes and rope scaling without a word.
"""

import re
from typing import Any

from ovspec.errors import ModelError
from ovspec.loaders.gguf.blocks import as_weight
from ovspec.loaders.gguf.families import DEFAULT_ROPE_BASE, for_family, unusable
from ovspec.loaders.gguf.file import GgufFile

# transformers' name for each of GGUF's architectures.
_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3vl": "qwen3",
    "qwen3vlmoe": "qwen3_moe",
    "phi3": "phi3",
    "smollm3": "smollm3",
    "granite": "granite",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "granitemoe": "granitemoe",
    "gpt-oss": "gpt_oss",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
}
_REQUIRED = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_OPTIONAL = {
    "intermediate_size": "feed_forward_length",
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
    r"|n_deepstack_layers|deepstack_mapping"  # a vision tower says them too
)
# What a key that nothing reads must hold. For the rest, that is 0.
_NEUTRAL = {"attention.causal": True, "rope.scaling.attn_factor": 1, "rope.scaling.yarn_ext_factor": 1}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def check_architecture(name: str, architecture: str) -> None:
    if architecture not in _MODEL_TYPES:
        raise ModelError(
            f"{name} is a GGUF of the architecture {architecture!r}, and ovspec reads {', '.join(_MODEL_TYPES)}. "
            "Give the original model's Hugging Face id instead."
        )


def read_config(file: GgufFile) -> dict[str, Any]:
    prefix = file.architecture
    check_architecture(file.path.name, prefix)
    config = read_sizes(file)
    if "token_embd.weight" not in file.tensors or config["num_hidden_layers"] > len(file.tensors):
        raise ModelError(f"{file.path} lacks some of its tensors, so it is not a whole model. Download it again.")
    config |= {
        "model_type": _MODEL_TYPES[prefix],
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": file.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }
    config = for_family(file, config)
    refuse_unread(file)
    return config


def read_sizes(file: GgufFile) -> dict[str, Any]:
    """What the files of all models and heads have."""
    prefix = file.architecture
    config = {name: file.require(f"{prefix}.{key}") for name, key in _REQUIRED.items()}
    config |= {name: value for name, key in _OPTIONAL.items() if (value := file.get(f"{prefix}.{key}"))}
    config = {name: _for_all_layers(file, name, value) for name, value in config.items()}
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return config | {
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,  # Qwen2's other three need no flag
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
        "rope_parameters": _rope(file, config),
    }


def refuse_unread(file: GgufFile) -> None:
    """A setting of the architecture changes its arithmetic, so going without one would give other answers."""
    prefix = f"{file.architecture}."
    for key in file.unread_keys():
        setting = key.removeprefix(prefix)
        if setting != key and not _REDUNDANT.fullmatch(setting) and (file.get(key) or 0) != _NEUTRAL.get(setting, 0):
            raise unusable(file, key)


def _for_all_layers(file: GgufFile, name: str, value: Any) -> Any:
    """Some files list a size for each layer."""
    if not isinstance(value, list):
        return value
    sizes = [size for size in value if size]  # a layer without attention has no heads
    if len(set(sizes)) != 1 and not file.architecture.startswith("gemma4"):  # which reads its second sizes itself
        raise ModelError(
            f"The layers of {file.path.name} differ in {name}. Give the original's Hugging Face id instead."
        )
    return sizes[0]


def _rope(file: GgufFile, config: dict[str, Any]) -> dict[str, Any]:
    def setting(key: str, default: Any = None) -> Any:
        return file.get(f"{file.architecture}.rope.{key}", default)

    rope = {"rope_type": "default", "rope_theta": setting("freq_base", DEFAULT_ROPE_BASE)}
    if (rotated := setting("dimension_count", config["head_dim"])) != config["head_dim"]:
        rope["partial_rotary_factor"] = rotated / config["head_dim"]
    if sections := setting("dimension_sections"):
        rope["mrope_section"] = sections[:3]
    context = config["max_position_embeddings"]
    original = {"original_max_position_embeddings": setting("scaling.original_context_length", context)}
    kind = setting("scaling.type", "none")
    factor = setting("scaling.factor") or 1.0
    # Llama 3's and Phi-3's scaling come as a divisor for each frequency, which is what long rope takes.
    if divisors := [as_weight(n, file.tensors[n]).floats().tolist() for n in ROPE_TENSORS if n in file.tensors]:
        if factor != 1:
            raise unusable(file, f"{file.architecture}.rope.scaling.factor")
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
