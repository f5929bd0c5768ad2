import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

import support
from ovspec import ModelError
from ovspec.backends.devices import Device
from ovspec.bundles.manifest import Fp16Scales
from ovspec.transforms import graph
from ovspec.transforms.argmax import add_argmax
from ovspec.transforms.draft_vocabulary import take_target_ids
from ovspec.transforms.expose_state import expose_state
from ovspec.transforms.fp16_scaling import scale_for_fp16
from ovspec.transforms.fuse_projections import fuse_projections
from ovspec.transforms.move_fc import move_fc
from ovspec.transforms.reading import read_graph
from ovspec.transforms.select_rows import select_rows
from ovspec.transforms.share_embedding import share_embedding
from ovspec.transforms.sliding_window import slide_by_position
from ovspec.transforms.tap_layers import default_taps, tap_layers
from ovspec.transforms.weight_format import stored_weights
from ovspec.utils.core import core

TOKENS = list(range(20, 32))
FEATURES = np.random.default_rng(0).normal(size=(1, 12, 3 * support.WIDTH)).astype(np.float32)


def run(model, **extra):
    ids = np.array([TOKENS])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": ids - 20, "beam_idx": np.int32([0])}
    compiled = core().compile_model(model, "CPU", Device("CPU", exact=True).properties())
    names = {name for port in compiled.inputs for name in port.get_names()}
    return compiled({name: value for name, value in (inputs | extra).items() if name in names})


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral", "phi3"])
def test_taps_are_the_inputs_of_those_layers(zoo, kind):
    model = read_graph(zoo.target(kind, "fp32") / "target")
    tap_layers(model, (0, 2, 5), support.LAYERS)
    wanted = support.reference_features(zoo.reference(kind), TOKENS, (0, 2, 5))
    np.testing.assert_allclose(run(model)["last_hidden_state"][0], wanted, atol=1e-3)


@pytest.mark.parametrize(("weights", "least"), [("fp16", 0.9999), ("int8", 0.995), ("int4", 0.8)])
def test_taps_survive_compression(zoo, weights, least):
    model = read_graph(zoo.target("llama", weights) / "target")
    assert stored_weights(model).name == weights
    tap_layers(model, (1, 2, 3), support.LAYERS)
    wanted = support.reference_features(zoo.reference("llama"), TOKENS, (1, 2, 3))
    assert np.corrcoef(run(model)["last_hidden_state"].ravel(), wanted.ravel())[0, 1] > least


def test_default_taps():
    assert default_taps(30) == (2, 15, 27)


@pytest.mark.parametrize("weights", ["fp32", "int8", "int4"])
def test_the_draft_reads_the_targets_embedding(zoo, tiny, weights):
    target, draft = read_graph(zoo.target("llama", weights) / "target"), read_graph(tiny / "draft")
    table = graph.read_weight(graph.embedding(target).input_value(0))
    wanted = run(draft, inputs_embeds=table[None, TOKENS], hidden_states=FEATURES)["logits"]
    share_embedding(target, draft)
    np.testing.assert_allclose(run(draft, hidden_states=FEATURES)["logits"], wanted, atol=1e-2)


def test_the_draft_on_disk_has_no_embedding(tiny):
    shapes = [list(node.get_output_shape(0)) for node in graph.nodes_of(read_graph(tiny / "draft"), "Constant")]
    assert [256, support.WIDTH] in shapes and [support.VOCAB, support.WIDTH] not in shapes


def test_moving_fc_changes_no_logit(tiny):
    target, draft = read_graph(tiny / "target"), read_graph(tiny / "draft")
    share_embedding(target, draft)
    tap_layers(target, (2, 3, 3), support.LAYERS)
    wanted = run(draft, hidden_states=run(target)["last_hidden_state"])["logits"]
    move_fc(target, draft)
    projected = run(target)["last_hidden_state"]
    assert projected.shape[-1] == support.WIDTH
    np.testing.assert_allclose(run(draft, hidden_states=projected)["logits"], wanted, atol=1e-4)


def test_the_exposed_state_is_what_the_last_norm_reads(tiny):
    draft, tensors = read_graph(tiny / "draft"), support.head_tensors()
    expose_state(draft)
    outputs = run(draft, inputs_embeds=FEATURES[..., : support.WIDTH], hidden_states=FEATURES)
    state = outputs["last_hidden_state"]
    normed = tensors["norm.weight"].numpy() * state / np.sqrt((state**2).mean(-1, keepdims=True))
    assert not np.allclose(state, normed, atol=0.1)
    np.testing.assert_allclose(normed @ tensors["lm_head.weight"].numpy().T, outputs["logits"], atol=1e-4)


def test_d2t_holds_offsets(tiny):
    draft = read_graph(tiny / "draft")
    assert take_target_ids(draft).tolist() == support.head_tensors()["t2d"].nonzero().ravel().tolist()
    assert len(draft.outputs) == 1


@pytest.mark.parametrize("skip_last_mlp", [False, True])
def test_only_selected_rows_get_logits(tiny, skip_last_mlp):
    model = read_graph(tiny / "target")
    wanted = run(model)["logits"][:, [3, 11]]
    select_rows(model, 1, skip_last_mlp=skip_last_mlp)
    np.testing.assert_allclose(run(model, scored_rows=np.int32([3, 11]))["logits"], wanted, atol=1e-4)


@pytest.mark.parametrize("weights", ["fp32", "fp16", "int8", "int4"])
def test_fusing_changes_no_logit_and_keeps_the_compression(zoo, weights):
    model = read_graph(zoo.target("llama", weights) / "target")
    wanted, before = run(model)["logits"], len(graph.nodes_of(model, "MatMul"))
    assert fuse_projections(model) == 2 * support.LAYERS
    assert len(graph.nodes_of(model, "MatMul")) == before - 3 * support.LAYERS
    assert stored_weights(model).name == weights
    np.testing.assert_allclose(run(model)["logits"], wanted, atol=1e-3)


def bare_model():
    logits = graph.new_input("input", ov.Type.f32, [-1, 3000])
    model = ov.Model([ops.negative(logits).output(0)], [logits])
    model.outputs[0].set_names({"logits"})
    return model


def test_argmax_takes_the_lowest_id_on_a_tie_and_reports_nan():
    logits = np.random.default_rng(0).normal(size=(4, 3000)).astype(np.float32)
    logits[1, [2500, 2999]], logits[2, 1234], logits[3, 7] = 9, np.nan, np.inf
    model = bare_model()
    add_argmax(model)
    outputs = run(model, input=-logits, logit_rows=np.int32([1]))
    assert outputs["best_tokens"][:2, 0].tolist() == [logits[0].argmax(), 2500]
    assert outputs["best_scores"][1] == 9 and np.isfinite(outputs["best_scores"][:, 0]).tolist() == [
        True,
        True,
        False,
        False,
    ]
    np.testing.assert_array_equal(outputs["logits"], logits[[1]])


@pytest.mark.parametrize(
    "apply",
    [
        lambda model: tap_layers(model, (1, 2, 3), support.LAYERS),
        lambda model: share_embedding(model, model),
        lambda model: move_fc(model, model),
        lambda model: select_rows(model, 1),
        lambda model: scale_for_fp16(model, Fp16Scales()),
        lambda model: slide_by_position(model, [8]),
        expose_state,
        take_target_ids,
        fuse_projections,
    ],
)
def test_a_missing_pattern_is_loud(apply):
    with pytest.raises(ModelError, match="Cannot find"):
        apply(bare_model())
