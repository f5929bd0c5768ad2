"""Sliding-window layers keep only their window, and that changes no bit."""

import random

import pytest

import families
import ovspec
import support
import synthetic

pytestmark = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")

CONTEXT = 8192


@pytest.fixture(scope="module", params=["gemma3", "mistral"])
def bundle(request, tmp_path_factory):
    """Some of its layers slide, or all."""
    folder = tmp_path_factory.mktemp("sliding")
    source = families.write_variant(folder / "source", request.param, max_position_embeddings=CONTEXT)
    return ovspec.convert(source, folder / "bundle")


def text(seed, length):
    return random.Random(seed).choices(range(3, support.VOCAB - 1), k=length)


def answer(engine, prompt, count=3):
    """The logits that its tokens were picked from, and its result."""
    rows = []

    def record(_, logits):
        rows.append(logits.tobytes())
        return logits

    return rows, engine.add_request(prompt, max_new_tokens=count, logit_processors=[record], ignore_eos=True).result()


def test_a_long_text_holds_few_blocks_and_its_next_turn_reuses_it(bundle):
    engine = ovspec.Engine(bundle, kernels="ovspec")
    windows = engine._core.runner.windows
    prompt = text(0, 7000)
    request = engine.add_request(prompt, max_new_tokens=400, ignore_eos=True)
    most_used = 0
    while not request.is_finished:
        engine.step()
        most_used = max(most_used, windows.used)
    assert most_used <= 6 and windows.size < len(prompt) / 32 / 2 and engine._core.blocks_in_use == 0

    fresh = ovspec.Engine(bundle, kernels="ovspec")
    for turn in ([*prompt, *request.result().token_ids, 5], [*prompt[:-4], 6]):
        rows, result = answer(engine, turn)
        assert result.stats.cached_prompt_tokens > len(turn) - 48
        fresh._core.clear_prefix_cache()
        assert rows == answer(fresh, turn)[0]


def test_a_shared_prefix_whose_window_is_gone_is_read_once_more_and_then_kept(bundle):
    engine = ovspec.Engine(bundle, kernels="ovspec", drafter="none")
    system = text(1, 320)
    prompts = [system + text(seed, 3500) for seed in (2, 3, 4)]
    answers = [answer(engine, prompt) for prompt in prompts]
    assert [result.stats.cached_prompt_tokens for _, result in answers] == [0, 0, 320]
    assert answers[-1][0] == answer(ovspec.Engine(bundle, kernels="ovspec", drafter="none"), prompts[-1])[0]


def test_sequences_wait_while_the_windows_have_no_room(bundle, monkeypatch):
    monkeypatch.setattr("ovspec.backends.kernels.sliding.available_memory", lambda: 0)
    engine = ovspec.Engine(bundle, kernels="ovspec")
    prompts = [text(seed, 300) for seed in range(5)]
    requests = [engine.add_request(prompt, max_new_tokens=40, ignore_eos=True) for prompt in prompts]
    together = [request.result().token_ids for request in requests]
    assert engine._core.runner.windows.size <= 24
    assert together == [answer(engine, prompt, 40)[1].token_ids for prompt in prompts]
