"""What the NPU's plugin and hardware need of a graph, as far as the emulation shows it."""

from types import SimpleNamespace

import numpy as np
import pytest

import ovspec
import support
from drafting import backend_for, prepared
from ovspec import DeviceError, InferenceError
from ovspec.backends import compiled
from ovspec.backends.devices import Device
from ovspec.backends.runner import SequenceInput
from ovspec.conversion.resolve import locate
from ovspec.pipelines.options import RunOptions
from ovspec.transforms import graph
from ovspec.transforms.reading import read_graph
from ovspec.transforms.symmetric_int8 import make_int8_symmetric
from ovspec.utils.core import core

NPU = Device("NPU")


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    source = support.write_model(folder / "source", "qwen3", num_hidden_layers=2, max_position_embeddings=4096)
    return ovspec.convert(source, folder / "bundle", weight_format="fp32")


def logits_by_call(engine, text, prompt_length, rows):
    runner, logits = engine._core.runner, []
    cache = runner.open([], prompt_length=prompt_length)
    runner.reserve(cache, len(text))
    runner.forward([SequenceInput(cache, text[:prompt_length], 1)])
    for start in range(prompt_length, len(text), rows):
        logits.append(runner.forward([SequenceInput(cache, text[start : start + rows], 1, True)])[0].logits[0].copy())
    return np.array(logits)


@pytest.mark.parametrize("prompt_length", [1000, 1001])  # calls that end on the plugin's boundary, and that cross it
def test_a_long_answer_has_the_cpus_logits_at_every_length(long_model, prompt_length):
    text = np.random.default_rng(0).integers(3, support.VOCAB, prompt_length + 1200).tolist()
    engines = [ovspec.Engine(long_model, exact=True, drafter="none", **where) for where in ({}, {"emulate_npu": True})]
    wanted, found = (logits_by_call(engine, text, prompt_length, 8) for engine in engines)
    assert np.abs(found - wanted).max() < 0.05


def test_the_plugins_rope_table_takes_the_place_of_the_targets_and_the_heads_angles(tiny):
    """The table is in FP16, so switching it off changes the logits, but only in a graph that it matched."""

    def logits(**properties):
        options = {"emulate_npu": True, "exact": True, "ov_config": properties, "draft_ov_config": properties}
        engine = ovspec.Engine(tiny, drafter="eagle3", draft_tokens=1, **options)
        head = engine._core.speculator.drafters[-1].runner
        hidden = np.random.default_rng(0).normal(size=(30, support.WIDTH)).astype(np.float32)
        drafted = head.forward([SequenceInput(head.open([]), list(range(30)), 1, True, hidden)])[0].logits.copy()
        return logits_by_call(engine, list(range(40)), 30, 5), drafted

    for with_table, without in zip(logits(), logits(NPUW_LLM_CACHE_ROPE="NO"), strict=True):
        assert 0 < np.abs(with_table - without).max() < 0.1


def zero_points(model):
    return [node for node in graph.nodes_of(model, "Subtract") if graph.is_weight(node.output(0))]


def test_the_npu_gets_only_symmetric_weights(zoo, tmp_path):
    head = support.write_head(tmp_path / "head")
    stored = ovspec.convert(zoo.target("llama", "int8"), tmp_path / "stored", eagle3=head)
    assert zero_points(read_graph(stored / "target"))
    assert not any(zero_points(prepared(stored, NPU, is_draft=is_draft).model) for is_draft in (False, True))
    converted = ovspec.convert(zoo.source("llama"), tmp_path / "new", device="NPU", ratio=0.5)
    assert not zero_points(read_graph(converted / "target"))


def test_making_weights_symmetric_moves_each_by_half_a_step_at_most(zoo):
    model = read_graph(zoo.target("llama", "int8") / "target")
    before = graph.read_weight(graph.lm_head(model).input_value(1))
    assert make_int8_symmetric(model) == 7 * support.LAYERS + 2
    after = graph.read_weight(graph.lm_head(model).input_value(1))
    assert (np.abs(after - before).max(1) < 0.7 * np.abs(before).max(1) / 127).all()


def test_the_users_own_bundle_runs_on_the_npu_or_they_are_told_why_not(zoo, tmp_path, monkeypatch, logged):
    source, on_npu = zoo.source("llama"), RunOptions(device="NPU")
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "cache"))
    own = ovspec.convert(source, weight_format="fp16", eagle3=support.write_head(tmp_path / "head"))
    assert locate(source, on_npu, explains=True) == own and "not used" not in logged.text
    asymmetric = ovspec.convert(source, weight_format="int4")
    assert locate(source, on_npu, explains=True) != asymmetric and "asymmetric int4" in logged.text


def test_a_draft_that_does_not_compile_is_left_out_unless_it_was_named(zoo, tiny, runner, monkeypatch, logged):
    class Picky:
        get_property = core().get_property

        def compile_model(self, model, *where):
            if any(graph.HIDDEN_IN in port.get_names() for port in model.inputs):
                raise RuntimeError("FeasibleAllocation")
            return core().compile_model(model, *where)

    monkeypatch.setattr(compiled, "core", Picky)
    pipe = ovspec.Pipeline(tiny, exact=True, draft_tokens=3, **support.RUNNERS[runner])
    assert "eagle3" not in pipe.description and "FeasibleAllocation" in logged.text
    wanted = support.reference_greedy(zoo.reference("llama"), [5, 6, 7], 6)
    assert pipe.generate([5, 6, 7], max_new_tokens=6).token_ids == wanted
    with pytest.raises(InferenceError, match="compile the draft"):
        ovspec.Pipeline(tiny, exact=True, drafter="eagle3", **support.RUNNERS[runner])


def test_a_gpus_compressed_cache_is_paged_or_refused(tiny, monkeypatch):
    monkeypatch.setattr(Device, "check", lambda _: None)
    given = {"device": "GPU", "ov_config": {"KV_CACHE_PRECISION": "u8"}}
    assert backend_for(tiny, Device("GPU"), ov_config=given["ov_config"]).cache_kind == "paged"
    with pytest.raises(DeviceError, match="compressed KV cache"):
        ovspec.Pipeline(tiny, pipeline="stateful", **given)


@pytest.mark.parametrize(("platform", "is_worked_around"), [("3720", True), ("4000", False), ("5010", False)])
def test_meteor_lakes_workarounds_are_for_it_alone(tiny, platform, is_worked_around):
    """That they make it compile is shown by `workflows/check_windows.py`."""
    npu = Device("NPU", overrides={"NPU_PLATFORM": platform})
    target, head = prepared(tiny, npu), prepared(tiny, npu, is_draft=True)
    for model in (target.model, head.model):
        shapes = [node.get_input_partial_shape(0) for node in graph.nodes_of(model, "Transpose")]
        assert any(len(shape) == 4 and shape[2] == 2 for shape in shapes) != is_worked_around  # of the 2 KV heads
    assert ("NPUW_LLM_PREFILL_ATTENTION_HINT" in target.properties) == is_worked_around


def test_weights_with_one_group_a_row_are_kept_from_the_rewrite_that_crashes(zoo, tmp_path):
    by_nncf = {"ratio": 0.9, "calibration": False}
    lone = ovspec.convert(zoo.source("llama"), tmp_path / "lone", device="NPU", **by_nncf)
    assert prepared(lone, NPU).properties["NPUW_DQ"] == "NO"
    assert "NPUW_DQ" not in prepared(zoo.target("llama", "int8"), NPU).properties


@pytest.mark.parametrize("failure", ["invalid map<K, T> key", "Model references undeclared parameters"])
def test_a_model_that_the_plugin_cannot_partition_is_compiled_whole(tiny, monkeypatch, failure):
    def compile_model(model, device, properties):
        if "NPUW_ONLINE_PIPELINE" not in properties:
            raise RuntimeError(failure)
        return properties

    monkeypatch.setattr(compiled, "core", lambda: SimpleNamespace(compile_model=compile_model))
    assert backend_for(tiny, NPU).compile(None, {}) == {"NPUW_ONLINE_PIPELINE": "NONE"}


@pytest.mark.parametrize(("length", "shared"), [(60, 59), (200, 195)])
def test_a_prompt_may_branch_off_one_that_was_only_prefilled(zoo, length, shared):
    engine, first = zoo.engine("llama", "npu", drafter="none"), list(range(10, 10 + length))
    engine.clear_cache()
    wanted = engine.add_request([*first[:shared], 7], max_new_tokens=8).result().token_ids
    engine.clear_cache()
    engine.add_request(first, max_new_tokens=1).result()
    result = engine.add_request([*first[:shared], 7], max_new_tokens=8).result()
    assert (result.token_ids, result.stats.cached_prompt_tokens) == (wanted, shared)
