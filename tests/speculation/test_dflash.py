"""DFlash: its logits against optimum-intel's graph and a forward of the tests' own, and its acceptance once fitted."""

import functools

import numpy as np
import openvino as ov
import pytest
import torch

import block_drafts
import families
import ovspec
import support
import synthetic
from block_drafts import ANSWER_LENGTH, BLOCK, PROMPT_LENGTH, TAPS, speculators_config, tokens_per_pass, zlab_config
from drafting import DraftSpy
from ovspec import DeviceError, InputError, ModelError
from ovspec.backends.devices import Device
from ovspec.utils.files import read_json
from ovspec.utils.logit_error import logit_error
from same_text import check_a_fitted_drafter

FLOOR = 4.5  # tokens per pass, of at most BLOCK
CHAIN = {"drafter": "dflash", "draft_tokens": BLOCK - 1}
LONG_PROMPT = list(range(20, 120))  # which it reads in a pass of its own
WINDOW = 10
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW, "use_sliding_window": True}
needs_kernels = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")


@pytest.fixture(scope="module")
def fitted(zoo):
    return zoo.dflash()


@pytest.fixture(scope="module")
def int8(zoo, fitted, tmp_path_factory):
    return ovspec.convert(zoo.target("qwen3", "int8"), tmp_path_factory.mktemp("int8") / "b", dflash=fitted.source)


@pytest.fixture(scope="module")
def optimum_export(fitted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    with pytest.MonkeyPatch.context() as patch:  # its file also imports libraries that only other models need
        patch.setattr("transformers.dynamic_module_utils.get_imports", lambda _: [])
        return families.export_with_optimum(fitted.source, folder, "text-generation-with-past", trust_remote_code=True)


def graph_inputs(model, tokens):
    """For the block after `tokens`, with nothing cached."""
    positions = np.arange(len(tokens) - 1 + BLOCK)[None]
    return {
        "inputs_embeds": block_drafts.block_embeds(model, tokens, [-1]).numpy(),
        "hidden_states": support.reference_features(model, tokens[:-1], TAPS)[None].numpy(),
        "position_ids": positions,
        "attention_mask": np.ones_like(positions),
        "beam_idx": np.zeros(1, np.int32),
    }


def spied_rows(engine, prompt, rows_for):
    """Its logits, and those of `rows_for(tokens)`, at every node of the steps that had room for a whole block."""
    spy = DraftSpy(engine, prompt, 30)
    calls = [call for call in spy.calls if len(call[0]) < len(prompt) + 30 - BLOCK]
    assert spy.result.stats.accepted < spy.result.stats.drafted and len({len(call[0]) for call in calls}) > 5
    block = functools.cache(lambda tokens: rows_for(list(tokens)))
    return np.array([call[2] for call in calls]), np.array([block(tuple(t))[len(path)] for t, path, _ in calls])


@pytest.mark.parametrize("prompt", [[5], LONG_PROMPT])
def test_its_logits_match_optimum_intels_graph(fitted, optimum_export, runner, prompt):
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    graph = ov.Core().compile_model(optimum_export / "openvino_model.xml", "CPU", exact)

    def rows_for(tokens):
        inputs = graph_inputs(fitted.model, tokens)
        return graph.create_infer_request().infer(inputs)[0][0] @ fitted.model.lm_head.weight.numpy().T

    engine = ovspec.Engine(fitted.bundle, exact=True, **CHAIN, **support.RUNNERS[runner])
    found, wanted = spied_rows(engine, prompt, rows_for)
    assert np.abs(found - wanted).max() < (0.3 if runner == "npu" else 2e-3)


def _in_first_layer(rule):
    return lambda layer, anchor, query, key: rule(anchor, query, key) | (layer > 0)


VARIANTS = {
    "z-lab, sliding": (zlab_config(**SLIDING), _in_first_layer(lambda a, q, k: (k <= q) & (k > q - WINDOW))),
    "z-lab, not causal": (zlab_config(**SLIDING, is_causal=False), _in_first_layer(lambda a, q, k: k > q - WINDOW)),
    "speculators, sliding": (
        speculators_config(block_drafts.layer_config(**SLIDING)),
        _in_first_layer(lambda a, q, k: (k <= q) & (k >= a - WINDOW)),
    ),
    "speculators, own vocabulary, from the anchor": (
        speculators_config(
            block_drafts.layer_config(**SLIDING),
            sliding_window_non_causal=True,
            sample_from_anchor=True,
            draft_vocab_size=256,
        ),
        _in_first_layer(lambda a, q, k: k >= a - WINDOW),
    ),
}


@pytest.mark.parametrize("weights", ["fp32", pytest.param("int8", marks=needs_kernels)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_layout_and_flag_takes_effect(zoo, variant, weights, tmp_path):
    (config, sees), model, tensors = VARIANTS[variant], zoo.reference("qwen3"), block_drafts.dflash_tensors()
    lm_head, first_scored = model.lm_head.weight, 0 if config.get("sample_from_anchor") else 1
    if config.get("draft_vocab_size") == 256:
        tensors |= {name: support.head_tensors()[name] for name in ("d2t", "t2d", "lm_head.weight")}
        lm_head = tensors["lm_head.weight"]
    elif "speculators" in variant:
        tensors |= {"lm_head.weight": lm_head.clone(), "embed_tokens.weight": model.model.embed_tokens.weight.clone()}
    source = support.write_head(tmp_path / "draft", config, tensors)
    bundle = ovspec.convert(zoo.target("qwen3", weights), tmp_path / "b", dflash=source)

    def rows_for(tokens):
        features = support.reference_features(model, tokens[:-1], TAPS)
        embeds = block_drafts.block_embeds(model, tokens, [-1])
        states = block_drafts.dflash_states(tensors, features, embeds, torch.tensor([len(features)]), sees)
        return (states[0, first_scored:] @ lm_head.T).numpy()

    route = {"exact": True} if weights == "fp32" else {"kernels": "ovspec"}
    engine = ovspec.Engine(bundle, drafter="dflash", draft_tokens=BLOCK - first_scored, **route)
    assert logit_error(*spied_rows(engine, LONG_PROMPT, rows_for)) < (1e-4 if weights == "fp32" else 0.08)


def test_a_fitted_draft_is_accepted_on_every_runner(fitted, runner):
    engine = ovspec.Engine(fitted.bundle, exact=True, **CHAIN, **support.RUNNERS[runner])
    assert tokens_per_pass(engine, fitted.texts) > FLOOR
    assert tokens_per_pass(engine, fitted.texts[::-1]) > FLOOR  # from cached prefixes
    assert engine.blocks_in_use == 0 and ("dflash on CPU" in engine.description) == (runner == "npu")


def test_the_gpus_graph_accepts_as_much(fitted, monkeypatch):
    monkeypatch.setattr(Device, "picks_tokens", True)
    assert tokens_per_pass(ovspec.Engine(fitted.bundle, **CHAIN | {"exact": True}), fitted.texts) > FLOOR


def test_it_never_changes_the_text(fitted, runner):
    check_a_fitted_drafter(fitted, **support.RUNNERS[runner])


def test_taps_that_are_off_by_a_layer_or_a_position_fall_below_the_floor(zoo, fitted, tmp_path, monkeypatch):
    later = [tap + 1 for tap in TAPS]
    shifted = ovspec.convert(zoo.target("qwen3", "fp32"), tmp_path / "b", dflash=fitted.source, hidden_layers=later)
    assert tokens_per_pass(ovspec.Engine(shifted, exact=True, **CHAIN), fitted.texts) < FLOOR
    engine = ovspec.Engine(fitted.bundle, exact=True, **CHAIN)
    features = engine._core.runner.features

    def one_late(cache, start, stop):
        return features(cache, 0, stop)[np.maximum(np.arange(start, stop) - 1, 0)]

    monkeypatch.setattr(engine._core.runner, "features", one_late)
    assert tokens_per_pass(engine, fitted.texts) < FLOOR


def test_genai_accepts_about_as_much_from_the_same_checkpoint(zoo, fitted, optimum_export):
    genai = pytest.importorskip("openvino_genai")
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    draft = genai.draft_model(str(optimum_export), "CPU", **exact)
    target = str(zoo.target("qwen3", "fp32") / "target")
    peer = genai.LLMPipeline(target, "CPU", draft_model=draft, scheduler_config=scheduler, **exact)
    accepted = 0
    for text in fitted.texts:
        prompt = ov.Tensor(np.array([text[:PROMPT_LENGTH]]))
        result = peer.generate(prompt, max_new_tokens=ANSWER_LENGTH, num_assistant_tokens=BLOCK - 1)
        assert result.tokens[0] == text[PROMPT_LENGTH:]
        accepted += result.extended_perf_metrics.get_num_accepted_tokens()
    engine = ovspec.Engine(fitted.bundle, exact=True, **CHAIN)
    requests = [engine.add_request(text[:PROMPT_LENGTH], max_new_tokens=ANSWER_LENGTH) for text in fitted.texts]
    assert sum(request.result().stats.accepted for request in requests) == pytest.approx(accepted, rel=0.1)


def test_optimum_intels_export_converts_as_its_checkpoint_does(zoo, fitted, optimum_export, tmp_path):
    done = support.run_command("convert", zoo.target("qwen3", "fp32"), "--dflash", optimum_export, "-o", tmp_path / "b")
    assert "Acceptance check" in done.stderr
    assert tokens_per_pass(ovspec.Engine(tmp_path / "b", exact=True, **CHAIN), fitted.texts) > FLOOR


def test_runners_up_are_offered_and_raise_the_acceptance(zoo, fitted, tmp_path):
    tensors = {name: value + 0.3 * value.std() * torch.randn_like(value) for name, value in fitted.tensors.items()}
    source = support.write_head(tmp_path / "blurred", zlab_config(), tensors)
    bundle = ovspec.convert(zoo.target("qwen3", "fp32"), tmp_path / "b", dflash=source)
    chain, tree = (
        tokens_per_pass(
            ovspec.Engine(bundle, exact=True, drafter="dflash", draft_tokens=15, draft_shape=shape), fitted.texts
        )
        for shape in ("chain", "tree")
    )
    assert tree > 1.1 * chain


@needs_kernels
@pytest.mark.parametrize("options", [{"kernels": "ovspec"}, {"draft_ov_config": {"PERFORMANCE_HINT": "LATENCY"}}])
def test_it_runs_beside_a_target_on_the_kernels_and_changes_no_bit(fitted, int8, options):
    plain = ovspec.Pipeline(int8, drafter="none")
    texts = [text[:PROMPT_LENGTH] for text in fitted.texts]
    wanted = [plain.generate(prompt, max_new_tokens=40, temperature=0.3, seed=1, logprobs=1) for prompt in texts]
    for shape in ({}, {"draft_tokens": 9, "draft_shape": "tree"}):
        engine = ovspec.Engine(int8, **options, **shape)
        assert "dflash" in engine.description and ("the draft on OpenVINO" in engine.description) != (
            "kernels" in options
        )
        requests = [
            engine.add_request(prompt, max_new_tokens=40, temperature=0.3, seed=1, logprobs=1) for prompt in texts
        ]
        assert [request.result().logprobs for request in requests] == [result.logprobs for result in wanted]
    assert sum(request.result().stats.accepted for request in requests) > 0


@needs_kernels
def test_it_runs_on_the_kernels_beside_a_target_on_the_npu_and_never_on_the_npu(fitted, int8):
    engine = ovspec.Engine(int8, emulate_npu=True, **CHAIN)
    assert "the draft on ovspec kernels" in engine.description and tokens_per_pass(engine, fitted.texts) > 1.3
    with pytest.raises(DeviceError, match="cannot run on the NPU"):
        ovspec.Engine(int8, emulate_npu=True, device="NPU", draft_device="NPU")


@pytest.mark.parametrize("weights", ["fp32", pytest.param("int8", marks=needs_kernels)])
def test_values_beyond_fp16_are_scaled_down_and_change_nothing(zoo, fitted, weights, tmp_path):
    """A norm undoes the factor on `fc`, and the last layer's huge output only has to stay in range."""
    tensors = fitted.tensors | {"fc.weight": fitted.tensors["fc.weight"] * 2**14}
    tensors["layers.1.mlp.down_proj.weight"] = tensors["layers.1.mlp.down_proj.weight"] * 2**15
    source = support.write_head(tmp_path / "huge", zlab_config(), tensors)
    bundle = ovspec.convert(zoo.target("qwen3", weights), tmp_path / "b", dflash=source)

    def rows_for(tokens):
        features = support.reference_features(fitted.model, tokens[:-1], TAPS)
        embeds = block_drafts.block_embeds(fitted.model, tokens, [-1])
        states = block_drafts.dflash_states(tensors, features, embeds, torch.tensor([len(features)]))
        return fitted.model.lm_head(states[0, 1:]).numpy()

    engine = ovspec.Engine(bundle, **CHAIN, **({"exact": True} if weights == "fp32" else {"kernels": "ovspec"}))
    assert logit_error(*spied_rows(engine, LONG_PROMPT, rows_for)) < (1e-3 if weights == "fp32" else 0.15)
    assert largest_activation(bundle, fitted) < 65504


def largest_activation(bundle, fitted):
    """Of what any projection or residual sum of the stored graph gives, on one of the texts."""
    core, text = ov.Core(), fitted.texts[0]
    model = core.read_model(bundle / "draft" / "openvino_model.xml")
    values = [node.output(0) for node in model.get_ops() if node.get_type_name() in ("MatMul", "Add")]
    model.add_outputs([value for value in values if value.get_partial_shape()[-1] == support.WIDTH])
    inputs = graph_inputs(fitted.model, text)
    outputs = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)
    return max(np.abs(value).max() for value in outputs.values())


@pytest.mark.parametrize(
    ("config", "extra", "options", "message"),
    [
        (zlab_config(), {"markov.weight": torch.ones(2)}, {}, "markov.weight"),
        (
            zlab_config(dflash_config={"mask_token_id": 3, "input_embedding_scale": 2.0}),
            {},
            {},
            "input_embedding_scale",
        ),
        (zlab_config(rope_parameters={"partial_rotary_factor": 0.25}), {}, {}, "partial_rotary_factor"),
        (zlab_config(rope_parameters={"full_attention": {"rope_theta": 1e6}}), {}, {}, "each kind of layer"),
        (zlab_config(rope_scaling={"rope_type": "yarn"}), {}, {}, "has no factor"),
        (zlab_config(dflash_config={}), {}, {}, "mask_token_id"),
        (zlab_config(architectures=["DFlash2DraftModel"]), {}, {}, "DFlash2DraftModel"),
        (zlab_config(num_target_layers=36), {}, {}, "layer count is 36, not 6"),
        (speculators_config(draft_vocab_size=256), {}, {}, "no d2t"),
        (zlab_config(), {}, {"hidden_layers": [1]}, "reads 2 layers"),
        (zlab_config(), {}, {"rope_theta": 5}, "Add --eagle3"),
        (zlab_config(), {}, {"mtp": True}, "one draft"),
        (support.head_config(), {}, {}, "Give it with --eagle3"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(zoo, tmp_path, config, extra, options, message):
    source = support.write_head(tmp_path / "draft", config, block_drafts.dflash_tensors() | extra)
    with pytest.raises((InputError, ModelError), match=message):
        ovspec.convert(zoo.target("qwen3", "fp32"), tmp_path / "b", dflash=source, **options)


def test_only_a_new_kind_of_draft_gets_the_new_format_version(fitted, tiny):
    assert [read_json(bundle / "ovspec.json")["format_version"] for bundle in (fitted.bundle, tiny)] == [2, 1]
