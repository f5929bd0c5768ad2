"""Ctrl-C at any moment. It is raised from a trace function, at seeded lines of ovspec's own code."""

import contextlib
import os
import random
import sys
import threading
from collections import Counter

import pytest

import ovspec
import support

SOURCE = os.path.dirname(ovspec.__file__)
PROMPT = [*range(10, 50), *range(10, 30)]
OPTIONS = {"max_new_tokens": 7, "ignore_eos": True, "temperature": 0.7, "seed": 1}
TRIES = int(os.environ.get("OVSPEC_TEST_INTERRUPTS", 12))  # for each way in, on each route

# Python reports an interrupt in a finaliser, and goes on.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def traced(work, target=None):
    """Counts each line's visits. At `target`, which is a line and a visit, it raises `KeyboardInterrupt`."""
    visits = Counter()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        line = frame.f_code.co_filename, frame.f_lineno
        visits[line] += event == "line"
        if (line, visits[line]) == target:
            raise KeyboardInterrupt  # which also ends the tracing
        return trace

    before = sys.gettrace()
    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.settrace(trace)
            work()
        finally:
            sys.settrace(before)
    return +visits


def moments(work, seed):
    """Every line is as likely as any other, however seldom it runs."""
    chance, visits = random.Random(seed), traced(work)
    lines = chance.sample(sorted(visits), min(TRIES, len(visits)))
    return [(line, chance.randint(1, visits[line])) for line in lines]


def from_another_thread(work):
    """A lock that was never released would still let its own thread in."""
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(60)
    assert results, "The engine is wedged."
    return results[0]


def load(kind, zoo, route):
    trees = {"draft_tokens": 4, "draft_shape": "tree"}
    if route == "kernels":
        return kind(zoo.target("llama", "int8"), kernels="ovspec")
    if route == "recurrent kernels":
        return kind(zoo.mtp().source, kernels="ovspec", **trees)
    if route == "recurrent":
        return kind(zoo.mtp().bundle, exact=True, draft_tokens=2)
    if route == "dflash":
        return kind(zoo.dflash().bundle, exact=True, draft_tokens=3)
    return kind(zoo.bundle("llama"), exact=True, **support.RUNNERS[route], **trees)


@pytest.fixture(params=[*support.RUNNERS, "kernels", "recurrent kernels", "recurrent", "dflash"])
def route(request):
    return request.param


def test_a_pipeline_is_usable_and_holds_no_block(zoo, route):
    pipe = load(ovspec.Pipeline, zoo, route)
    wanted = pipe.generate(PROMPT, **OPTIONS).token_ids

    def generate():
        pipe.clear_cache()
        pipe.generate(PROMPT, **OPTIONS, prediction="a guess")

    def drop_a_stream():
        stream = pipe.stream(PROMPT, **OPTIONS)
        next(stream), next(stream)

    def close_a_session():
        with pipe.session(**OPTIONS) as session:
            session.prefill(PROMPT)
            session.decode_one(), session.decode_one()

    for seed, work in enumerate((generate, drop_a_stream, close_a_session)):
        for moment in moments(work, seed):
            traced(work, moment)
            assert from_another_thread(lambda: pipe.generate(PROMPT, **OPTIONS)).token_ids == wanted, moment
            assert pipe._core.blocks_in_use == 0 and not pipe._core.has_work, moment


def test_an_engines_requests_go_on_to_the_same_tokens(zoo, route):
    engine = load(ovspec.Engine, zoo, route)
    prompts = [PROMPT, PROMPT[:40], [5, 6]]
    wanted = [engine.add_request(prompt, **OPTIONS).result().token_ids for prompt in prompts]
    num_failed = 0

    def finish():
        while engine.has_pending_requests():
            engine.step()

    requests = [engine.add_request(prompt, **OPTIONS) for prompt in prompts]
    for moment in moments(finish, 0):
        requests = [engine.add_request(prompt, **OPTIONS) for prompt in prompts]
        traced(finish, moment)
        finish()
        failed = [request for request in requests if request.error]
        assert len(failed) <= 1 and all("middle of a token" in str(request.error) for request in failed), moment
        for request, tokens in zip(requests, wanted, strict=True):
            assert request.error or request.result().token_ids == tokens, moment
        assert engine.blocks_in_use == 0, moment
        num_failed += len(failed)
    assert num_failed < TRIES / 2


def test_a_session_goes_on_with_no_token_lost(tiny):
    pipe = ovspec.Pipeline(tiny, exact=True, draft_tokens=3)
    wanted = PROMPT + pipe.generate(PROMPT, **OPTIONS).token_ids
    session = pipe.session(**OPTIONS)

    def decode():
        while not session.decode_one().finished:
            pass

    def start():
        session.reset()
        session.prefill(PROMPT)

    start()
    own_lines = [line for line in traced(decode) if line[0].endswith("session.py")]
    for line in own_lines:
        start()
        traced(decode, (line, 2))
        decode()
        assert session.token_ids == wanted, line


def test_a_second_interrupt_during_the_repair_does_no_harm(zoo, monkeypatch):
    engine = load(ovspec.Engine, zoo, "paged")
    wanted = engine.add_request(PROMPT, **OPTIONS).result().token_ids
    request = engine.add_request(PROMPT, **OPTIONS)
    engine.step()

    def interrupt(*_):
        raise KeyboardInterrupt

    for name in ("commit", "reset"):
        monkeypatch.setattr(engine._core.runner, name, interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    monkeypatch.undo()
    assert from_another_thread(request.result).token_ids == wanted and engine.blocks_in_use == 0
