"""The server's answers, refusals and guards."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from fastapi.testclient import TestClient

import ovspec
import support
from ovspec.sampling.sampler import Sampler
from ovspec.serve.server import exposure_warning
from serving import app_of, serving
from support import HELLO


@pytest.fixture(scope="module")
def server(zoo):
    with serving(zoo.bundle("qwen3"), "--exact") as running:
        yield running


@pytest.fixture(scope="module")
def pipe(zoo):
    return ovspec.Pipeline(zoo.bundle("qwen3"), exact=True, drafter="none")


def test_chat_gives_the_librarys_text(server, pipe):
    options = {"temperature": 0.8, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.3, "stop": ["zz"]}
    wanted = pipe.generate(HELLO, max_new_tokens=30, logit_bias={60: 3}, **options)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}]
    whole = server.chat(parts, max_completion_tokens=30, logit_bias={"60": 3}, **options)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (wanted.text, wanted.finish_reason)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (wanted.prompt_tokens, len(wanted.token_ids))
    *deltas, last = server.chat(
        max_tokens=30, logit_bias={"60": 3}, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(delta.choices[0].delta.content for delta in deltas) == wanted.text
    assert (
        deltas[0].choices[0].delta.role == "assistant" and deltas[-1].choices[0].finish_reason == wanted.finish_reason
    )
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens


def test_completions_choices_and_logprobs(server, pipe):
    answer = server.client.completions.create(
        model="any", prompt=["One", "Two"], n=2, seed=1, temperature=1, logprobs=2
    )
    wanted = [
        pipe.generate(p, raw=True, max_new_tokens=16, temperature=1, seed=s, logprobs=0)
        for p in ("One", "Two")
        for s in (1, 2)
    ]
    assert [choice.text for choice in answer.choices] == [result.text for result in wanted]
    assert answer.choices[0].logprobs.token_logprobs == pytest.approx(
        [entry.logprob for entry in wanted[0].logprobs], abs=1e-3
    )
    entries = server.chat(max_tokens=3, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert len(entries) == 3 and all(entry.logprob == entry.top_logprobs[0].logprob for entry in entries)
    assert [model.id for model in server.client.models.list()] == ["qwen3"]


def test_response_format_and_reasoning(server, pipe):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [{"a": 1}]}}}
    no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
    assert json.loads(server.chat(response_format=schema, extra_body=no_thinking).choices[0].message.content) == {
        "a": 1
    }
    as_object = server.chat(response_format={"type": "json_object"}, max_tokens=4, extra_body=no_thinking)
    assert as_object.choices[0].message.content.startswith("{")
    for kind in ("json_object", "json_schema"):
        beside_the_type = {"type": kind, "schema": {"enum": [[7]]}}
        assert server.chat(response_format=beside_the_type, extra_body=no_thinking).choices[0].message.content == "[7]"
    start, end, letter = map(pipe.tokenizer.token_id, ("<think>", "</think>", "q"))
    bias = {str(start): 100, str(letter): 70, str(end): 40}
    message = server.chat(response_format=schema, logit_bias=bias, presence_penalty=90).choices[0].message
    assert (message.reasoning_content, json.loads(message.content)) == ("q", {"a": 1})


MALFORMED = [
    b"{",
    b"\xff\xfe\x00",
    b"[" * 100000,
    {"messages": []},
    {"messages": "hi"},
    {"messages": [{"role": "robot", "content": "x"}]},
    {"messages": [{"role": "user", "content": "\ud800"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    {"messages": [{"role": "user", "content": "long " * 999}]},
    *(
        {"messages": HELLO} | extra
        for extra in (
            {"tools": [{"type": "function"}]},
            {"watermark_key": 1},
            {"guided_choice": [1]},
            {"temperature": "hot"},
            {"temperature": 10**400},
            {"max_tokens": 0},
            {"n": 99},
            {"seed": [1]},
            {"stop": [1]},
            {"logit_bias": {"99999": 1}},
            {"logit_bias": {"5": "x"}},
            {"top_logprobs": 2},
            {"response_format": {"type": "text", "schema": {"enum": [1]}}},
            {"response_format": {"type": "json_object", "regex": "a"}},
            {"response_format": {"type": "json_object", "schema": support.chained_schema(1100)}},
            {"chat_template_kwargs": {"messages": []}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "banana"}}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": list(range(20000))}}}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": json.loads('{"items":' * 40 + "{}" + "}" * 40)},
                }
            },
        )
    ),
]


@pytest.mark.parametrize("index", range(len(MALFORMED)))
def test_bad_requests_get_400_in_openais_shape(server, index):
    status, body = server.send("/v1/chat/completions", MALFORMED[index])
    assert status == 400 and json.loads(body)["error"].keys() == {"message", "type", "param", "code"}


def test_an_internal_failure_is_a_500(zoo, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    engine = ovspec.Engine(zoo.bundle("qwen3"), drafter="none")._core
    with TestClient(app_of(engine), raise_server_exceptions=False) as client:
        for owner, name in ((Sampler, "pick"), (engine.processor, "prepare_choices")):
            monkeypatch.setattr(owner, name, exhausted)
            response = client.post("/v1/chat/completions", json={"messages": HELLO, "temperature": 1})
            assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")


@pytest.mark.parametrize(("failures", "status"), [(2, 200), (3, 500)])
def test_a_failed_step_is_tried_again_and_the_server_outlives_one_that_keeps_failing(zoo, pipe, failures, status):
    engine = ovspec.Engine(zoo.bundle("qwen3"), exact=True, draft_tokens=3, draft_shape="tree")._core
    infer, outcomes = engine.runner._call.infer, iter([False] * 3 + [True] * failures)

    def flaky():
        seconds = infer()
        if next(outcomes, False):
            raise ovspec.InferenceError("The device is gone.")
        return seconds

    engine.runner._call.infer = flaky
    body, wanted = {"prompt": "One", "temperature": 0}, pipe.generate("One", raw=True, max_new_tokens=16).text
    with TestClient(app_of(engine)) as client:
        first, second = (client.post("/v1/completions", json=body) for _ in range(2))
    assert first.status_code == status and second.json()["choices"][0]["text"] == wanted
    assert first.json()["choices"][0]["text"] == wanted if status == 200 else "device is gone" in first.text
    assert engine.blocks_in_use == 0


def test_guards(server):
    assert (
        server.send("/v1/models", Authorization="Bearer wrong")[0]
        == server.send("/metrics", Authorization="")[0]
        == 401
    )
    assert server.send("/health", Authorization="")[0] == 200
    assert server.send("/v1/completions", {"prompt": "x"}, Origin="http://page.invalid")[0] == 403
    assert server.send("/v1/completions", b"", **{"Content-Length": "5000000"})[0] == 413
    assert (
        exposure_warning("192.0.2.1", [])
        and not exposure_warning("192.0.2.1", ["key"])
        and not exposure_warning("::1", [])
    )


def test_500_requests_from_32_clients(server, pipe):
    conversations = [[{"role": "user", "content": f"Question {i}"}] for i in range(7)]
    options = {"max_tokens": 12, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    wanted = [pipe.generate(messages, max_new_tokens=12, think=False).text for messages in conversations]

    def client(index):
        messages = conversations[index % 7]
        if index % 10 == 0:
            assert server.send("/v1/chat/completions", MALFORMED[index // 10 % len(MALFORMED)])[0] == 400
        elif index % 5 == 1:
            with server.chat(messages, stream=True, extra_body={"ignore_eos": True}) as stream:
                next(stream)
        elif index % 2:
            assert server.chat(messages, **options).choices[0].message.content == wanted[index % 7]
        else:
            assert (
                "".join(d.choices[0].delta.content for d in server.chat(messages, stream=True, **options))
                == wanted[index % 7]
            )

    done, health = threading.Event(), []

    def watch():
        while not done.wait(0.05):
            health.append(server.send("/health")[0])

    with ThreadPoolExecutor(33) as pool:
        watcher = pool.submit(watch)
        try:
            list(pool.map(client, range(500)))
        finally:
            done.set()
        watcher.result()
    server.wait_until_idle()
    assert set(health) == {200} and server.metric("kv_blocks_in_use") == 0
    assert server.metric('requests_total{finish_reason="cancelled"}') > 50


def test_a_watermarking_server_with_a_short_queue_drains(starter):
    with serving(starter, "--watermark-key", 1234, "--max-queue", 1) as server:
        with pytest.raises(openai.BadRequestError, match="n=1"):
            server.chat(n=2)
        for stripping in ({"temperature": 1e-9}, {"temperature": 0}, {"min_p": 1}, {"top_p": 1e-6}, {"top_k": 2}):
            with pytest.raises(openai.BadRequestError, match="watermarks"):
                server.chat(extra_body=stripping)
        at_the_limits = {"temperature": 0.5, "top_p": 0.8, "top_k": 10, "min_p": 0.1}
        assert server.chat(extra_body=at_the_limits).choices[0].message.content
        story = [{"role": "user", "content": "Tell me a story."}]
        # At the limits the mark is faint, and one answer shows it only most of the time.
        free = {"temperature": 1, "top_p": 1, "ignore_eos": True}
        stream = server.chat(story, max_tokens=400, seed=0, stream=True, extra_body=free)
        deltas = [next(stream)]
        with pytest.raises(openai.RateLimitError):
            server.chat()
        if sys.platform != "win32":  # there terminate() is a kill
            server.process.terminate()
        deltas += stream
        assert deltas[-1].choices[0].finish_reason == "length"
        assert sys.platform == "win32" or server.process.wait(30) == 0
    text = "".join(delta.choices[0].delta.content for delta in deltas)
    done = support.run_command("detect", "-m", starter, "--json", stdin=text, env={"OVSPEC_WATERMARK_KEY": "1234"})
    assert json.loads(done.stdout)["is_watermarked"]


def test_the_npu_queues(tiny):
    with serving(tiny, "--exact", "--emulate-npu") as server, ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: server.chat(max_tokens=8).choices[0].message.content, range(4)))
    assert texts == {ovspec.Pipeline(tiny, exact=True, emulate_npu=True).generate(HELLO, max_new_tokens=8).text}


def test_reasoning_effort_sets_the_thinking_switch(server, pipe):
    for effort, think in (("none", False), ("high", True)):
        assert server.chat(reasoning_effort=effort, max_tokens=1).usage.prompt_tokens == len(
            pipe.encode(HELLO, think=think)
        )
