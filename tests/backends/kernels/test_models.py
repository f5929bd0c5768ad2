"""Models on the kernels: every architecture, every form of weights, and every kind of head."""

import shutil

import numpy as np
import openvino as ov
import pytest
import torch
from openvino import opset13 as ops

import families
import ovspec
import support
import synthetic
from drafting import DraftSpy
from ovspec.architectures.registry import build_decoder
from ovspec.backends.kernels.batch import Segment
from ovspec.backends.kernels.state import RecurrentState
from ovspec.backends.runner import SequenceInput
from ovspec.bundles.description import compressed_tensors
from ovspec.graph.ops import DeltaRule, Experts
from ovspec.graph.reference import Reference, Rows
from ovspec.quantisation.compression import Compression
from ovspec.transforms import graph
from ovspec.transforms.reading import read_graph

pytestmark = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")

TEXT = np.random.default_rng(0).integers(3, support.VOCAB - 1, 90).tolist()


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


def worst_error(found, wanted, share=1):
    """Of that share of the rows, relative to their spread."""
    return np.quantile((found - wanted).std(-1) / wanted.std(-1), share)


def errors_by_isa(bundle, wanted, monkeypatch):
    errors = {}
    for isa in synthetic.libraries():
        monkeypatch.setenv("OVSPEC_ISA", isa)
        engine = ovspec.Engine(bundle, kernels="ovspec", drafter="none")
        assert engine.description.endswith(f"ovspec kernels ({isa})")
        errors[isa] = worst_error(logits_of(engine), wanted)
    return errors


@pytest.mark.parametrize("variant", families.BUILT)
def test_each_architecture_gives_the_ops_logits_and_hidden_states(variant, tmp_path):
    checkpoint = families.built(families.write_variant(tmp_path, variant))
    tensors = compressed_tensors(checkpoint.config, checkpoint.tensors, Compression("int8"), "none", variant)
    model = build_decoder(checkpoint.config, tensors)
    wanted = Reference(model).run(Rows.of_texts([TEXT]), [model.logits, model.streams[1]])
    # Rounding is magnified in the few rows where two experts nearly tie, or a random state's output nearly cancels.
    # So it is where Gemma 4's attention, which has no scale, nearly ties between two keys.
    share = 0.8 if model.ops_of(Experts) or model.ops_of(DeltaRule) or model.lent_kv else 1

    for library in synthetic.libraries().values():
        loaded = synthetic.load(model, library, taps=(1,))
        state = RecurrentState(loaded.state_size) if loaded.is_recurrent else None
        outputs = loaded.forward([Segment(TEXT, 0, [2, 0, 1], len(TEXT), state=state, settled=40)])
        # With 16-bit inputs, little is left but the rounding of the KV cache.
        # With 8-bit ones, a row whose attention nearly ties can be twice as far off as the others.
        tolerance, checked = (0.01, share) if library.has_wide_inputs else (0.15, min(share, 0.95))
        assert worst_error(outputs.logits, wanted[0], checked) < tolerance
        assert worst_error(outputs.features, wanted[1], checked) < tolerance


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
