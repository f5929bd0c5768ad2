"""The NPU's stateless graphs, emulated, against the reference interpreter of the same weights."""

import random

import numpy as np
import pytest

import families
import ovspec
import support
from ovspec.backends.npu.stateless_runner import StatelessRunner
from ovspec.backends.runner import SequenceInput
from ovspec.bundles.description import read_model
from ovspec.bundles.layout import DESCRIPTION
from ovspec.graph.reference import Reference, Rows
from ovspec.utils.logit_error import logit_error

RECURRENT = ("lfm2", "lfm2, experts", "qwen3.5", "qwen3.5, experts, odd sizes")
OTHERS = ("gemma2", "qwen3, experts in one layer", "mixtral", "granite, experts", "gpt-oss", "gemma4-experts")
CONTEXT = 256


def load(folder, variant, weight_format="fp32", exact=True, **changes):
    source = families.write_variant(folder / "source", variant, **changes)
    bundle = ovspec.convert(source, folder / "bundle", weight_format=weight_format, device="NPU")
    engine = ovspec.Engine(bundle, emulate_npu=True, exact=exact, drafter="lookup", max_context=CONTEXT)
    assert isinstance(engine._core.runner, StatelessRunner)
    model = read_model(bundle / "target")
    return engine, lambda text: Reference(model).run(Rows.of_texts([text]), [model.logits])[0]


def worst_error(runner, reference, seed, steps):
    """Over prompts that share prefixes, drafts that are partly accepted, and passes that are never committed."""
    rng = random.Random(seed)
    text = []
    errors = []

    def tokens(count):
        return [rng.randrange(3, 390) for _ in range(count)]

    def forward(cache, new, num_scored):
        wanted = reference(cache.tokens + new)[-num_scored:]
        errors.append(logit_error(runner.forward([SequenceInput(cache, new, num_scored, True)])[0].logits, wanted))

    for _ in range(3):
        text = text[: rng.choice([len(text), len(text) * 3 // 4])][:100] + tokens(rng.choice([2, 30, 70]))
        cache = runner.open(text[:-1], prompt_length=len(text))
        forward(cache, text[cache.length :], 1)
        runner.commit(cache, cache.length)
        for _ in range(steps):
            start = cache.length
            for _ in range(rng.choice([1, 1, 2])):
                count = rng.choice([1, 1, 3, 8])
                forward(cache, tokens(count), count)
            runner.commit(cache, rng.randint(start + 1, cache.length))
        text = list(cache.tokens)
        runner.release(cache)
    return max(errors)


@pytest.mark.parametrize("variant", [*RECURRENT, *OTHERS])
def test_any_passes_give_the_references_logits(variant, tmp_path):
    engine, reference = load(tmp_path, variant)
    assert worst_error(engine._core.runner, reference, seed=len(variant), steps=5) < 2e-3
    assert ("chains" if variant in RECURRENT else "trees") in engine.description


@pytest.mark.parametrize("weight_format", ["int4", "int8"])
def test_experts_are_picked_while_they_are_compressed(weight_format, tmp_path):
    engine, reference = load(tmp_path, "gpt-oss", weight_format, num_local_experts=16, intermediate_size=256)
    assert worst_error(engine._core.runner, reference, seed=1, steps=4) < 0.02


def test_a_state_in_fp16_stays_close(tmp_path):
    engine, reference = load(tmp_path, "qwen3.5", exact=False)
    assert worst_error(engine._core.runner, reference, seed=2, steps=5) < 0.1


def test_a_recurrent_state_is_reused_across_turns(tmp_path):
    engine, reference = load(tmp_path, "qwen3.5")
    text = np.random.default_rng(0).integers(3, support.VOCAB - 1, 100).tolist()
    first = engine.add_request(text, max_new_tokens=10).result()
    cached = []
    for prompt in ([*text, *first.token_ids, 5], [*text[:95], 6], [*text[:50], 7]):
        result = engine.add_request(prompt, max_new_tokens=1).result()
        assert result.token_ids == [reference(prompt)[-1].argmax()]
        cached.append(result.stats.cached_prompt_tokens)
    assert cached == [109, 92, 0]


def test_an_export_that_ovspec_did_not_build_is_refused_with_the_fix(tmp_path):
    bundle = ovspec.convert(families.write_variant(tmp_path / "source", "lfm2"), tmp_path / "bundle")
    (bundle / "target" / DESCRIPTION).unlink()
    with pytest.raises(ovspec.DeviceError, match=r"recurrent layers.*Convert the original model"):
        ovspec.Engine(bundle / "target", emulate_npu=True)
