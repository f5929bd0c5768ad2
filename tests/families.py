"""A tiny random checkpoint of each model family."""

import shutil

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

import block_drafts
import recorded
import support
from ovspec.architectures.registry import build_model
from ovspec.bundles.origin import Origin
from ovspec.bundles.sources import Source
from ovspec.graph.reference import Reference, Rows

WINDOW = 24
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 3}
_GEMMA = _ALTERNATING | {"head_dim": 32, "query_pre_attn_scalar": 24, "tie_word_embeddings": True}
_QWEN3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TEXT_MODELS = {
    "qwen3_moe": _EXPERTS | {"head_dim": 16},
    "gpt_oss": _ALTERNATING
    | {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    },
    "smollm3": {"no_rope_layer_interval": 3},
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 0.5,
    },
    "gemma3_text": _GEMMA,
    "lfm2": {"layer_types": ["conv", "conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False},
}
_VISION = {"hidden_size": 32, "intermediate_size": 32}
VISION_MODELS = {
    "gemma3": {
        "text_config": _GEMMA,
        "vision_config": _VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
        "image_token_index": support.VOCAB - 1,
    },
    "qwen3_5": {
        "text_config": _QWEN3_5,
        "vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": support.WIDTH},
    },
}
HYBRID = ("lfm2", "qwen3_5")
ALL = (*TEXT_MODELS, *VISION_MODELS)

_SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 96}
_LLAMA3_ROPE = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1 + i / 10 for i in range(48)], "long_factor": [4.0] * 48}
_ODD_SIZES = {"hidden_size": 72, "intermediate_size": 101, "num_attention_heads": 3, "num_key_value_heads": 1}
_TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
# Two layers of each architecture that ovspec builds, with every setting that changes its maths in one of them.
VARIANTS = {
    "llama 3": ("llama", {"head_dim": 64, "rope_parameters": _LLAMA3_ROPE}),
    "yarn, biases": (
        "llama",
        {"rope_parameters": _SCALED | {"rope_type": "yarn"}, "attention_bias": True, "mlp_bias": True},
    ),
    "linear, tied, odd sizes": (
        "llama",
        _ODD_SIZES
        | {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}, "tie_word_embeddings": True},
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "mistral": ("mistral", {}),
    "phi3": (
        "phi3",
        {
            "hidden_size": 192,
            "num_attention_heads": 2,
            "original_max_position_embeddings": 96,
            "rope_parameters": _SCALED | _LONG_ROPE,
        },
    ),
    "phi3, half rotated": ("phi3", {"partial_rotary_factor": 0.5}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite": ("granite", TEXT_MODELS["granite"]),
    "gemma2": ("gemma2", _GEMMA | _TWO_KINDS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | _TWO_KINDS | {"final_logit_softcapping": 3.0}),
    "qwen3, experts in one layer": ("qwen3_moe", TEXT_MODELS["qwen3_moe"] | {"mlp_only_layers": [0]}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 40}),
    "granite, experts": ("granitemoe", TEXT_MODELS["granite"] | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    "gpt-oss": ("gpt_oss", TEXT_MODELS["gpt_oss"] | _TWO_KINDS | {"initializer_range": 0.3}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_multiple_of": 32}),
    "lfm2, experts": (
        "lfm2_moe",
        _EXPERTS | {"layer_types": ["full_attention", "conv"], "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    ),
    "qwen3.5": ("qwen3_5_text", _QWEN3_5 | {"layer_types": ["linear_attention", "full_attention"]}),
    "qwen3.5, experts, odd sizes": (
        "qwen3_5_moe_text",
        _QWEN3_5
        | _EXPERTS
        | {"layer_types": ["full_attention", "linear_attention"], "shared_expert_intermediate_size": 48}
        | {"linear_key_head_dim": 12, "linear_value_head_dim": 40, "linear_num_key_heads": 4},
    ),
}


# These come from `recorded`, since transformers is too old for them here.
RECORDED = {"gemma4": "gemma4_text", "gemma4-experts": "gemma4_text"}
BUILT = (*VARIANTS, *RECORDED)


def write_variant(folder, variant, **more):
    """With norms and biases that matter."""
    if variant not in VARIANTS:
        support.write_tokenizer(recorded.write_checkpoint(folder, variant), thinking=False)
        return folder
    kind, changes = VARIANTS[variant]
    support.write_model(folder, kind, num_hidden_layers=2, **changes | more)
    vary_norms(folder / "model.safetensors")
    return folder


def write_pair(folder, kind):
    """A target, and a random head of that kind for it."""
    if kind == "assistant":
        return write_variant(folder / "target", "gemma4"), write_variant(folder / "head", "gemma4-assistant")
    own = (block_drafts.zlab_config(), block_drafts.dflash_tensors()) if kind == "dflash" else ()
    return support.write_model(folder / "target"), support.write_head(folder / "head", *own)


def eager_model(folder):
    """Plain attention leaves nothing out."""
    model = support.reference_model(folder)
    model.set_attn_implementation("eager")
    return model


def built(folder):
    """Its checkpoint, as its architecture reads it."""
    return Origin(Source.find(folder)).checkpoint()


def short_logits(path):
    """Of a checkpoint of any format, and then of its MTP head if it has one, for a text of low ids."""
    origin = Origin(Source.find(path))
    rows = Rows.of_texts([[index * 7 % 32 for index in range(WINDOW + 8)]])
    checkpoint = origin.checkpoint()
    model = build_model(checkpoint.config, checkpoint.tensors)
    logits, normed = Reference(model).run(rows, [model.logits, model.normed])
    if stored := origin.mtp_head():
        head = build_model(stored.config, stored.tensors)
        borrowed = {"embedding": model.embedding, "lm_head": model.lm_head.weight}
        logits = np.vstack([logits, *Reference(head, borrowed).run(rows, [head.logits], {head.head.features: normed})])
    return logits[3::4]


def write_family(folder, kind):
    if kind in TEXT_MODELS:
        support.write_model(folder, kind, **TEXT_MODELS[kind])
    else:
        settings = VISION_MODELS[kind]
        config = transformers.AutoConfig.for_model(
            kind, **settings | {"text_config": support.SIZES | settings["text_config"], "initializer_range": 0.15}
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        model.generation_config.eos_token_id = [support.EOS, support.OTHER_EOS]
        model.save_pretrained(folder)
        support.write_tokenizer(folder, thinking=False)
    vary_norms(folder / "model.safetensors")
    return folder


def vary_norms(file):
    """They start as all ones or all zeros, which would hide a norm that is misread."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if "norm" in name or name.endswith(("sinks", "bias")):
            tensor += 0.2 * torch.randn_like(tensor)
    save_file(tensors, file, {"format": "pt"})


def reference(folder, kind):
    if kind in TEXT_MODELS:
        return support.reference_model(folder)
    loader = transformers.AutoModelForImageTextToText
    return loader.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


def export_with_optimum(source, output, task, **options):
    """As `optimum-cli export openvino` would, with nothing of ovspec's in between."""
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    main_export(
        str(source), output, task=task, library_name="transformers", ov_config=OVConfig(dtype="fp32"), **options
    )
    for file in source.glob("tokenizer*"):
        shutil.copy(file, output)
    return output
