import shutil

import numpy as np
import pytest

import ovspec
import support
from drafting import DraftSpy, prepared
from ovspec import DeviceError, InferenceError
from ovspec.backends.devices import Device
from ovspec.backends.npu.sizes import StaticSizes
from ovspec.backends.runner import SequenceInput
from ovspec.utils.core import core

PROMPT = list(range(10, 50))


def test_draft_logits_are_right_after_rejections_and_skipped_steps(zoo, runner):
    engine = zoo.engine("llama", runner, drafter="eagle3", draft_tokens=4)
    answer = engine.add_request(PROMPT, max_new_tokens=60, ignore_eos=True).result().token_ids

    def steer(request):  # now and then the caller's drafts are accepted, so that the head falls behind
        written = len(request.token_ids)
        if written % 9 in (3, 4):
            request.set_draft_tokens(answer[written : written + 1 + written % 7])

    spy = DraftSpy(engine, PROMPT, 56, steer)
    assert spy.result.token_ids == answer and spy.result.stats.accepted > 10
    # The NPU path keeps its cache in FP16. A stale mask is off by more than 1.
    assert spy.largest_error(zoo.reference("llama"), support.head_tensors(), (2, 3, 3)) < (
        0.1 if runner == "npu" else 2e-3
    )


@pytest.mark.parametrize("pipeline", ["stateful", "batching"])
def test_padding_widens_the_pass_and_leaves_no_trace(tiny, pipeline):
    runner = ovspec.Engine(tiny, exact=True, drafter="eagle3", draft_tokens=1, pipeline=pipeline)._core.runner

    def outputs(pad_to):
        runner.clear_prefix_cache()
        cache, logits = runner.open([]), []
        for start in range(0, 70, 2):
            assert runner.reserve(cache, start + 2)
            (rows,) = runner.forward([SequenceInput(cache, [start + 10, start + 11], 2, wants_logits=True)], pad_to)
            assert runner._call.request.get_tensor("input_ids").size == max(pad_to, 2)
            logits.append(rows.logits[:2].copy())
        assert cache.tokens == list(range(10, 80))
        features = runner.features(cache, 0, 70).copy()
        runner.release(cache)
        return np.concatenate(logits), features

    for padded, bare in zip(outputs(7), outputs(0), strict=True):
        np.testing.assert_allclose(padded, bare, atol=1e-3)


@pytest.mark.parametrize("pipeline", ["stateful", "batching"])
def test_the_gpus_graph_picks_the_same_tokens_and_drafts(tiny, pipeline, monkeypatch):
    def answers(is_in_graph):
        monkeypatch.setattr(Device, "picks_tokens", is_in_graph)
        engine = ovspec.Engine(
            tiny, exact=True, drafter="eagle3", draft_tokens=3, draft_shape="tree", pipeline=pipeline
        )
        assert ("logit_rows" in engine._core.runner._call.inputs) == is_in_graph
        drafts, propose = [], engine._core.speculator.propose
        engine._core.speculator.propose = lambda *step: drafts.append(propose(*step)) or drafts[-1]
        requests = [engine.add_request(PROMPT, max_new_tokens=12, temperature=t, seed=1) for t in (0, 0.8, 0)]
        return [request.result().token_ids for request in requests], [
            [tree.tokens for tree in trees.values()] for trees, _ in drafts
        ]

    assert answers(True) == answers(False)


def test_a_draft_model_keeps_the_rows_of_accepted_drafts(zoo, tmp_path, monkeypatch):
    target = zoo.target("llama", "fp32")
    engine = ovspec.Engine(
        ovspec.convert(target, tmp_path / "b", draft_model=target), exact=True, drafter="model", draft_tokens=4
    )
    runner, fed = engine._core.speculator.drafters[-1].runner, []
    run = runner.forward
    monkeypatch.setattr(
        runner, "forward", lambda inputs, *rows: fed.append(len(inputs[0].tokens)) or run(inputs, *rows)
    )
    stats = engine.add_request(PROMPT, max_new_tokens=21, ignore_eos=True).result().stats
    assert stats.accepted == stats.drafted == 16
    assert max(fed[1:]) == 2


def test_masked_rows_are_compacted_away(zoo):
    engine = zoo.engine("llama", "stateful", drafter="none")
    wanted = engine.add_request(PROMPT, max_new_tokens=150, ignore_eos=True).result().token_ids
    request = engine.add_request(PROMPT, max_new_tokens=150, ignore_eos=True)
    result = support.drive(engine, request, support.scripted(wanted, 7, wrong_from=0))
    assert result.token_ids == wanted and result.stats.drafted > 900
    assert len(engine._core.runner._mask) < len(PROMPT) + 150 + 110


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 66, 255, 257, 300, support.CONTEXT - 2])
def test_prompts_around_the_npus_static_sizes(zoo, length):
    prompt = np.random.default_rng(length).integers(3, support.VOCAB, length).tolist()
    wanted = support.reference_greedy(zoo.reference("llama"), prompt, min(6, support.CONTEXT - length))
    engine = zoo.engine("llama", "npu", drafter="eagle3", draft_tokens=4)
    assert engine.add_request(prompt, max_new_tokens=6).result().token_ids == wanted


def test_plain_decoding_on_the_npu_is_compiled_for_one_row(zoo):
    assert zoo.engine("llama", "npu", drafter="none").max_draft_tokens_per_step == 7  # for the caller's drafts
    pipe = ovspec.Pipeline(zoo.bundle("llama"), emulate_npu=True, exact=True, drafter="none")
    assert pipe._core.runner.max_scored_rows == 1 and "emulated" in pipe.description
    wanted = support.reference_greedy(zoo.reference("llama"), PROMPT, 8)
    assert pipe.generate(PROMPT, max_new_tokens=8).token_ids == wanted


@pytest.mark.parametrize("context", [2, 100, 384, 1024, 4096, 5000])
@pytest.mark.parametrize("drafts", [0, 7, 15])
def test_static_sizes_hold_the_context(context, drafts):
    sizes = StaticSizes.plan(context, drafts)
    assert sizes.prompt + sizes.response - sizes.rows >= context and sizes.rows > drafts
    assert sizes.prompt % sizes.chunk == sizes.response % 64 == 0


def test_the_gpus_properties(tiny):
    chosen = prepared(tiny, Device("GPU.1")).properties
    assert chosen.pop("CACHE_DIR").endswith(".blobs")
    assert chosen == {"PERFORMANCE_HINT": "LATENCY", "KV_CACHE_PRECISION": "f16"}
    exact = prepared(tiny, Device("GPU", exact=True, overrides={"PERFORMANCE_HINT": "THROUGHPUT"})).properties
    assert exact["INFERENCE_PRECISION_HINT"] == exact["KV_CACHE_PRECISION"] == "f32"
    assert exact["DYNAMIC_QUANTIZATION_GROUP_SIZE"] == 0 and exact["PERFORMANCE_HINT"] == "THROUGHPUT"


def test_a_real_npu_is_cached_and_never_given_the_cpu(tiny):
    chosen = prepared(tiny, Device("NPU")).properties
    assert "CACHE_DIR" in chosen and "NPUW_DEVICES" not in chosen
    assert (chosen["NPUW_LLM_MAX_PROMPT_LEN"], chosen["NPUW_LLM_MAX_GENERATION_TOKEN_LEN"]) == (3072, 8)


@pytest.mark.parametrize(
    "options", [{"device": "NPU"}, {"device": "GPU.7"}, {"draft_device": "GPU.7"}, {"device": "TPU"}]
)
def test_an_absent_device_is_refused_before_the_model_is_looked_for(options):
    if "NPU" in options.values() and "NPU" in core().available_devices:
        pytest.skip("there is an NPU")
    with pytest.raises(DeviceError, match=r"driver|no kind of device"):
        ovspec.Pipeline("no such model", **options)


def test_a_bad_property_is_named(tiny):
    with pytest.raises(DeviceError, match="MADE_UP"):
        ovspec.Pipeline(tiny, ov_config={"MADE_UP": 1})


def test_nan_from_the_head_costs_only_drafts(zoo, tiny, runner, logged, monkeypatch):
    engine = ovspec.Engine(tiny, exact=True, drafter="eagle3", draft_tokens=2, **support.RUNNERS[runner])
    features = engine._core.runner.features
    monkeypatch.setattr(engine._core.runner, "features", lambda *span: features(*span) * np.nan)
    result = engine.add_request(PROMPT, max_new_tokens=8).result()
    assert result.token_ids == support.reference_greedy(zoo.reference("llama"), PROMPT, 8)
    assert result.stats.drafted == 0 and logged.text.count("NaN") == 1


def test_nan_from_the_target_is_an_error_for_that_request(zoo, tmp_path):
    # Converting refuses such weights, so they go into an export.
    bundle = shutil.copytree(zoo.target("llama", "fp32") / "target", tmp_path / "broken")
    row = zoo.reference("llama").get_input_embeddings().weight[99].numpy()
    weights = bundle / "openvino_model.bin"
    weights.write_bytes(weights.read_bytes().replace(row.tobytes(), np.full_like(row, np.nan).tobytes()))
    wanted = support.reference_greedy(zoo.reference("llama"), PROMPT, 6)
    for options in support.RUNNERS.values():
        engine = ovspec.Engine(bundle, exact=True, drafter="none", draft_tokens=3, **options)
        bad, good = engine.add_request([98, 99, 100]), engine.add_request(PROMPT, max_new_tokens=6)
        with pytest.raises(InferenceError, match="NaN or infinity"):
            bad.result()
        assert good.result().token_ids == wanted
