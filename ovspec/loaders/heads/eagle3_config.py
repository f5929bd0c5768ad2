"""An Eagle3 head's `config.json`, in any trainer's layout, as one description."""

from collections.abc import Mapping
from typing import Any

from ovspec.architectures.config import NotBuiltError
from ovspec.architectures.eagle3 import HeadConfig
from ovspec.architectures.rope import gather_rope
from ovspec.errors import ModelError

_ARCHITECTURES = frozenset(
    {"LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Speculator", "Eagle3DraftModel"}
)
_TAPS = "eagle_aux_hidden_state_layer_ids"

# Flags for variants that this head does not implement, with the values that it does.
_FIXED: dict[str, tuple[Any, ...]] = {
    "num_hidden_layers": (1,),
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "use_aux_hidden_state": (True,),
    "use_input_layernorm_in_first_layer": (True,),
    "parallel_draft_step": (1,),
    "eagle_decoder_type": ("llama",),
    "speculators_model_type": ("eagle3",),
}

# Keys that say nothing about the arithmetic, most of which transformers writes into any config.
# The stored lm_head is used whatever the tying flag says.
_INERT = frozenset(
    """
    architectures model_type auto_map transformers_version speculators_version speculators_config torch_dtype dtype
    bos_token_id eos_token_id pad_token_id initializer_range attention_dropout use_cache pretraining_tp
    tie_word_embeddings max_window_layers has_no_defaults_at_init embed_requires_grad has_lm_head next_layer_regular
    parallel_draft_heads_num_layers target_model_type modal_type return_dict output_hidden_states output_attentions
    is_llama_config is_decoder export_model_type attn_implementation gradient_checkpointing producer ovspec
    id2label label2id num_labels problem_type finetuning_task task_specific_params prefix tokenizer_class name_or_path
    chunk_size_feed_forward tie_encoder_decoder torchscript use_bfloat16 tf_legacy_loss pruned_heads sep_token_id
    decoder_start_token_id forced_bos_token_id forced_eos_token_id unk_token_id image_token_id video_token_id
    vision_start_token_id vision_end_token_id vision_token_id max_length min_length do_sample early_stopping num_beams
    num_beam_groups diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids num_return_sequences output_scores
    return_dict_in_generate remove_invalid_values exponential_decay_length_penalty suppress_tokens
    begin_suppress_tokens cache_implementation unsloth_fixed unsloth_version base_model base_model_name_or_path
    transformers.js_config
    """.split()  # noqa: SIM905
)


def parse_head_config(raw: Mapping[str, Any]) -> HeadConfig:
    """Use every key of `raw`, or refuse it by name."""
    for architecture in raw.get("architectures") or ():
        if architecture not in _ARCHITECTURES:
            raise ModelError(f"The head is a {architecture}, which is not supported. Use a Llama-style Eagle3 head.")
    try:
        return _parse(raw)
    except KeyError as error:
        raise ModelError(f"The head's config.json has no {error}. Is it the right kind of checkpoint?") from None
    except ModelError:
        raise
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"The head's config.json has a value of the wrong kind: {error}.") from None


def _parse(raw: Mapping[str, Any]) -> HeadConfig:
    keys = dict(raw)
    speculators = "speculators_model_type" in keys or "transformer_layer_config" in keys
    eagle_config = dict(keys.pop("eagle_config", None) or {})
    outputs_tapped = eagle_config.pop(_TAPS, None) or keys.pop("aux_hidden_states_layer_ids", None)
    keys |= dict(keys.pop("transformer_layer_config", None) or {}) | eagle_config
    keys = {name: value for name, value in keys.items() if value is not None}
    if listed := keys.pop(_TAPS, None):
        outputs_tapped = outputs_tapped or [int(tap) - speculators for tap in listed]

    hidden_size, heads, vocab_size = (int(keys.pop(k)) for k in ("hidden_size", "num_attention_heads", "vocab_size"))
    # The same key names the state that is fed back in speculators, and the last norm in SpecForge.
    norm_output = bool(keys.pop("norm_output", not speculators))
    config = HeadConfig(
        hidden_size=hidden_size,
        target_hidden_size=int(keys.pop("target_hidden_size", hidden_size)),
        intermediate_size=int(keys.pop("intermediate_size")),
        heads=heads,
        kv_heads=int(keys.pop("num_key_value_heads", heads)),
        head_dim=int(keys.pop("head_dim", hidden_size // heads)),
        vocab_size=vocab_size,
        draft_vocab_size=int(keys.pop("draft_vocab_size", vocab_size)),
        rms_norm_eps=float(keys.pop("rms_norm_eps", 1e-6)),
        rope=gather_rope(keys),
        max_positions=int(keys.pop("max_position_embeddings", 2048)),
        taps=tuple(int(tap) + 1 for tap in outputs_tapped) if outputs_tapped else None,
        window=_take_window(keys),
        attention_bias=bool(keys.pop("attention_bias", False)),
        mlp_bias=bool(keys.pop("mlp_bias", False)),
        norm_before_fc=bool(keys.pop("norm_before_fc", False)),
        fc_norm=bool(keys.pop("fc_norm", False)),
        norm_before_residual=bool(keys.pop("norm_before_residual", False)),
        final_norm=bool(keys.pop("use_last_layernorm", True)) and (speculators or norm_output),
        feed_normed_state=speculators and norm_output,
        rope_is_known="ovspec" in keys,
    )
    _check_rope(config)
    _refuse_unused(keys)
    return config


def _take_window(keys: dict[str, Any]) -> int | None:
    window = keys.pop("sliding_window", None)
    is_on = keys.pop("use_sliding_window", True)
    layer_types = keys.pop("layer_types", ["sliding_attention"])
    if layer_types not in (["full_attention"], ["sliding_attention"]):
        raise ModelError(f"The head sets layer_types={layer_types!r}, and only one attention layer is supported.")
    if not (window and is_on) or layer_types == ["full_attention"]:
        return None
    if not 0 < int(window) < 2**31:
        raise ValueError(f"sliding_window is {window}")
    return int(window)


def _check_rope(config: HeadConfig) -> None:
    _refuse_unused({name: value for name, value in config.rope.items() if name in _FIXED})
    if any(isinstance(value, Mapping) for value in config.rope.values()):
        raise ModelError("The head has rope settings for each kind of layer, which is not supported. Use another head.")
    try:
        _ = config.layer
    except NotBuiltError as error:
        raise ModelError(f"The head is not supported, since {error}. Use another head.") from None
    except ModelError as error:
        raise ModelError(str(error).replace("The model's", "The head's")) from None


def _refuse_unused(keys: Mapping[str, Any]) -> None:
    for name, value in keys.items():
        if name in _FIXED:
            if value not in _FIXED[name]:
                raise ModelError(
                    f"The head sets {name}={value!r}, and only {_FIXED[name][0]!r} is supported. Use another head."
                )
        elif value and name not in _INERT and not name.startswith("_"):
            raise ModelError(
                f"The head's config.json sets {name}={value!r}, which ovspec does not implement. "
                "If it has no effect on the head's arithmetic, remove it from that file."
            )


def to_json(config: HeadConfig) -> dict[str, Any]:
    """The standard layout, or speculators' where only that has a name for one of the flags."""
    rope = dict(config.rope)
    layer = {
        "model_type": "qwen3" if config.qk_norm else "llama",
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "rms_norm_eps": config.rms_norm_eps,
        "rope_theta": rope.pop("rope_theta"),
        "max_position_embeddings": config.max_positions,
        "vocab_size": config.vocab_size,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        "tie_word_embeddings": False,
    } | ({} if rope["rope_type"] == "default" else {"rope_scaling": rope})
    if config.window:
        layer |= {"sliding_window": config.window, "layer_types": ["sliding_attention"]}
        layer |= {"use_sliding_window": True} if config.qk_norm else {}
    top: dict[str, Any] = {"draft_vocab_size": config.draft_vocab_size, "torch_dtype": "float16"}
    if config.target_hidden_size != config.hidden_size:
        top["target_hidden_size"] = config.target_hidden_size
    top |= {name: True for name in ("fc_norm", "norm_before_fc", "norm_before_residual") if getattr(config, name)}
    if config.norm_before_fc or config.norm_before_residual or config.feed_normed_state:
        if not config.final_norm:
            top["use_last_layernorm"] = False
        return top | {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "transformer_layer_config": layer,
            "norm_before_residual": config.norm_before_residual,
            "norm_output": config.feed_normed_state,
            _TAPS: config.taps and list(config.taps),
        }
    if not config.final_norm:
        top["norm_output"] = False
    if config.taps:
        top["eagle_config"] = {_TAPS: [tap - 1 for tap in config.taps]}
    return {"architectures": ["LlamaForCausalLMEagle3"]} | layer | top
