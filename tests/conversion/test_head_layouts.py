"""Each trainer's layout, through convert and the engine's own drafter, against a plain PyTorch forward."""

import dataclasses
import itertools
import re

import numpy as np
import openvino as ov
import pytest
import torch

import ovspec
import support
from drafting import DraftSpy
from ovspec import ModelError
from ovspec.loaders.checkpoint import read_tensors
from ovspec.loaders.heads.checkpoints import eagle3_checkpoint
from ovspec.loaders.heads.eagle3_config import parse_head_config, to_json
from ovspec.training.checkpoint import Checkpoint, write_checkpoint
from ovspec.transforms.reading import read_graph
from ovspec.utils.files import read_json
from support import VOCAB, WIDTH, head_config, head_tensors, write_head

TAPS = "eagle_aux_hidden_state_layer_ids"


def read_checkpoint(folder):
    stored = eagle3_checkpoint(parse_head_config(read_json(folder / "config.json")), read_tensors(folder))
    stored.build()
    return Checkpoint.load(stored)


def renamed(tensors):
    return {name.replace("midlayer.", "layers.0."): value for name, value in tensors.items()}


def without(mapping, *names):
    return {name: value for name, value in mapping.items() if name not in names}


def speculators(layer=None, **top):
    inner = without(head_config(head_dim=16, rope_theta=1e4), "architectures", "draft_vocab_size") | (layer or {})
    verifier = {"algorithm": "eagle3", "verifier": {"name_or_path": "tiny"}}
    base = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", "speculators_config": verifier}
    return base | {"draft_vocab_size": 256, "target_hidden_size": None, "transformer_layer_config": inner} | top


def weights(**sizes):
    return {name.replace("__", "."): torch.rand(size) + 0.5 for name, size in sizes.items()}


QWEN3_SHAPE = head_config(
    architectures=["Eagle3LlamaForCausalLM"],
    head_dim=32,
    rope_theta=1000000,
    rope_scaling=None,
    tie_word_embeddings=True,
    attention_bias=False,
    attention_dropout=0.0,
    max_window_layers=28,
    sliding_window=None,
    use_sliding_window=False,
    torch_dtype="bfloat16",
    use_cache=True,
)
HALF = {name: t.half() if t.is_floating_point() else t for name, t in head_tensors(head_dim=32).items()}
BIASES = {f"layers.0.self_attn.{n}_proj.bias": torch.rand(s) for n, s in zip("qkvo", (64, 32, 32, 64), strict=True)}
NARROW = head_tensors(width=48) | {"embed_tokens.weight": torch.randn(VOCAB, 48)}

# config, tensors, whether it is a .bin, its taps, and the reference's flags
LAYOUTS = {
    "AngelSlim, Qwen3-1.7B's config": (QWEN3_SHAPE, HALF, True, (2, 3, 3), {"theta": 1e6}),
    "EAGLE": (head_config(architectures=["LlamaForCausalLM"]), head_tensors(), True, (2, 3, 3), {}),
    "SpecForge": (
        head_config(eagle_config={TAPS: [0, 2, 4], "use_aux_hidden_state": True}, fc_norm=True),
        head_tensors() | {f"fc_norm.{i}.weight": torch.rand(WIDTH) + 0.5 for i in range(3)},
        False,
        (1, 3, 5),
        {},
    ),
    "speculators": (
        speculators({"attention_bias": True}, norm_before_residual=True, norm_output=True, **{TAPS: [1, 3, 5]}),
        renamed(head_tensors())
        | BIASES
        | weights(input_norm__weight=3 * WIDTH)
        | {f"layers.0.self_attn.{name}_norm.weight": torch.rand(16) + 0.5 for name in "qk"},
        False,
        (1, 3, 5),
        {"norm_before_residual": True, "norm_output": True},
    ),
    "ModelOpt, full vocabulary": (
        head_config(
            draft_vocab_size=VOCAB,
            head_dim=16,
            mlp_bias=False,
            eagle_config={TAPS: [1, 2, 5], "use_last_layernorm": True, "parallel_draft_step": 1},
        ),
        renamed(without(head_tensors(draft_vocab=VOCAB), "d2t", "t2d")),
        False,
        (2, 3, 6),
        {},
    ),
    "48 wide, 4 heads of 16": (
        head_config(hidden_size=48, head_dim=16, target_hidden_size=WIDTH),
        NARROW,
        False,
        (2, 3, 3),
        {},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(zoo, tmp_path, name):
    config, tensors, pickled, taps, flags = LAYOUTS[name]
    head = write_head(tmp_path / "head", config, tensors, pickled)
    bundle = ovspec.convert(zoo.target("qwen3", "fp32"), tmp_path / "bundle", eagle3=head)
    for options in ({"pipeline": "batching"}, {"emulate_npu": True}):
        engine = ovspec.Engine(bundle, exact=True, drafter="eagle3", draft_tokens=3, **options)
        spy = DraftSpy(engine, list(range(10, 30)), 4)
        assert spy.largest_error(zoo.reference("qwen3"), tensors, taps, **flags) < (
            0.1 if "emulate_npu" in options else 2e-3
        )


@pytest.mark.parametrize(("kind", "window"), [("sliding_attention", 12), ("full_attention", 2048)])
def test_a_speculators_head_with_a_window_matches_pytorch_past_it(zoo, tmp_path, kind, window):
    config = speculators({"sliding_window": 12, "layer_types": [kind]}, **{TAPS: [1, 3, 5]})
    tensors, prompt = renamed(head_tensors()), list(range(10, 40))
    head = write_head(tmp_path / "head", config, tensors)
    bundle, reference = ovspec.convert(zoo.target("llama", "fp32"), tmp_path / "b", eagle3=head), zoo.reference("llama")
    for runner, options in support.RUNNERS.items():
        spy = DraftSpy(ovspec.Engine(bundle, exact=True, drafter="eagle3", draft_tokens=3, **options), prompt, 10)
        error = spy.largest_error(reference, tensors, (1, 3, 5), sliding_window=window)
        assert error < (0.1 if runner == "npu" else 2e-3)

    # Training unrolls the same window, and writes it back.
    write_checkpoint(read_checkpoint(head), tmp_path / "copy", {})
    copy = read_checkpoint(tmp_path / "copy").head
    embeds, features = torch.randn(30, WIDTH), torch.randn(30, 3 * WIDTH)
    *_, third = copy.unroll(embeds[None], features[None], 3)
    wanted = support.reference_head(tensors, embeds[1:24], features, 21, sliding_window=window)
    np.testing.assert_allclose(copy.lm_head(third.normed)[0, 20].detach(), wanted, atol=0.05)


def test_both_tap_conventions_name_the_same_layers(tmp_path):
    outputs = read_checkpoint(write_head(tmp_path / "a", head_config(eagle_config={TAPS: [1, 13, 24]})))
    inputs = read_checkpoint(write_head(tmp_path / "b", speculators(**{TAPS: [2, 14, 25]}), renamed(head_tensors())))
    assert outputs.head.config.taps == inputs.head.config.taps == (2, 14, 25)
    embeds, features = torch.randn(1, 9, WIDTH), torch.randn(1, 9, 3 * WIDTH)
    first, second = (
        [c.head.lm_head(step.normed) for step in c.head.unroll(embeds, features, 3)] for c in (outputs, inputs)
    )
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_written_checkpoint_reads_back(tmp_path, name):
    original = read_checkpoint(write_head(tmp_path / "a", *LAYOUTS[name][:3]))
    write_checkpoint(original, tmp_path / "b", {})
    copy = read_checkpoint(tmp_path / "b")
    assert vars(copy.head.config) == vars(original.head.config) | {"rope_is_known": True}
    np.testing.assert_array_equal(copy.target_ids, original.target_ids)
    torch.testing.assert_close(copy.head.state_dict(), original.head.state_dict(), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (None, head_tensors() | weights(made_up__weight=4), "made_up.weight"),
        (None, without(head_tensors(), "fc.weight"), "lacks the tensor fc.weight"),
        (None, without(head_tensors(), "d2t", "t2d"), "no d2t"),
        (None, head_tensors() | {"fc.weight": torch.zeros(WIDTH, 3 * WIDTH, dtype=torch.int8)}, "quantised"),
        (None, head_tensors() | {"norm.weight": torch.full((WIDTH,), torch.nan)}, "NaN"),
        (head_config(architectures=["DFlashDraftModel"]), None, "Give it with --dflash"),
        (head_config(num_hidden_layers=2), None, "num_hidden_layers"),
        (head_config(layer_types=["linear_attention"]), None, "layer_types"),
        (head_config(made_up_flag=True), None, "made_up_flag"),
        (head_config(intermediate_size=100), None, "shape"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(zoo, tmp_path, config, tensors, message):
    with pytest.raises(ModelError, match=message):
        ovspec.convert(zoo.target("llama", "fp32"), tmp_path / "b", eagle3=write_head(tmp_path / "h", config, tensors))


def test_the_keys_that_transformers_writes_into_any_config_are_no_obstacle(zoo, tmp_path):
    inert = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "max_length": 20, "top_k": 50, "num_beams": 1}
    inert |= {"tie_encoder_decoder": False, "problem_type": None, "temperature": 1.0, "name_or_path": "a/b"}
    head = write_head(tmp_path / "head", head_config(**inert))
    assert (
        "eagle3"
        in ovspec.Pipeline(ovspec.convert(zoo.target("llama", "fp32"), tmp_path / "b", eagle3=head)).description
    )


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    with pytest.raises(ModelError, match="more than weights"):
        read_checkpoint(write_head(tmp_path / "head", tensors={"fc.weight": Trap()}, pickled=True))
    assert not (tmp_path / "ran").exists()


def test_an_export_with_optimum_intels_interface_is_read(zoo, tmp_path):
    """Its own exporter needs remote code, so a graph of ours gets its names, and its random embedding."""
    head = write_head(tmp_path / "head", tensors=head_tensors() | {"embed_tokens.weight": torch.randn(VOCAB, WIDTH)})
    own = ovspec.convert(zoo.target("llama", "fp32"), tmp_path / "own", eagle3=head, head_embedding="own")
    model = read_graph(own / "draft")
    for node in model.get_ops():
        node.set_friendly_name(re.sub(r"^([\w.]+):", r"__module.model.\1/", node.get_friendly_name()))
    ov.save_model(model, tmp_path / "head" / "openvino_model.xml", compress_to_fp16=False)
    (tmp_path / "head" / "model.safetensors").unlink()
    bundle = ovspec.convert(zoo.target("llama", "fp32"), tmp_path / "bundle", eagle3=tmp_path / "head")
    spy = DraftSpy(ovspec.Engine(bundle, exact=True, drafter="eagle3", draft_tokens=2), [5, 6, 7], 3)
    assert spy.largest_error(zoo.reference("llama"), support.head_tensors(), (2, 3, 3)) < 2e-3


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
def test_a_written_config_reads_back_with_its_flags(flags):
    names = ("final_norm", "norm_before_fc", "norm_before_residual")
    config = dataclasses.replace(parse_head_config(head_config()), **dict(zip(names, flags, strict=True)))
    again = parse_head_config(to_json(config))
    assert tuple(getattr(again, name) for name in names) == flags
