"""`echo` with `logprobs`, as lm-eval scores texts by."""

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient

import families
import ovspec
import support
from serving import app_of

PROMPTS = [np.random.default_rng(size).integers(3, 300, size).tolist() for size in (1, 2, 34, 35, 100)]
SCORING = {"echo": True, "logprobs": 2, "temperature": 0}


def complete(client, **body):
    response = client.post("/v1/completions", json=SCORING | body)
    assert response.status_code == 200, response.text
    return response.json()


def assert_scores_as_transformers(engine, reference, tolerance=2e-3):
    forward, scored_rows = engine.runner.forward, []

    def watched(inputs, pad_to=0):
        scored_rows.extend(entry.num_scored for entry in inputs)
        return forward(inputs, pad_to)

    with pytest.MonkeyPatch.context() as patch, TestClient(app_of(engine)) as client:
        patch.setattr(engine.runner, "forward", watched)
        plain = complete(client, prompt=PROMPTS, max_tokens=3, echo=False, ignore_eos=True)  # it fills the prefix cache
        for length in (0, 3):
            choices = complete(client, prompt=PROMPTS, max_tokens=length, ignore_eos=True)["choices"]
            for prompt, choice, unscored in zip(PROMPTS, choices, plain["choices"], strict=True):
                with torch.no_grad():
                    rows = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
                first, *logprobs = choice["logprobs"]["token_logprobs"]
                assert first is None and len(logprobs) == len(prompt) - 1 + length
                wanted = rows[range(len(rows)), prompt[1:]].tolist()
                assert logprobs[: len(wanted)] == pytest.approx(wanted, abs=tolerance)
                best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1 : len(prompt)]]
                assert best == pytest.approx(rows.max(-1).values.tolist(), abs=tolerance)
                assert not length or choice["logprobs"]["tokens"][-3:] == unscored["logprobs"]["tokens"]
    assert max(scored_rows) <= engine.runner.max_scored_rows and engine.blocks_in_use == 0


def test_every_runner_scores_prompts_a_few_rows_at_a_time(zoo, runner):
    assert_scores_as_transformers(
        zoo.engine("llama", runner)._core, zoo.reference("llama"), 0.05 if runner == "npu" else 2e-3
    )


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"exact": True, "weight_format": "fp32"}, 2e-3), ({"kernels": "ovspec"}, 0.3)]
)
def test_a_recurrent_model_does(tmp_path, options, tolerance):
    source = families.write_variant(tmp_path, "lfm2")
    engine = ovspec.Engine(source, draft_tokens=2, **options)._core
    assert_scores_as_transformers(engine, families.eager_model(source), tolerance)


def test_a_prompt_that_loses_its_cache_halfway_is_scored_once(zoo):
    engine = zoo.engine("llama", "paged")._core
    whole, interrupted = (engine.prepare(PROMPTS[-1], logprobs=0, max_new_tokens=1) for _ in range(2))
    whole.wants_prompt_logprobs = interrupted.wants_prompt_logprobs = True
    engine.result(engine.submit(whole))
    engine.submit(interrupted)
    engine.step()
    assert 0 < len(interrupted.prompt_logprobs) < len(whole.prompt_logprobs)
    engine._repair()
    engine.result(interrupted)
    assert [entry.logprob for entry in interrupted.prompt_logprobs] == pytest.approx(
        [entry.logprob for entry in whole.prompt_logprobs], abs=1e-4
    )


def test_the_entries_join_up_to_the_text_and_an_answer_of_only_eos_has_one(zoo):
    with TestClient(app_of(zoo.engine("llama", "paged")._core)) as client:
        body = {"prompt": "añ 🙂<|im_start|>", "max_tokens": 5}
        (choice,) = complete(client, **body)["choices"]
        texts, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
        assert choice["text"] == "".join(texts) and choice["text"].startswith(body["prompt"])
        assert offsets == [len("".join(texts[:index])) for index in range(len(texts))]
        (ended,) = complete(client, prompt=[5, 6, 7], max_tokens=1, logit_bias={support.EOS: 100})["choices"]
        assert (ended["finish_reason"], len(ended["logprobs"]["token_logprobs"])) == ("stop", 4)
        assert complete(client, prompt=[[5, 6]] * 64, max_tokens=0)["usage"]["total_tokens"] == 128
        too_many = {"prompt": [[5] * 300] * 200, "logprobs": 20}, {"prompt": [[5]] * 257}
        assert [client.post("/v1/completions", json=SCORING | body).status_code for body in too_many] == [400, 400]


def test_stop_token_ids_end_an_answer_as_eos_does(zoo):
    engine = zoo.engine("llama", "paged")
    tokens = engine.add_request([5, 6], max_new_tokens=8, ignore_eos=True).result().token_ids
    result = engine.add_request([5, 6], max_new_tokens=8, ignore_eos=True, stop_token_ids=[tokens[5]]).result()
    assert (result.token_ids, result.finish_reason) == (tokens[: tokens.index(tokens[5])], "stop")
