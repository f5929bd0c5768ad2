"""The real starter pair. Equal text proves nothing about a drafter, so these check acceptance too."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ovspec
import support
from drafting import DraftSpy
from ovspec.text.prompt_file import built_in_prompts
from ovspec.utils.files import shipped

PROMPTS = [entry.prompt for entry in built_in_prompts()][:5]
FIXED = {"drafter": "eagle3", "draft_tokens": 3}


@pytest.fixture(scope="module")
def engines(starter):
    return functools.cache(lambda **options: ovspec.Engine(starter, max_context=512, **options))


def answers(engine, count=48, **options):
    return [engine.add_request(prompt, max_new_tokens=count, **options).result() for prompt in PROMPTS]


def tokens_per_pass(results):
    return sum(r.stats.tokens_per_pass * r.stats.target_passes for r in results) / sum(
        r.stats.target_passes for r in results
    )


@pytest.mark.slow
def test_fp32_gives_transformers_tokens_at_1_to_7_drafts(tmp_path):
    bundle = ovspec.convert(support.STARTER, tmp_path / "b", eagle3=True, weight_format="fp32")
    model = support.reference_model(support.STARTER)
    options = {"drafter": "eagle3", "draft_tokens": 7, "exact": True}
    pipes = [ovspec.Pipeline(bundle, pipeline=pipeline, **options) for pipeline in ("stateful", "batching")]
    prompts = [pipes[0].encode(prompt) for prompt in PROMPTS[:3]]
    wanted = [support.reference_greedy(model, prompt, 32) for prompt in prompts]
    for drafts in range(1, 8):
        result = pipes[drafts % 2].generate(prompts[drafts % 3], max_new_tokens=32, max_draft_tokens=drafts)
        assert result.token_ids == wanted[drafts % 3]
        assert result.stats.tokens_per_pass > 1.4
    del pipes
    shutil.rmtree(bundle, ignore_errors=True)


def test_at_default_settings_drafts_and_batching_change_no_bit(engines):
    def logprobs(results):
        return [[entry.logprob for entry in result.logprobs] for result in results]

    wanted = logprobs(answers(engines(drafter="none"), logprobs=0))
    # How much `auto` drafts depends on the machine's speed, so only fixed numbers have a floor on acceptance.
    assert logprobs(answers(engines(), logprobs=0)) == wanted
    alone = answers(engines(draft_tokens=4, draft_shape="tree"), logprobs=0)
    assert logprobs(alone) == wanted and sum(result.stats.accepted for result in alone) > 20
    engine = engines(draft_tokens=2)
    together = [engine.add_request(prompt, max_new_tokens=48, logprobs=0) for prompt in PROMPTS]
    assert logprobs(request.result() for request in together) == wanted
    assert all(request.result().stats.accepted for request in together)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"pipeline": "batching"}, id="paged"),
        pytest.param({"emulate_npu": True}, id="npu", marks=pytest.mark.slow),
        pytest.param({"emulate_npu": True, "draft_device": "CPU"}, id="npu, draft on the cpu", marks=pytest.mark.slow),
    ],
)
def test_every_runner_has_the_stateful_ones_text_and_acceptance(engines, options):
    reference = engines(pipeline="stateful", exact=True, **FIXED)
    wanted, results = answers(reference, 32, logprobs=2), answers(engines(exact=True, **options, **FIXED), 32)
    for expected, result in zip(wanted, results, strict=True):
        for entry, token in zip(expected.logprobs, result.token_ids, strict=False):
            if token != entry.token_id:
                assert entry.logprob - dict(entry.top)[token] < 0.05
                break
    assert tokens_per_pass(wanted) > 2.1
    assert tokens_per_pass(results) == pytest.approx(tokens_per_pass(wanted), rel=0.03)

    spies = [DraftSpy(engine, PROMPTS[0], 12) for engine in (reference, engines(exact=True, **options, **FIXED))]
    assert spies[0].result.stats.accepted < spies[0].result.stats.drafted
    for (*context, logits), (*same_context, other) in zip(spies[0].calls, spies[1].calls, strict=True):
        assert context == same_context and np.abs(logits - other).max() < 0.15


@pytest.mark.parametrize("pipeline", ["stateful", "batching"])
def test_a_warm_cache_gives_a_cold_runs_text_and_drafts(engines, pipeline):
    engine = engines(pipeline=pipeline, exact=True, **FIXED)

    def run(prompt):
        result = engine.add_request(prompt, max_new_tokens=40).result()
        return result.text, result.stats.accepted, result.stats.target_passes, result.stats.cached_prompt_tokens

    first = [{"role": "user", "content": PROMPTS[0]}]
    second = [*first, {"role": "assistant", "content": run(first)[0]}, {"role": "user", "content": "And in winter?"}]
    prompts = [first, first, second, PROMPTS[1]]
    warm = [run(prompt) for prompt in prompts]
    assert warm[1][3] >= 32 and warm[2][3] >= 64
    for prompt, outcome in zip(prompts, warm, strict=True):
        engine.clear_cache()
        assert run(prompt) == (*outcome[:3], 0)


def test_the_head_resumes_at_full_acceptance_after_a_schedule_paused_it(starter):
    engine = ovspec.Engine(starter, drafter="eagle3", draft_schedule={1: 3}, exact=True)
    steady = DraftSpy(engine, PROMPTS[1], 60)

    def crowd(request):
        if len(request.token_ids) > 6 and not others:
            others.append(engine.add_request("Hello", max_new_tokens=20, ignore_eos=True))

    others = []
    paused = DraftSpy(engine, PROMPTS[1], 60, crowd)
    assert paused.result.stats.target_passes > steady.result.stats.target_passes + 5
    wanted = {(len(tokens), tuple(drafts)): logits for tokens, drafts, logits in steady.calls}
    errors = [
        np.abs(wanted[key] - logits).max()
        for tokens, drafts, logits in paused.calls[-12:]
        if (key := (len(tokens), tuple(drafts))) in wanted
    ]
    assert errors and max(errors) < 0.01


def test_sampling_keeps_acceptance_and_drafts_carry_the_mark(engines):
    engine = engines(**FIXED)
    greedy = tokens_per_pass(answers(engine, 80))
    # Each CPU samples a text of its own. Over 20 seeds and keys, they kept 0.73 to 0.85 of greedy's tokens a pass.
    floor = 0.65 * greedy
    assert tokens_per_pass(answers(engine, 80, temperature=0.7, seed=0)) > floor
    marked = answers(engine, 200, temperature=0.8, watermark_key=99, seed=0, ignore_eos=True)
    assert tokens_per_pass(marked) > floor
    tokens = [token for result in marked for token in result.token_ids]  # one answer alone may leave few choices
    assert ovspec.detect(tokens, 99).p_value < 1e-6 < ovspec.detect(tokens, 98).p_value


def test_stepping_speculates(starter):
    pipe = ovspec.Pipeline(starter, **FIXED)
    session = pipe.session()
    session.prefill(pipe.encode(PROMPTS[1]))
    assert sum(session.decode_one().from_draft for _ in range(30)) > 12 and session.stats.target_passes < 18


def altered_head(tmp_path, **config):
    head = shutil.copytree(shipped("starter-head"), tmp_path / "head")
    stored = json.loads((head / "config.json").read_text(encoding="utf-8"))
    del stored["ovspec"]
    (head / "config.json").write_text(json.dumps(stored | config), encoding="utf-8")
    return head


@pytest.mark.slow
def test_shuffled_fc_rows_get_a_warning(starter, tmp_path, logged):
    head = altered_head(tmp_path)
    tensors = {name: value.clone() for name, value in load_file(head / "model.safetensors").items()}
    tensors["fc.weight"] = tensors["fc.weight"][torch.randperm(576, generator=torch.Generator().manual_seed(0))]
    save_file(tensors, head / "model.safetensors")
    ovspec.convert(starter, tmp_path / "b", eagle3=head)
    assert "accepts almost nothing" in logged.text


@pytest.mark.slow
def test_a_wrong_rope_base_can_be_overridden_and_the_check_says_which_is_better(starter, tmp_path, logged):
    head = altered_head(tmp_path, rope_theta=2)
    ovspec.convert(starter, tmp_path / "a", eagle3=head)
    assert "convert again with --rope-theta 10000" in logged.text
    logged.clear()
    ovspec.convert(starter, tmp_path / "b", eagle3=head, rope_theta=100000)
    assert "Keeping the first" in logged.text and "accepts almost nothing" not in logged.text
