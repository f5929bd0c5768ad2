import contextlib
import gc
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ovspec
import support
from ovspec import InferenceError, InputError
from ovspec.speculation import answer_store

PROMPT = list(range(10, 30))


def failing(monkeypatch, runner, should_fail):
    """Fail after the device has done its work, which is the harder case."""
    infer = runner._call.infer

    def flaky():
        seconds = infer()
        if should_fail():
            raise InferenceError("injected")
        return seconds

    monkeypatch.setattr(runner._call, "infer", flaky)


@pytest.mark.parametrize(
    "options",
    [{"drafter": "eagle3", "draft_tokens": 3}, {}, {"draft_tokens": 6, "draft_shape": "tree"}],
    ids=["chain", "auto", "tree"],
)
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32))
def test_every_request_gets_the_tokens_that_it_gets_alone(zoo, options, seed):
    engine, alone = (
        zoo.engine("llama", "paged", cache_tokens=192, **options),
        zoo.engine("llama", "stateful", drafter="none"),
    )
    chance, shared, preempted = random.Random(seed), list(range(100, 170)), set()
    pending = []
    for index in range(12):
        prompt = shared[: chance.choice([0, 33, 64])] + [chance.randrange(3, 400) for _ in range(chance.randint(1, 40))]
        decoding = {"max_new_tokens": chance.randint(1, 80), "temperature": chance.choice([0, 1]), "seed": index}
        pending.append((prompt, decoding, alone.add_request(prompt, **decoding).result().token_ids))
    added, cancelled = [], set()
    with pytest.MonkeyPatch.context() as patch:
        for runner in (engine._core.runner, engine._core.speculator.drafters[-1].runner):
            failing(patch, runner, lambda: chance.random() < 0.04)
        while pending or engine.has_pending_requests():
            if pending and chance.random() < 0.4:
                prompt, decoding, wanted = pending.pop()
                added.append((engine.add_request(prompt, **decoding), wanted))
            for request, wanted in added:
                if request.is_decoding and chance.random() < 0.2:
                    request.set_draft_tokens(support.scripted(wanted, 6, chance.randrange(7))(request.token_ids))
                if request.is_decoding and "draft_shape" in options and chance.random() < 0.3:
                    request.set_draft_tokens(*support.scripted_trees(wanted, chance.random())(request.token_ids))
                if not request.is_finished and chance.random() < 0.001:
                    request.cancel()
                    cancelled.add(request)
            before = [request.token_ids for request, _ in added]
            try:
                engine.step()
            except InferenceError:
                assert [request.token_ids for request, _ in added] == before
            preempted |= {sequence for sequence in engine._core.scheduler.waiting if sequence.num_generated}
    for request, wanted in added:
        tokens = request.result().token_ids
        assert tokens == (wanted[: len(tokens)] if request in cancelled else wanted)
    assert preempted and engine.blocks_in_use == 0


def test_threads_add_step_draft_and_cancel_on_one_engine(zoo, runner):
    engine = zoo.engine("llama", runner, drafter="eagle3", draft_tokens=7, draft_shape="tree")
    options = {"max_new_tokens": 20, "ignore_eos": True}
    wanted = [engine.add_request([first, 5], **options).result().token_ids for first in range(10, 22)]

    def answer(index):
        request = engine.add_request([10 + index, 5], **options)
        while index % 3 and not request.is_finished:
            engine.step()
            if index % 3 == 1 and len(request.token_ids) > 4:
                request.cancel()
            with contextlib.suppress(InputError):  # it may not be decoding, or another thread's step may have ended it
                request.set_draft_tokens(wanted[index][len(request.token_ids) :][:3])
        return request.result().token_ids

    with ThreadPoolExecutor(6) as threads:
        for index, tokens in enumerate(threads.map(answer, range(12))):
            assert tokens == wanted[index][: max(len(tokens), 5) if index % 3 == 1 else None]
    assert engine.blocks_in_use == 0 and not engine.has_pending_requests()


def test_a_failed_step_keeps_the_proposal_on_every_runner(zoo, runner, monkeypatch):
    engine = zoo.engine("llama", runner, drafter="eagle3", draft_tokens=4)
    wanted = engine.add_request(PROMPT, max_new_tokens=12).result().token_ids
    request = engine.add_request(PROMPT, max_new_tokens=12)
    engine.step()
    request.set_draft_tokens(wanted[1:4])
    failing(monkeypatch, engine._core.runner, iter([True] + [False] * 99).__next__)
    with pytest.raises(InferenceError):
        engine.step()
    assert request.is_decoding and request.token_ids == wanted[:1]
    engine.step()
    assert request.token_ids == wanted[:5] and request.result().token_ids == wanted


def test_a_bad_proposal_changes_nothing(zoo, runner):
    engine = zoo.engine("llama", runner, drafter="none", draft_tokens=3)
    wanted = engine.add_request(PROMPT, max_new_tokens=9).result().token_ids
    request = engine.add_request(PROMPT, max_new_tokens=9)
    with pytest.raises(InputError, match="decoding"):
        request.set_draft_tokens([5])
    engine.step()
    request.set_draft_tokens(wanted[1:3])
    for bad in ([5] * 4, [support.VOCAB], [-1], [1.0], "ab"):
        with pytest.raises(InputError):
            request.set_draft_tokens(bad)
    engine.step()
    assert request.token_ids == wanted[:4]
    request.cancel()
    assert request.result().finish_reason == "cancelled" and engine.blocks_in_use == 0
    with pytest.raises(InputError, match="decoding"):
        request.set_draft_tokens([5])


def test_a_request_that_can_never_fit_is_refused(zoo):
    engine = zoo.engine("llama", "paged", cache_tokens=192)
    with pytest.raises(InputError, match="KV cache holds 192"):
        engine.add_request(PROMPT, max_new_tokens=174)
    assert len(engine.add_request(PROMPT, max_new_tokens=173, ignore_eos=True).result().token_ids) == 173


def test_drafts_are_shed_before_a_request_is_preempted(zoo):
    engine = zoo.engine("llama", "paged", drafter="eagle3", draft_tokens=7, cache_tokens=64)
    requests = [engine.add_request([first, *PROMPT], max_new_tokens=40, ignore_eos=True) for first in (3, 4)]
    while len(requests[0].token_ids) < 11:
        engine.step()
        assert len(engine._core.scheduler.running) == 2
    assert [len(request.result().token_ids) for request in requests] == [40, 40]


def test_one_bad_request_fails_alone(zoo):
    engine = zoo.engine("llama", "paged")
    bad = [lambda tokens, logits: 1 / (25 - len(tokens)) + logits, lambda *_: None, lambda *_: engine.step()]
    failed = [engine.add_request(PROMPT, logit_processors=[processor]) for processor in bad]
    good = engine.add_request(PROMPT, max_new_tokens=20)
    assert good.result().token_ids == support.reference_greedy(zoo.reference("llama"), PROMPT, 20)
    assert all(isinstance(request.error, InputError) for request in failed) and engine.blocks_in_use == 0


def test_a_shared_prefix_is_not_read_again(zoo, runner):
    engine, long = zoo.engine("llama", runner, drafter="eagle3", draft_tokens=4), list(range(200, 300))
    engine.clear_cache()
    cached = [engine.add_request([*long, end], max_new_tokens=2).result().stats.cached_prompt_tokens for end in (5, 6)]
    assert cached == [0, 96 if runner == "paged" else 100]


@pytest.mark.parametrize("weights", ["fp32", "int8"])  # on OpenVINO, and on the kernels
def test_memory_is_flat_over_1000_requests(zoo, tiny, weights, monkeypatch):
    monkeypatch.setattr(answer_store, "MAX_TOKENS", 64)  # so that it is full early on
    engine = ovspec.Engine(tiny if weights == "fp32" else zoo.target("llama", weights), cache_tokens=1024)
    chance = random.Random(0)

    def held_after(count):
        for _ in range(count // 10):
            for request in [
                engine.add_request(chance.choices(range(3, 400), k=40), max_new_tokens=4) for _ in range(10)
            ]:
                request.result()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], psutil.Process().memory_info().rss

    tracemalloc.start()
    settled, later = held_after(200), held_after(800)
    tracemalloc.stop()
    assert later[0] - settled[0] < 100_000
    assert later[1] - settled[1] < 12_000_000  # one block of cache lost for each request would be 40 MB


def test_a_prompt_that_gets_no_memory_fails_alone(tiny, monkeypatch):
    engine = ovspec.Engine(tiny, exact=True, drafter="none")
    grow = engine._core.runner.pool._grow

    def nearly_full(blocks):
        if blocks > 10:
            raise MemoryError
        grow(blocks)

    monkeypatch.setattr(engine._core.runner.pool, "_grow", nearly_full)
    large, small = engine.add_request([7] * 350), engine.add_request(PROMPT, max_new_tokens=5, ignore_eos=True)
    assert len(small.result().token_ids) == 5
    with pytest.raises(InferenceError, match="no memory"):
        large.result()
    assert not engine.has_pending_requests()


def test_an_internal_failure_is_not_blamed_on_the_caller(zoo, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    engine = zoo.engine("llama", "paged")
    requests = [engine.add_request(PROMPT, logit_processors=[exhausted]), engine.add_request(PROMPT)]
    monkeypatch.setattr(requests[1]._sequence._text, "add", lambda token: {}[token])
    for request in requests:
        with pytest.raises(InferenceError):
            request.result()
