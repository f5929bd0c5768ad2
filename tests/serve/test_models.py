"""Several models in one server: their names, when they load and go, and their turns on the cores."""

import asyncio
import itertools
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

import ovspec
from ovspec.bundles.bundle import Bundle
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.options import RunOptions
from ovspec.serve import reply, residency, server
from ovspec.serve.app import create_app
from ovspec.serve.models import Catalog, ChatModel
from ovspec.serve.service import Settings
from ovspec_cli.main import app as command_line
from support import HELLO

GIGABYTE = 10**9


@pytest.fixture
def models(scripted_bundle):
    """Three copies of one, which each count as a gigabyte."""
    models = [ChatModel(name, Bundle.open(scripted_bundle), RunOptions(drafter="none"), {}) for name in "abc"]
    for model in models:
        model.weight_bytes = GIGABYTE
    yield models
    for model in models:
        model.unload()


def client_of(models, **settings):
    return TestClient(create_app(Catalog(models), Settings(**settings)))


def ask(client, name, **fields):
    return client.post("/v1/chat/completions", json={"model": name, "messages": HELLO, "max_tokens": 2} | fields)


def loaded(models):
    return "".join(model.name for model in models if model.is_loaded)


def test_only_a_good_request_for_a_named_model_loads_one(models, scripted_bundle):
    with client_of(models) as client:
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["a", "b", "c"]
        assert [ask(client, name).status_code for name in ("d", str(scripted_bundle), ["a"])] == [404, 404, 400]
        assert (
            ask(client, "b", temperature=-1).status_code == ask(client, "b", messages=HELLO * 70_000).status_code == 400
        )
        assert client.post("/v1/messages/count_tokens", json={"model": "b", "messages": HELLO}).status_code == 200
        assert loaded(models) == ""
        assert [ask(client, name).json()["model"] for name in ("c", None)] == ["c", "a"] and loaded(models) == "ac"
        assert 'ovspec_model_loaded{model="b"} 0' in client.get("/metrics").text


def test_names(scripted_bundle):
    def model(given):
        return ChatModel(given, Bundle.open(scripted_bundle), RunOptions(), {})

    lone = Catalog([model(str(scripted_bundle))])
    assert lone.models[0].name == "scripted" and lone.find("anything", ChatModel) is lone.named("bundle")
    assert [each.name for each in Catalog([model(str(scripted_bundle)), model("scripted")]).models] == [
        "bundle",
        "scripted",
    ]
    with pytest.raises(ovspec.InputError, match="named twice"):
        Catalog([model("a"), model("a")])


def test_a_drafter_that_a_model_lacks_is_refused_before_any_request(scripted_bundle):
    with pytest.raises(ovspec.ModelError, match="no Eagle3 head"):
        ChatModel("a", Bundle.open(scripted_bundle), RunOptions(drafter="eagle3"), {})


def test_an_option_that_a_back_end_refuses_stops_the_start(zoo, scripted_bundle, monkeypatch):
    served = []
    monkeypatch.setattr(server, "serve", lambda catalog, *_: served.append(loaded(catalog.models)))
    arguments = ["serve", str(zoo.target("llama", "int8")), str(scripted_bundle), "--port", "0", "--drafter", "none"]
    with pytest.raises(ovspec.InputError, match=r"For .*bundle: ovspec's kernels cannot run this"):
        command_line([*arguments, "--kernels", "ovspec"], standalone_mode=False)
    command_line([*arguments, "--cache-tokens", "256"], standalone_mode=False)
    assert served == [""]


def test_the_least_recently_used_goes_when_memory_is_short(models, monkeypatch):
    free = [3.5 * GIGABYTE]  # as Linux counts, to which mapped weights take nothing
    monkeypatch.setattr(residency, "available_memory", lambda: free[0])
    with client_of(models) as client:
        for name in "aba":
            ask(client, name)
        runner = weakref.ref(models[1].engine.runner)
        ask(client, "c")
        assert loaded(models) == "ac" and runner() is None
        free[0] = 0
        assert ask(client, "a").status_code == 200 and loaded(models) == "a"
        assert ask(client, "b").status_code == 200 and loaded(models) == "b"


def test_a_load_that_fails_is_tried_alone_and_again_later(models, monkeypatch):
    load = models[1].load

    def only_alone():
        if loaded(models) or is_damaged:
            raise ovspec.InferenceError("No room on the device.")
        return load()

    monkeypatch.setattr(models[1], "load", only_alone)
    with client_of(models) as client:
        is_damaged = True
        failure = ask(client, "b")
        assert failure.status_code == 500 and "b could not be loaded: No room" in failure.text
        is_damaged = False
        assert [ask(client, name).status_code for name in "ab"] == [200, 200] and loaded(models) == "b"


def test_a_damaged_model_pushes_no_other_out(models, monkeypatch):
    def damaged():
        raise ovspec.ModelError("Its weights are cut short.")

    monkeypatch.setattr(models[1], "load", damaged)
    monkeypatch.setattr(residency, "available_memory", lambda: 10 * GIGABYTE)
    with client_of(models) as client:
        assert [ask(client, name).status_code for name in "ab"] == [200, 500] and loaded(models) == "a"


def test_requests_that_see_one_shortage_evict_one_model(models, monkeypatch):
    async def use_twice():
        async with stays.use(models[2]) as first, stays.use(models[2]) as second:
            await asyncio.gather(first, second)

    monkeypatch.setattr(residency, "available_memory", lambda: 10 * GIGABYTE)
    with client_of(models) as client:
        stays = client.app.routes[0].endpoint.service._residency
        for name in "abc":
            ask(client, name)
        monkeypatch.setattr(residency, "available_memory", lambda: 0 if loaded(models) == "abc" else GIGABYTE)
        client.portal.call(use_twice)
        assert loaded(models) == "bc"


def test_a_client_that_stops_reading_lets_its_model_go(models, monkeypatch):
    async def stall(app):
        body = json.dumps({"model": "a", "messages": HELLO, "stream": True}).encode()
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})

        async def send(message):
            if message.get("body"):
                await asyncio.Event().wait()

        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}
        await asyncio.wait_for(app(scope, incoming.get, send), 120)

    monkeypatch.setattr(reply, "STALLED_SECONDS", 0.01)
    with client_of(models, max_models=1) as client:
        client.portal.call(stall, client.app)
        assert loaded(models) == "a"
        assert ask(client, "b").status_code == 200 and loaded(models) == "b"


def test_a_busy_model_finishes_before_it_goes(models):
    with client_of(models, max_models=1) as client, ThreadPoolExecutor(9) as pool:
        answers = list(pool.map(lambda name: ask(client, name, max_tokens=40, ignore_eos=True).json(), "abc" * 6))
    assert [answer["model"] for answer in answers] == list("abc" * 6) and len(loaded(models)) == 1
    assert {answer["usage"]["completion_tokens"] for answer in answers} == {40}


def test_busy_models_take_turns_and_one_that_loads_holds_up_no_other(models, monkeypatch):
    step, load, steps = EngineCore.step, models[2].load, []
    is_loading, may_load = threading.Event(), threading.Event()
    monkeypatch.setattr(EngineCore, "step", lambda engine: (steps.append(engine), step(engine)))
    monkeypatch.setattr(models[2], "load", lambda: (is_loading.set(), may_load.wait(300), load())[-1])
    with client_of(models) as client, ThreadPoolExecutor(3) as pool:
        for name in "ab":
            ask(client, name)
        slow = pool.submit(ask, client, "c")
        assert is_loading.wait(300)
        steps.clear()
        answers = list(pool.map(lambda name: ask(client, name, max_tokens=1500, ignore_eos=True), "ab"))
        may_load.set()
        assert [answer.status_code for answer in (*answers, slow.result())] == [200] * 3
    assert len(list(itertools.groupby(steps))) > 100
