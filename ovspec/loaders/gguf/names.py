"""GGUF's names for tensors, and transformers'. One with no ending here keeps its own, `.weight` or `.bias`."""

import re

_TENSOR = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<role>.+?)(?P<ending>\.weight|\.bias|\.scale)?")
_WHOLE = "!"  # ends a name that takes no ending


def _experts(module: str) -> dict[str, str]:
    return {f"ffn_{part}_exps": f"{module}.{part}_proj" for part in ("gate", "up", "gate_up", "down")}


_NAMES = _experts("mlp.experts") | {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale": "layer_scalar!",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale!",
    "ffn_down_exps.scale": "router.per_expert_scale!",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_LFM2 = _experts("feed_forward.experts") | {
    "token_embd_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b": "feed_forward.expert_bias!",
}
_QWEN35 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "attn_qkv_gate": "linear_attn.in_proj_qkv+z",
    "ssm_beta_alpha": "linear_attn.in_proj_b+a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log!",
    "ssm_dt": "linear_attn.dt_bias!",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_NAMES_OF_FAMILY = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "gemma4": _GEMMA | _GEMMA4 | _experts("experts"),
    "gemma4-assistant": _GEMMA | _GEMMA4 | {f"nextn.{name}": name for name in ("pre_projection", "post_projection")},
    "eagle3": {"fc": "fc", "enc.output_norm": "input_norm", "attn_norm_2": "hidden_norm"},
    "dflash": {"fc": "fc", "enc.output_norm": "hidden_norm"},
    "gpt-oss": {"attn_sinks": "self_attn.sinks!", "ffn_gate_inp": "mlp.router"},
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
}


def transformers_name(stored_name: str, architecture: str, layer_count: int) -> str | None:
    """None if the architecture has no such tensor. The layers after the last are an MTP head's."""
    parts = _TENSOR.fullmatch(stored_name)
    if parts is None:
        return None
    ending = parts["ending"] or ""
    names = _NAMES | _NAMES_OF_FAMILY.get(architecture, {})
    module = names.get(parts["role"] + ending) or names.get(parts["role"])
    if module is None:
        return None
    name = module.removesuffix(_WHOLE) if module.endswith(_WHOLE) else module + ending
    if parts["layer"] is None or name.startswith("mtp."):
        return name
    layer = int(parts["layer"])
    return f"model.layers.{layer}.{name}" if layer < layer_count else f"mtp.layers.{layer - layer_count}.{name}"
