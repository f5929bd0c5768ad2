"""An Eagle3 head's `config.json`, in any trainer's layout, as one description."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ovspec.errors import ModelError

_ARCHITECTURES = frozenset(
    {"LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Speculator", "Eagle3DraftModel"}
)
# With each, the settings that it cannot do without.
_ROPE_TYPES = {
    "default": (),
    "mrope": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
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

# Keys that say nothing about the arithmetic. The stored lm_head is used whatever the tying flag says.
_INERT = frozenset(
    """
    architectures model_type auto_map transformers_version speculators_version speculators_config torch_dtype dtype
    bos_token_id eos_token_id pad_token_id initializer_range attention_dropout use_cache pretraining_tp
    tie_word_embeddings max_window_layers has_no_defaults_at_init embed_requires_grad has_lm_head next_layer_regular
    parallel_draft_heads_num_layers target_model_type modal_type return_dict output_hidden_states output_attentions
    is_llama_config is_decoder export_model_type attn_implementation gradient_checkpointing producer ovspec
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class HeadConfig:
    hidden_size: int
    target_hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    draft_vocab_size: int
    rms_norm_eps: float = 1e-6
    rope: Mapping[str, Any] = field(default_factory=lambda: {"rope_type": "default", "rope_theta": 10000.0})
    max_positions: int = 2048
    taps: tuple[int, ...] | None = None  # inputs of these layers; None leaves the choice to the default
    window: int | None = None  # the positions that a row sees, its own included
    attention_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    final_norm: bool = True
    feed_normed_state: bool = False
    rope_is_known: bool = False  # other trainers are known to have ignored the base in their own config

    @property
    def tap_count(self) -> int:
        return len(self.taps) if self.taps else 3

    def to_json(self) -> dict[str, Any]:
        """The standard layout, or speculators' where only that has a name for one of the flags."""
        rope = dict(self.rope)
        layer = {
            "model_type": "qwen3" if self.qk_norm else "llama",
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "num_hidden_layers": 1,
            "hidden_act": "silu",
            "rms_norm_eps": self.rms_norm_eps,
            "rope_theta": rope.pop("rope_theta"),
            "max_position_embeddings": self.max_positions,
            "vocab_size": self.vocab_size,
            "attention_bias": self.attention_bias,
            "mlp_bias": self.mlp_bias,
            "tie_word_embeddings": False,
        } | ({} if rope["rope_type"] == "default" else {"rope_scaling": rope})
        if self.window:
            layer |= {"sliding_window": self.window, "layer_types": ["sliding_attention"]}
            layer |= {"use_sliding_window": True} if self.qk_norm else {}
        top: dict[str, Any] = {"draft_vocab_size": self.draft_vocab_size, "torch_dtype": "float16"}
        if self.target_hidden_size != self.hidden_size:
            top["target_hidden_size"] = self.target_hidden_size
        top |= {name: True for name in ("fc_norm", "norm_before_fc", "norm_before_residual") if getattr(self, name)}
        if self.norm_before_fc or self.norm_before_residual or self.feed_normed_state:
            if not self.final_norm:
                top["use_last_layernorm"] = False
            return top | {
                "architectures": ["Eagle3DraftModel"],
                "speculators_model_type": "eagle3",
                "transformer_layer_config": layer,
                "norm_before_residual": self.norm_before_residual,
                "norm_output": self.feed_normed_state,
                _TAPS: self.taps and list(self.taps),
            }
        if not self.final_norm:
            top["norm_output"] = False
        if self.taps:
            top["eagle_config"] = {_TAPS: [tap - 1 for tap in self.taps]}
        return {"architectures": ["LlamaForCausalLMEagle3"]} | layer | top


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
        rope=take_rope(keys),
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
    _check_rope(config.rope)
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


def take_rope(keys: dict[str, Any]) -> dict[str, Any]:
    """Remove the rope settings from a config, old style or new, and return them in the new style."""
    rope = {"rope_theta": keys.pop("rope_theta", 10000.0)}
    rope |= keys.pop("rope_scaling", None) or {}
    rope |= keys.pop("rope_parameters", None) or {}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if not 1 < float(rope["rope_theta"]) < math.inf:
        raise ValueError(f"rope_theta is {rope['rope_theta']}")
    return rope | {"rope_theta": float(rope["rope_theta"])}


def _check_rope(rope: Mapping[str, Any]) -> None:
    kind = rope["rope_type"]
    if kind not in _ROPE_TYPES:
        raise ModelError(f"The head's rope scaling {kind!r} is not supported. Use another head.")
    if missing := [name for name in _ROPE_TYPES[kind] if name not in rope]:
        raise ModelError(f"The head's rope scaling {kind!r} has no {missing[0]}. Add it to the head's config.json.")
    if any(isinstance(value, Mapping) for value in rope.values()):
        raise ModelError("The head has rope settings for each kind of layer, which is not supported. Use another head.")
    _refuse_unused({name: value for name, value in rope.items() if name in _FIXED})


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
