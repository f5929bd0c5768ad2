"""Qwen3.5's MTP head: its logits against optimum-intel's graph, and its acceptance once fitted."""

import numpy as np
import openvino as ov
import pytest

import block_drafts
import families
import ovspec
import support
import synthetic
from block_drafts import tokens_per_pass
from drafting import DraftSpy
from ovspec import ModelError
from ovspec.backends.devices import Device
from ovspec.transforms import attach_head
from ovspec.transforms.tap_layers import tap_layers
from ovspec.utils.files import read_json
from same_text import check_a_fitted_drafter

FLOOR = 2.8  # tokens per pass, of at most 4
CHAIN = {"drafter": "mtp", "draft_tokens": 3, "exact": True}


@pytest.fixture(scope="module")
def fitted(zoo):
    return zoo.mtp()


@pytest.fixture(scope="module")
def optimum_export(fitted, tmp_path_factory):
    return families.export_with_optimum(fitted.source, tmp_path_factory.mktemp("export"), "image-text-to-text")


def test_its_logits_match_optimum_intels_graph(fitted, optimum_export):
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    graph = ov.Core().compile_model(optimum_export / "openvino_mtp_model.xml", "CPU", exact)
    table, lm_head = fitted.model.get_input_embeddings().weight.numpy(), fitted.model.lm_head.weight.numpy()

    def reference(tokens, drafts):
        request, length = graph.create_infer_request(), 0
        hidden = block_drafts.final_states(fitted.model, [tokens[:-1]]).numpy()
        for new in (tokens[1:], *([draft] for draft in drafts)):
            positions = np.arange(length, length := length + len(new))[None]
            inputs = {"inputs_embeds": table[new][None], "hidden_states": hidden, "position_ids": positions}
            inputs |= {"attention_mask": np.ones((1, length), np.int64), "beam_idx": np.zeros(1, np.int32)}
            hidden = request.infer(inputs)[0][:, -1:]
        return hidden[0, 0] @ lm_head.T

    spy = DraftSpy(ovspec.Engine(fitted.bundle, **CHAIN), list(range(20, 120)), 12)
    assert spy.result.stats.accepted < spy.result.stats.drafted and any(drafts for _, drafts, _ in spy.calls)
    assert max(np.abs(logits - reference(tokens, drafts)).max() for tokens, drafts, logits in spy.calls) < 5e-3


def test_a_fitted_head_is_accepted(fitted):
    engine = ovspec.Engine(fitted.bundle, **CHAIN)
    assert min(tokens_per_pass(engine, fitted.texts), tokens_per_pass(engine, fitted.texts)) > FLOOR
    assert read_json(fitted.bundle / "ovspec.json")["format_version"] == 2


@pytest.mark.parametrize("devices", [{}, {"draft_device": "CPU"}, {"device": "CPU", "draft_device": "NPU"}])
def test_it_accepts_as_much_on_the_emulated_npu(fitted, devices):
    engine = ovspec.Engine(fitted.bundle, emulate_npu=True, **CHAIN | devices)
    text = fitted.texts[0]
    assert (" on " in engine.description.replace("emulated on", "").partition(";")[0]) == bool(devices)
    assert tokens_per_pass(engine, fitted.texts) > FLOOR
    assert engine.add_request(text[:10], max_new_tokens=20).result().token_ids == text[10:30]


def test_the_gpus_graph_accepts_as_much(fitted, monkeypatch):
    monkeypatch.setattr(Device, "picks_tokens", True)
    assert tokens_per_pass(ovspec.Engine(fitted.bundle, **CHAIN), fitted.texts) > FLOOR


def test_it_never_changes_the_text(fitted):
    check_a_fitted_drafter(fitted)


def test_a_tap_that_is_off_by_a_layer_or_a_position_falls_below_the_floor(fitted, monkeypatch):
    engine = ovspec.Engine(fitted.bundle, **CHAIN)
    features = engine._core.runner.features

    def one_late(cache, start, stop):
        return features(cache, 0, stop)[np.maximum(np.arange(start, stop) - 1, 0)]

    monkeypatch.setattr(engine._core.runner, "features", one_late)
    assert tokens_per_pass(engine, fitted.texts) < FLOOR
    monkeypatch.setattr(attach_head, "tap_final_state", lambda target: tap_layers(target, [5], support.LAYERS))
    assert tokens_per_pass(ovspec.Engine(fitted.bundle, **CHAIN), fitted.texts) < FLOOR


def test_it_is_taken_from_a_checkpoint_on_the_fly_and_from_an_export(fitted, optimum_export, tmp_path):
    assert "mtp + lookup" in ovspec.Pipeline(fitted.source).description
    converted = ovspec.convert(optimum_export, tmp_path / "b", mtp=True)
    for model in (optimum_export, converted):
        engine, text = ovspec.Engine(model, **CHAIN), fitted.texts[0]
        assert tokens_per_pass(engine, fitted.texts) > FLOOR
        assert engine.add_request(text[:10], max_new_tokens=20).result().token_ids == text[10:30]


def test_a_model_without_one_converts_but_not_with_mtp(zoo, tmp_path):
    with pytest.raises(ModelError, match="has no MTP head"):
        ovspec.convert(zoo.source("llama"), tmp_path / "b", mtp=True)
    fine_tune = families.write_family(tmp_path / "fine-tune", "qwen3_5")
    block_drafts.list_mtp_head(fine_tune)  # in its config alone
    assert "mtp" not in ovspec.Pipeline(fine_tune, weight_format="fp32").description


@pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")
def test_on_the_kernels_it_drafts_trees_over_recurrent_layers(fitted):
    pipe = ovspec.Pipeline(fitted.source, drafter="mtp", draft_tokens=5, draft_shape="tree")
    plain = ovspec.Pipeline(fitted.source, drafter="none")
    assert "trees; ovspec kernels" in pipe.description and "the draft on" not in pipe.description
    # Many short answers, since int8 soon leaves the text that the head was fitted to.
    prompts = [text[:length] for text in fitted.texts for length in range(12, 24)]
    results = [pipe.generate(prompt, max_new_tokens=4) for prompt in prompts]
    assert [result.token_ids for result in results] == [plain.generate(p, max_new_tokens=4).token_ids for p in prompts]
    assert np.mean([result.stats.accepted for result in results]) > 0.5
