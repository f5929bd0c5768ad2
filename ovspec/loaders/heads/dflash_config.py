"""A DFlash draft's `config.json`, in z-lab's or speculators' layout, as one description."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ovspec.architectures.dflash import BlockAttention, DFlashConfig
from ovspec.errors import ModelError
from ovspec.loaders.heads.eagle3_config import parse_head_config

_ARCHITECTURES = ("DFlashDraftModel", "DFlashSpeculator")
_DEFAULT_BLOCK_SIZE = 16
# An Eagle3 head may set these, and DFlash has no use for them.
_EAGLE_FLAGS = (
    "fc_norm",
    "norm_before_fc",
    "norm_before_residual",
    "norm_output",
    "use_last_layernorm",
    "eagle_config",
)


def parse_dflash_config(raw: Mapping[str, Any]) -> DFlashConfig:
    """Use every key of `raw`, or refuse it by name."""
    for architecture in raw.get("architectures") or ():
        if architecture not in _ARCHITECTURES:
            raise ModelError(f"The draft is a {architecture}, which is not supported. Use a plain DFlash draft.")
    try:
        return _parse(raw)
    except KeyError as error:
        raise ModelError(f"The draft's config.json has no {error}. Is this a DFlash checkpoint?") from None
    except ModelError:
        raise
    except (TypeError, ValueError) as error:
        raise ModelError(f"The draft's config.json has a value of the wrong kind: {error}.") from None


def _parse(raw: Mapping[str, Any]) -> DFlashConfig:
    keys = dict(raw)
    is_speculators = "transformer_layer_config" in keys
    keys |= dict(keys.pop("transformer_layer_config", None) or {}) | dict(keys.pop("dflash_config", None) or {})
    keys = {name: value for name, value in keys.items() if value is not None and name != "architectures"}
    if (kind := keys.pop("speculators_model_type", "dflash")) != "dflash":
        raise ModelError(f"The draft is of the kind {kind!r}, which is not supported. Use a plain DFlash draft.")
    for name in _EAGLE_FLAGS:
        if keys.pop(name, None):
            raise ModelError(f"The draft's config.json sets {name}, which ovspec does not implement for DFlash.")

    # z-lab counts the outputs of layers, and speculators their inputs.
    taps = [int(tap) + 1 for tap in keys.pop("target_layer_ids", ())]
    taps = [int(tap) for tap in keys.pop("aux_hidden_state_layer_ids", taps)]
    target_layers = keys.pop("num_target_layers", None)
    block_size = int(keys.pop("block_size", _DEFAULT_BLOCK_SIZE))
    mask_token_id = int(keys.pop("mask_token_id"))
    sample_from_anchor = bool(keys.pop("sample_from_anchor", False))
    keys.pop("max_anchors", None)  # only training reads it
    attention = _take_attention(keys, is_speculators)
    layer = replace(parse_head_config(keys), qk_norm=True)
    if block_size < 2 or not attention or not 0 <= mask_token_id < layer.vocab_size:
        raise ValueError("block_size, num_hidden_layers or mask_token_id is out of range")
    if layer.target_hidden_size != layer.hidden_size:
        raise ModelError("The draft's target_hidden_size differs from its own width, which ovspec does not implement.")
    stated_layers = None if target_layers is None else int(target_layers)
    return DFlashConfig(
        layer, attention, block_size, mask_token_id, sample_from_anchor, tuple(taps) or None, stated_layers
    )


def _take_attention(keys: dict[str, Any], is_speculators: bool) -> tuple[BlockAttention, ...]:
    """Both trainers make a sliding layer causal within the block, unless a flag of their own says otherwise."""
    count = int(keys.pop("num_hidden_layers"))
    window = keys.pop("sliding_window", None)
    window = window if keys.pop("use_sliding_window", True) else None
    kinds = keys.pop("layer_types", ["full_attention"] * count)
    if len(kinds) != count or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise ModelError(f"The draft sets layer_types={kinds!r}, which ovspec does not implement for {count} layers.")
    is_causal = keys.pop("is_causal", None)
    slides_causally = not keys.pop("sliding_window_non_causal", False) if is_causal is None else bool(is_causal)
    full = BlockAttention(is_causal=bool(is_causal))
    sliding = BlockAttention(window=window, is_causal=slides_causally, window_ends_at_anchor=is_speculators)
    return tuple(sliding if kind == "sliding_attention" and window else full for kind in kinds)
