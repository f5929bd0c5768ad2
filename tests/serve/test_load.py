"""What one client's request may cost the server, and what it may learn of another's."""

import json
import threading

import openai
import pytest
from fastapi.testclient import TestClient

import ovspec
from ovspec.pipelines import processor
from ovspec.sampling import grammar, options
from ovspec.serve import reply, request_log
from ovspec.text import prompts
from serving import app_of, serving
from support import HELLO

LONG = "long " * 999


@pytest.fixture(scope="module")
def server(zoo):
    with serving(zoo.bundle("qwen3"), "--exact", "--api-key", "second") as running:
        yield running


@pytest.fixture(scope="module")
def engine(zoo):
    return ovspec.Engine(zoo.bundle("qwen3"), drafter="lookup", draft_tokens=3)._core


def chat(client, text, **fields):
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], **fields)


def complete(client, text, **fields):
    return client.completions.create(model="any", prompt=text, **fields)


def respond(client, text, max_tokens=None, **fields):
    return client.responses.create(model="any", input=text, max_output_tokens=max_tokens, **fields)


def cached_tokens(route, client, text, **fields):
    usage = route(client, text, max_tokens=1, extra_body=fields).usage
    return (usage.input_tokens_details if route is respond else usage.prompt_tokens_details).cached_tokens


@pytest.mark.parametrize("route", [chat, complete, respond])
@pytest.mark.parametrize("text", [LONG, LONG * 100], ids=["counted", "refused by its size"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_has_the_code_that_agents_compact_on(server, route, text, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        route(server.client, text, stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_only_what_a_shorter_prompt_would_mend_has_that_code(server):
    def code(**fields):
        return json.loads(server.send("/v1/completions", fields)[1])["error"]["code"]

    assert code(prompt=[5] * 9999) == code(prompt=["a", LONG]) == "context_length_exceeded"
    assert code(prompt="a", prediction={"content": LONG * 100}) is None


@pytest.mark.parametrize("route", [chat, complete, respond])
@pytest.mark.parametrize("field", ["cache_salt", "user", "safety_identifier", "prompt_cache_key"])
def test_the_cache_does_not_tell_one_client_anothers_prompt(server, route, field):
    secret = f"{route.__name__} {field}: my PIN is 1234. " * 3
    second = server.client.with_options(api_key="second")
    assert cached_tokens(route, server.client, secret, **{field: "a"}) < 32
    assert cached_tokens(route, server.client, secret, **{field: "a"}) >= 32
    assert cached_tokens(route, server.client, secret, **{field: "b"}) < 32
    assert cached_tokens(route, server.client, secret) < 32
    assert cached_tokens(route, second, secret, **{field: "a"}) < 32


def test_one_clients_answer_is_not_drafted_from_anothers(engine):
    def accepted(client, key):
        body = {"prompt": "One", "max_tokens": 30, "temperature": 2, "seed": 1, "ignore_eos": True}
        response = client.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"})
        assert response.status_code == 200
        return results[-1].stats.accepted

    results = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(request_log, "outcome", lambda _, found: results.append(found[0].result) or "")
        with TestClient(app_of(engine, ["a", "b"])) as client:
            first, again, other = (accepted(client, key) for key in "aab")
    assert again > 10 > max(first, other)


def test_a_key_from_the_environment_is_not_split_at_its_spaces(monkeypatch):
    from ovspec_cli.serve import _api_keys

    monkeypatch.setenv("OVSPEC_API_KEY", "two words")
    assert (_api_keys(None), _api_keys(["a", "b"])) == (["two words"], ["a", "b"])
    with pytest.raises(ovspec.InputError, match="empty"):
        _api_keys(["a", " "])


@pytest.mark.parametrize("route", [chat, complete, respond])
def test_a_stream_that_waits_for_its_prefill_has_keep_alive_comments(engine, monkeypatch, route):
    """The engine does not step until two have been sent."""
    step, sent, may_step = engine.step, [], threading.Event()
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(engine, "step", lambda: (may_step.wait(30), step()))
    app = app_of(engine)

    async def watched(scope, receive, send):
        async def watch(message):
            sent.append(message.get("body", b""))
            if sum(body.startswith(b":") for body in sent) >= 2:
                may_step.set()
            await send(message)

        await app(scope, receive, watch)

    with TestClient(watched) as http:
        client = openai.OpenAI(base_url="http://testserver/v1", api_key="unused", http_client=http)
        *_, last = route(client, "Hello", max_tokens=2, stream=True)
    assert may_step.is_set()
    assert last.type == "response.incomplete" if route is respond else last.choices[0].finish_reason == "length"


def test_nothing_is_prepared_once_for_each_choice(engine, monkeypatch):
    counts = {}

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments, **keywords):
            counts[name] = counts.get(name, 0) + 1
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    steps = [(options, "parse_tool_use"), (processor, "PredictedText"), (prompts, "_encode"), (grammar, "_key")]
    for owner, name in steps:
        count(owner, name)
    body = {"messages": HELLO, "tools": [{"name": "f"}], "prediction": {"content": "Hi"}, "max_tokens": 4, "seed": 1}
    with TestClient(app_of(engine)) as client:
        answer = client.post("/v1/chat/completions", json=body | {"n": 16, "temperature": 2}).json()
    assert len({choice["message"]["content"] for choice in answer["choices"]}) > 8
    assert counts == {name: 1 for _, name in steps}


def test_a_long_forced_text_with_16_choices(server):
    answer = complete(server.client, "One", n=16, max_tokens=4, extra_body={"guided_regex": "(ab ){60000}"})
    assert [choice.text[:2] for choice in answer.choices] == ["ab"] * 16


@pytest.mark.parametrize("route", [chat, complete])
@pytest.mark.parametrize("seed", [-1, 2**32 - 1])
def test_a_seed_of_minus_one_is_a_new_one_each_time(server, route, seed):
    def choices():
        answer = route(server.client, "Hello", seed=seed, n=2, temperature=2, max_tokens=12)
        return [repr(choice.message if route is chat else choice.text) for choice in answer.choices]

    assert len({*choices(), *choices()}) == 4


@pytest.mark.parametrize(
    ("fields", "meant"),
    [
        ({"max_tokens": None, "n_predict": -2, "stop": "e"}, {"max_tokens": -1, "stop": "e"}),
        ({"logit_bias": [], "response_format": {}, "logprobs": False, "allowed_token_ids": []}, {}),
        ({"top_n_sigma": -1, "typ_p": 1, "n_probs": 0, "mirostat_mode": 0, "chat_template": ""}, {}),
        ({"n_cmpl": 2, "best_of": 2}, {"n": 2}),
        ({"logit_bias": [[60, 100]]}, {"logit_bias": {"60": 100}}),
        ({"logit_bias": [[token, False] for token in range(60)]}, {"logit_bias": dict.fromkeys(range(60), -1000)}),
        ({"repeat_penalty": 9, "repeat_last_n": 0}, {}),
        ({"repeat_penalty": 9, "repeat_last_n": -1}, {"repetition_penalty": 9}),
    ],
    ids=range(8),
)
def test_values_as_llama_cpps_and_vllms_clients_send_them(server, fields, meant):
    def choices(given):
        status, body = server.send("/v1/completions", {"prompt": "One", "max_tokens": 12, "temperature": 0} | given)
        assert status == 200, body
        return json.loads(body)["choices"]

    assert choices(fields) == choices(meant)


@pytest.mark.parametrize("fields", [{"top_n_sigma": 1}, {"typ_p": 0.5}, {"n_probs": 3}, {"logit_bias": [["a", 1]]}])
def test_llama_cpps_other_samplers_are_refused_by_name(server, fields):
    status, body = server.send("/v1/completions", {"prompt": "One"} | fields)
    assert status == 400 and next(iter(fields)) in body
