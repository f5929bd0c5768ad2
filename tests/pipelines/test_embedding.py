"""In an app: freeing a model, cancelling from another thread, and asyncio."""

import asyncio
import gc
import threading
import weakref

import pytest

import ovspec
import support
from support import HELLO

LONG = {"max_new_tokens": 200, "ignore_eos": True}


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="module")
def pipe(tiny):
    return ovspec.Pipeline(tiny, exact=True)


@pytest.mark.parametrize("closes", [True, False])
@pytest.mark.parametrize("route", [*support.RUNNERS, "default"])
def test_the_models_are_freed_at_once(tiny, starter, no_collector, route, closes):
    pipe = ovspec.Pipeline(starter) if route == "default" else ovspec.Pipeline(tiny, **support.RUNNERS[route])
    runners = [weakref.ref(runner) for runner in (pipe._core.runner, *pipe._core._draft_runners)]
    pipe.generate(HELLO, max_new_tokens=20, regex="[a-z ]{40}", prediction="hello there")
    finished = pipe.stream(HELLO, max_new_tokens=2)
    list(finished)
    with pipe.session() as session:
        session.prefill([5, 6, 7])
        session.decode_one()
    if closes:
        with pipe:
            unfinished = pipe.stream(HELLO, **LONG)
            next(unfinished)
        assert list(unfinished)[-1].finish_reason == "cancelled"
        with pytest.raises(ovspec.InputError, match="closed"):
            pipe.generate(HELLO)
        pipe.close()
    else:
        del pipe
    assert [runner() for runner in runners] == [None, None]


def test_closing_an_engine_cancels_its_requests(tiny):
    with ovspec.Engine(tiny, max_batch_size=1) as engine:
        requests = [engine.add_request(HELLO, **LONG) for _ in range(2)]
        engine.step()
    assert [request.result().finish_reason for request in requests] == ["cancelled"] * 2
    assert not engine.has_pending_requests() and engine.blocks_in_use == 0


def test_another_thread_cancels_a_stream_in_the_middle_of_a_step(pipe):
    def cancel_from_afar(tokens, logits):
        if len(tokens) == len(pipe.encode(HELLO)) + 5:
            thread = threading.Thread(target=stream.cancel)
            thread.start()
            thread.join()  # which would hang if cancelling waited for the step
        return logits

    stream = pipe.stream(HELLO, logit_processors=[cancel_from_afar], **LONG)
    result = list(stream)[-1].result
    assert result.finish_reason == "cancelled" and 5 < len(result.token_ids) < 25 and pipe._core.blocks_in_use == 0


def test_async_streams_run_side_by_side_and_a_cancelled_task_ends_its_answer(pipe):
    async def collect(prompt, started=None):
        text = ""
        async with pipe.astream(prompt, **LONG) as stream:
            async for chunk in stream:
                text += chunk.text
                if started:
                    started.set()
        return text

    async def main():
        started = asyncio.Event()
        doomed = asyncio.create_task(collect("Three", started))
        await started.wait()
        doomed.cancel()
        return await asyncio.gather(collect("One"), collect("Two"))

    assert asyncio.run(main()) == [pipe.generate(prompt, **LONG).text for prompt in ("One", "Two")]
    assert pipe._core.blocks_in_use == 0
