"""Writes a Hugging Face model as a GGUF file, in the layout that llama.cpp's converter gives it."""

import json

import gguf
import numpy as np
from safetensors.torch import load_file

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def write_gguf(
    source, path, quantisation="F32", pre="gpt-2", edit=lambda tensors: None, settings=lambda writer: None, part_size=0
):
    """With a `part_size`, it is split into files of so many tensors."""
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=part_size)
    _add_sizes(writer, config)
    settings(writer)
    _add_tokenizer(writer, source, config, pre)
    tensors = _tensors(source, config, architecture)
    edit(tensors)
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[quantisation if values.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _rope(config):
    rope = config.get("rope_parameters") or {"rope_theta": config["rope_theta"]}
    return rope.get("full_attention", rope)


def _head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _add_sizes(writer, config):
    for key, add in {
        "num_hidden_layers": writer.add_block_count,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": lambda count: writer.add_head_count_kv([count] * config["num_hidden_layers"]),
        "max_position_embeddings": writer.add_context_length,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "head_dim": writer.add_key_length,
        "sliding_window": writer.add_sliding_window,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "attention_multiplier": writer.add_attention_scale,
        "logits_scaling": writer.add_logit_scale,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
    }.items():
        if config.get(key):
            add(config[key])
    if "sliding_attention" not in config.get("layer_types", ["sliding_attention"]):
        writer.kv_data[0].pop(f"{writer.arch}.attention.sliding_window", None)
    if "no_rope_layers" in config:
        writer.add_array("smollm3.attention.rope_pattern", [bool(flag) for flag in config["no_rope_layers"]])
    _add_rope(writer, config)


def _add_rope(writer, config):
    rope = _rope(config)
    kind = rope.get("rope_type")
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    writer.add_rope_dimension_count(int(_head_size(config) * rope.get("partial_rotary_factor", 1)))
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind == "longrope":
        growth = np.log(rope["factor"]) / np.log(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_attn_factors(np.sqrt(1 + growth))
    if "beta_fast" in rope:
        writer.add_rope_scaling_yarn_attn_factor(rope["attention_factor"])
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])


def _add_tokenizer(writer, source, config, pre):
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    added = {token["id"]: token for token in tokenizer["added_tokens"]}
    names = {i: name for name, i in tokenizer["model"]["vocab"].items()} | {i: t["content"] for i, t in added.items()}
    kinds = {i: gguf.TokenType.CONTROL if t["special"] else gguf.TokenType.USER_DEFINED for i, t in added.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([names.get(i, f"[PAD{i}]") for i in range(config["vocab_size"])])
    writer.add_token_types([kinds.get(i, gguf.TokenType.NORMAL) for i in range(config["vocab_size"])])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)


def _tensors(source, config, architecture):
    member = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(member, config["num_hidden_layers"])
    tensors = {}
    for name, tensor in sorted(load_file(source / "model.safetensors").items()):
        values = tensor.float().numpy()
        if architecture in ("llama", "granite", "smollm3") and name.split(".")[-2] in ("q_proj", "k_proj"):
            halves = values.reshape(-1, 2, _head_size(config) // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        tensors[name] = values
    tensors = {names.get_name(name, (".weight", ".bias")): values for name, values in tensors.items()}
    if _rope(config).get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(config)
    if _rope(config).get("rope_type") == "longrope":
        for length in ("long", "short"):
            tensors[f"rope_factors_{length}.weight"] = np.float32(_rope(config)[f"{length}_factor"])
    return tensors


def _llama3_divisors(config):
    rope, size = _rope(config), _head_size(config)
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    blend = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return (1 / ((1 - blend) / rope["factor"] + blend)).astype(np.float32)
