"""What llama.cpp knows of a GGUF file from its architecture's name, and the keys that only one family has."""

from collections.abc import Callable
from typing import Any

from ovspec.errors import ModelError
from ovspec.loaders.gguf.file import GgufFile

DEFAULT_ROPE_BASE = 10000.0

_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # the one size that scales its queries by another width than a head's
_GEMMA_WINDOW_PERIOD = {"gemma2": 2, "gemma3": 6}  # the last layer of each period sees everything
_SIGMOID_GATING = 2
_NEVER_TURNS = 1e20  # a divisor of a frequency that is beyond this

Config = dict[str, Any]


def for_family(file: GgufFile, config: Config) -> Config:
    """From the keys that all families have. A key that a family's function sets to `...` is dropped."""
    own = _FAMILIES[file.architecture](file, config) if file.architecture in _FAMILIES else {}
    return {key: value for key, value in (config | own).items() if value is not ...}


def unusable(file: GgufFile, key: str) -> ModelError:
    return ModelError(
        f"{file.path.name} sets {key}, which ovspec does not know how to use. "
        "Give the original model's Hugging Face id instead."
    )


def _key(file: GgufFile, key: str, default: Any = None) -> Any:
    return file.get(f"{file.architecture}.{key}", default)


def _llama(file: GgufFile, config: Config) -> Config:
    if "num_experts" in config:
        return {"model_type": "mixtral"}
    return {"model_type": "mistral"} if "sliding_window" in config else {}  # Llama itself has none


def _phi3(file: GgufFile, config: Config) -> Config:
    rope = config["rope_parameters"]
    context = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
    rotated_share = rope.get("partial_rotary_factor", 1.0)  # optimum-intel looks for it at the top
    return {"original_max_position_embeddings": context, "partial_rotary_factor": rotated_share}


def _smollm3(file: GgufFile, config: Config) -> Config:
    has_rope = _key(file, "attention.rope_pattern")
    return {"no_rope_layers": [int(flag) for flag in has_rope]} if has_rope else {}


def _granite(file: GgufFile, config: Config) -> Config:
    if _key(file, "rope.scaling.finetuned") is False:  # its switch for having no rope at all
        raise unusable(file, f"{file.architecture}.rope.scaling.finetuned")
    # Granite 4's dense models keep their one MLP as a shared expert.
    shared_width = file.get("granite.expert_shared_feed_forward_length")
    return {"intermediate_size": shared_width} if shared_width else {}


def _gpt_oss(file: GgufFile, config: Config) -> Config:
    layers = ["full_attention" if layer % 2 else "sliding_attention" for layer in range(config["num_hidden_layers"])]
    rope = {"truncate": False} | config["rope_parameters"]  # the first files have no key for that
    return {"moe_intermediate_size": ..., "layer_types": layers, "rope_parameters": rope}


def _lfm2(file: GgufFile, config: Config) -> Config:
    own = {
        "layer_types": ["full_attention" if heads else "conv" for heads in _key(file, "attention.head_count_kv")],
        "conv_L_cache": _key(file, "shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": config["rms_norm_eps"],
        "rms_norm_eps": ...,
    }
    if "num_experts" not in config:
        return own
    if _key(file, "expert_gating_func") != _SIGMOID_GATING:
        raise unusable(file, "lfm2moe.expert_gating_func")
    return own | {
        "num_dense_layers": _key(file, "leading_dense_block_count", 0),
        "routed_scaling_factor": _key(file, "expert_weights_scale") or 1.0,
    }


def _qwen35(file: GgufFile, config: Config) -> Config:
    mtp_layers = _key(file, "nextn_predict_layers", 0)
    layers = config["num_hidden_layers"] - mtp_layers
    interval = _key(file, "full_attention_interval", 4)
    is_recurrent = _key(file, "attention.recurrent_layers") or [(layer + 1) % interval for layer in range(layers)]
    value_heads = _key(file, "ssm.time_step_rank")
    own = {
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": mtp_layers,
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in is_recurrent[:layers]],
        "linear_conv_kernel_dim": _key(file, "ssm.conv_kernel"),
        "linear_key_head_dim": _key(file, "ssm.state_size"),
        "linear_num_key_heads": _key(file, "ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": _key(file, "ssm.inner_size") // value_heads,
        "linear_cycles_key_heads": value_heads != _key(file, "ssm.group_count"),
        "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0),
    }
    shared_width = _key(file, "expert_shared_feed_forward_length")
    return own | ({"shared_expert_intermediate_size": shared_width} if shared_width else {})


def _gemma(file: GgufFile, config: Config) -> Config:
    architecture = file.architecture
    layers = config["num_hidden_layers"]
    is_27b = layers == _GEMMA_27B_LAYERS[architecture]
    query_width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    slides = _key(file, "attention.sliding_window_pattern", _GEMMA_WINDOW_PERIOD[architecture])
    if isinstance(slides, int):
        slides = [slides == 0 or (layer + 1) % slides for layer in range(layers)]
    own = _gemma_shared(file, config, slides) | {"query_pre_attn_scalar": query_width}
    if architecture == "gemma2":
        return own | {"attn_logit_softcapping": _key(file, "attn_logit_softcapping") or None}
    return own | _gemma_ropes(file, config["rope_parameters"])


def _gemma4(file: GgufFile, config: Config) -> Config:
    slides = _key(file, "attention.sliding_window_pattern")
    first_wide = slides.index(False)
    kv_heads = _key(file, "attention.head_count_kv")
    widths = _key(file, "feed_forward_length")
    head_size = _key(file, "attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if _key(file, key, head_size) != head_size:
            raise unusable(file, f"gemma4.{key}")

    # The pairs that stay where they are have a huge divisor.
    divisors = config["rope_parameters"]["short_factor"]
    turning_share = sum(divisor < _NEVER_TURNS for divisor in divisors) / len(divisors)
    theta = config["rope_parameters"]["rope_theta"]
    rope = {"rope_type": "proportional", "partial_rotary_factor": turning_share, "rope_theta": theta}
    own = {
        "head_dim": head_size,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": kv_heads[first_wide] if isinstance(kv_heads, list) else None,
        "attention_k_eq_v": f"blk.{first_wide}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": _key(file, "attention.shared_kv_layers", 0),
        "use_double_wide_mlp": isinstance(widths, list) and widths[-1] > widths[0],
        "hidden_size_per_layer_input": _key(file, "embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": "num_experts" in config,
        "top_k_experts": config.get("num_experts_per_tok"),
        "num_experts_per_tok": ...,
    }
    return own | _gemma_shared(file, config, slides) | _gemma_ropes(file, rope)


def _gemma_shared(file: GgufFile, config: Config, slides: list[bool]) -> Config:
    has_window = "sliding_window" in config
    return {
        "final_logit_softcapping": _key(file, "final_logit_softcapping") or None,
        "layer_types": ["sliding_attention" if has_window and flag else "full_attention" for flag in slides],
    }


def _gemma_ropes(file: GgufFile, full: Config) -> Config:
    sliding = {"rope_type": "default", "rope_theta": _key(file, "rope.freq_base_swa", DEFAULT_ROPE_BASE)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


_FAMILIES: dict[str, Callable[[GgufFile, Config], Config]] = {
    "gemma2": _gemma,
    "gemma3": _gemma,
    "gemma4": _gemma4,
    "gemma4-assistant": _gemma4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "llama": _llama,
    "phi3": _phi3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "qwen3moe": lambda file, config: {"norm_topk_prob": True},
    "qwen3vlmoe": lambda file, config: {"norm_topk_prob": True},
    "smollm3": _smollm3,
}
