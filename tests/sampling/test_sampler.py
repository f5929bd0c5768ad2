from collections import Counter

import numpy as np
import pytest
import torch

from ovspec import InputError
from ovspec.sampling.options import DecodingOptions
from ovspec.sampling.sampler import Sampler

LOGITS = np.log(np.float32([0.05, 0.4, 0.1, 0.3, 0.15]))


def picks(count=300, logits=LOGITS, tokens=(0,), **options):
    samplers = (Sampler(DecodingOptions.parse(options | {"seed": seed}), 1) for seed in range(count))
    return {sampler.pick(logits, tokens) for sampler in samplers}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, {1}),
        ({"temperature": 1}, {0, 1, 2, 3, 4}),
        ({"temperature": 1e-30}, {1}),
        ({"top_k": 2}, {1, 3}),
        ({"top_k": np.uint8(2)}, {1, 3}),
        ({"logit_bias": {np.uint8(1): np.float16(-9)}, "temperature": np.int8(0)}, {3}),
        ({"top_p": 0.75}, {1, 3, 4}),
        ({"top_p": 0.01}, {1}),
        ({"min_p": 0.2}, {1, 2, 3, 4}),
        ({"top_k": 3, "top_p": 0.8}, {1, 3}),
        ({"logit_bias": {1: -np.inf}}, {3}),
        ({"logit_processors": [lambda tokens, logits: -logits]}, {0}),
    ],
)
def test_filters(options, kept):
    assert picks(**options) == kept


def test_repetition_counts_the_prompt_and_the_other_penalties_do_not():
    assert picks(1, tokens=[1], repetition_penalty=2) == {3}
    assert picks(1, tokens=[1], presence_penalty=2, frequency_penalty=2) == {1}
    assert picks(1, tokens=[0, 1, 1], presence_penalty=0.2) == {1}
    assert picks(1, tokens=[0, 1, 1], frequency_penalty=0.2) == {3}


def test_the_models_defaults_apply_only_when_asked_for():
    config = {"do_sample": True, "temperature": 0.6, "top_k": 20}
    assert DecodingOptions.parse({}, config).temperature == 0
    chosen = DecodingOptions.parse({"sampling": "model", "top_k": 5}, config)
    assert (chosen.temperature, chosen.top_k) == (0.6, 5)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"max_new_tokens": 0},
        {"stop": [""]},
        {"stop": ["\ud800"]},
        {"regex": "a", "grammar": "b"},
        {"raw": True, "system": "x"},
        {"watermark_context_width": 2},
        {"temprature": 1},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError):
        DecodingOptions.parse(options)


def test_frequencies_fit_the_targets_softmax_at_every_position(zoo):
    engine, model = zoo.engine("llama", "paged", drafter="eagle3", draft_tokens=2), zoo.reference("llama")
    prompt, count = [10, 11, 12], 3000
    options = {"temperature": 0.8, "top_k": 3, "max_new_tokens": 3, "ignore_eos": True}
    requests = [engine.add_request(prompt, seed=seed, **options) for seed in range(count)]
    seen = Counter(tuple(request.result().token_ids) for request in requests)
    assert sum(request.result().stats.drafted for request in requests) > count / 2
    chances = {(): 1.0}
    for _ in range(3):
        tops = {text: model(torch.tensor([[*prompt, *text]])).logits[0, -1].topk(3) for text in chances}
        chances = {
            (*text, token): chances[text] * chance
            for text, top in tops.items()
            for token, chance in zip(top.indices.tolist(), (top.values / 0.8).softmax(0).tolist(), strict=True)
        }
    assert seen.keys() <= chances.keys()
    chi_square = sum((seen[text] - count * chance) ** 2 / (count * chance) for text, chance in chances.items())
    assert chi_square < 54  # the 99.9th percentile, for 26 degrees of freedom


def test_logprobs_are_the_models_own(zoo, runner):
    engine = zoo.engine("llama", runner, drafter="eagle3", draft_tokens=4)
    result = engine.add_request(
        [10, 11], max_new_tokens=5, temperature=1.5, seed=0, logprobs=2, ignore_eos=True
    ).result()
    wanted = zoo.reference("llama")(torch.tensor([[10, 11, *result.token_ids]])).logits[0, 1:-1].log_softmax(-1)
    assert len(result.logprobs) == 5
    for entry, token, row in zip(result.logprobs, result.token_ids, wanted, strict=True):
        assert entry.token_id == token and entry.logprob == pytest.approx(row[token].item(), abs=0.03)
        assert [top for top, _ in entry.top] == row.topk(2).indices.tolist()
