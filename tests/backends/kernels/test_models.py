"""Converted models on the kernels: every family, every form of weights, and every kind of head."""

import shutil

import numpy as np
import openvino as ov
import pytest
import torch
from openvino import opset13 as ops

import ovspec
import support
import synthetic
from drafting import DraftSpy
from ovspec.backends.runner import SequenceInput
from ovspec.transforms import graph
from ovspec.transforms.reading import read_graph

pytestmark = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")

TEXT = np.random.default_rng(0).integers(3, support.VOCAB, 90).tolist()
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 96}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1 + i / 10 for i in range(48)], "long_factor": [4.0] * 48}
FAMILIES = {
    "llama 3": (
        "llama",
        {
            "head_dim": 64,
            "rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "yarn, biases": (
        "llama",
        {"rope_parameters": SCALED | {"rope_type": "yarn"}, "attention_bias": True, "mlp_bias": True},
    ),
    "linear, tied, odd sizes": (
        "llama",
        {
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
            "tie_word_embeddings": True,
            "hidden_size": 72,
            "intermediate_size": 101,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
        },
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
            "rope_parameters": SCALED | LONG_ROPE,
        },
    ),
    "phi3, half rotated": ("phi3", {"partial_rotary_factor": 0.5}),
}


def write_source(folder, kind, **changes):
    """With norms and biases that matter, and weights that symmetric int8 holds exactly."""
    model = support.reference_model(support.write_model(folder, kind, num_hidden_layers=2, **changes))
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.copy_((torch.rand(len(weight)) + (-0.5 if name.endswith("bias") else 0.5)).half())
        else:
            step = 2.0 ** -round(6 + np.log2(weight.shape[1]) / 2)
            weight.copy_(torch.randint(-127, 128, weight.shape) * step)
            weight[:, 0] = -128 * step
    model.save_pretrained(folder)
    return model


def logits_of(engine):
    runner = engine._core.runner
    cache = runner.open([], prompt_length=len(TEXT))
    assert runner.reserve(cache, len(TEXT))
    return runner.forward([SequenceInput(cache, TEXT, len(TEXT), wants_logits=True)])[0].logits.copy()


def errors_by_isa(bundle, wanted, monkeypatch):
    """Of the worst row, relative to the spread of its logits."""
    errors = {}
    for isa in synthetic.libraries():
        monkeypatch.setenv("OVSPEC_ISA", isa)
        engine = ovspec.Engine(bundle, kernels="ovspec", drafter="none")
        assert engine.description.endswith(f"ovspec kernels ({isa})")
        errors[isa] = ((logits_of(engine) - wanted).std(-1) / wanted.std(-1)).max()
    return errors


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(family, tmp_path, monkeypatch):
    kind, changes = FAMILIES[family]
    wanted = write_source(tmp_path / "source", kind, **changes)(torch.tensor([TEXT])).logits[0].numpy()
    bundle = ovspec.convert(tmp_path / "source", tmp_path / "bundle", weight_format="int8", sym=True)
    errors = errors_by_isa(bundle, wanted, monkeypatch)
    # AVX2 takes 16-bit inputs, which leaves little but the export's FP16 rope frequencies.
    assert max(errors.values()) < 0.07 and errors.get("avx2", 0) < 0.015


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("llama", {}, {"weight_format": "int8"}),
        ("llama", {"hidden_size": 128}, {"group_size": 128}),
        ("qwen3", {}, {"sym": True, "group_size": 32, "ratio": 0.45}),
        ("qwen2", {}, {"group_size": 16, "ratio": 0.8, "awq": True, "scale_estimation": True}),
        ("phi3", {}, {"group_size": 64, "awq": True}),
        ("llama", {"hidden_size": 96, "intermediate_size": 120}, {"group_size": 24}),
        ("mistral", {"intermediate_size": 101}, {"group_size": -1, "sym": True}),
    ],
    ids=str,
)
def test_each_form_of_weights_matches_openvino_on_their_floats(kind, changes, options, tmp_path, monkeypatch):
    write_source(tmp_path / "source", kind, **changes)
    bundle = ovspec.convert(tmp_path / "source", tmp_path / "bundle", **{"weight_format": "int4"} | options)
    # Decompressed first, since OpenVINO's CPU plugin is itself off where int4 rows have an odd length.
    model, floats = read_graph(bundle / "target"), shutil.copytree(bundle / "target", tmp_path / "floats")
    for node in graph.nodes_of(model, "MatMul"):
        if graph.is_projection(node.output(0)):
            graph.rewire(node.input(1), lambda weight: ops.constant(graph.read_weight(weight)))
    ov.save_model(model, floats / "openvino_model.xml", compress_to_fp16=False)
    wanted = logits_of(ovspec.Engine(floats, exact=True, drafter="none"))
    assert max(errors_by_isa(bundle, wanted, monkeypatch).values()) < 0.07


def norms(*names, width=support.WIDTH):
    random = torch.Generator().manual_seed(1)
    return {f"{name}.weight": torch.rand(width, generator=random) + 0.5 for name in names}


HEADS = {
    "standard": ({}, {}),
    "a norm before fc": ({"norm_before_fc": True, "norm_before_residual": True}, norms("input_norm", width=192)),
    "a norm on each tap": ({"fc_norm": True, "norm_output": True}, norms("fc_norm.0", "fc_norm.1", "fc_norm.2")),
    "head norms, a window": (
        {"sliding_window": 9},
        norms("midlayer.self_attn.q_norm", "midlayer.self_attn.k_norm", width=16),
    ),
}


@pytest.mark.parametrize("layout", HEADS)
def test_a_heads_drafts_match_a_plain_forward_after_rejections(layout, tmp_path):
    flags, extra = HEADS[layout]
    tensors = support.head_tensors() | extra
    tensors["midlayer.self_attn.o_proj.weight"] /= 5
    reference = write_source(tmp_path / "source", "llama")
    config = support.head_config(**flags)
    if "norm_output" in flags:  # only in the speculators layout does it name the state that is fed back
        layer = support.head_config()
        config = {"speculators_model_type": "eagle3", "draft_vocab_size": layer.pop("draft_vocab_size")}
        config |= {"transformer_layer_config": layer} | flags
    head = support.write_head(tmp_path / "head", config, tensors)
    options = {"eagle3": head, "hidden_layers": [0, 1, 2], "weight_format": "int8", "sym": True}
    bundle = ovspec.convert(tmp_path / "source", tmp_path / "bundle", **options)
    mixes = [{}, {"draft_ov_config": {"INFERENCE_PRECISION_HINT": "f32"}}, {"emulate_npu": True, "draft_device": "CPU"}]
    for mix in mixes if layout == "standard" else mixes[:1]:
        engine = ovspec.Engine(bundle, drafter="eagle3", draft_tokens=3, **mix)
        assert "ovspec kernels" in engine.description and ("the draft on" in engine.description) == bool(mix)
        assert DraftSpy(engine, TEXT[:40], 12).largest_error(reference, tensors, (0, 1, 2), **flags) < 0.25
