"""Requests in every dialect, well formed, malformed and abandoned, to more models than may be loaded."""

import json
import random

from fastapi.testclient import TestClient
from soak_server import JUNK, bodies_for, places_in, soak, with_junk

from ovspec.bundles.bundle import Bundle
from ovspec.pipelines.options import RunOptions
from ovspec.serve.app import create_app
from ovspec.serve.models import Catalog, ChatModel, Retriever
from ovspec.serve.service import Settings
from retrievers import write_transformer


def test_junk_in_any_place_is_no_failure_of_the_server(scripted_bundle, tmp_path):
    write_transformer(tmp_path, "bert")
    run = RunOptions(drafter="none", max_context=768)
    models = [ChatModel("chat", Bundle.open(scripted_bundle), run, {}), Retriever.open(str(tmp_path), run)]
    chance = random.Random(0)
    failures = []
    with TestClient(create_app(Catalog(models), Settings())) as client:
        for path, body in bodies_for("Hi"):
            assert client.post(path, json=body).status_code == 200
            for place in () if body.get("stream") else places_in(body | {"model": ""}):
                for junk in chance.sample(JUNK, 4):
                    response = client.post(path, content=json.dumps(with_junk(body, place, junk)))
                    if response.status_code >= 500:
                        failures.append((path, place, junk, response.text))
    assert not failures


def test_answers_stay_the_same_and_nothing_piles_up_while_models_come_and_go(scripted_bundle, zoo, tmp_path):
    write_transformer(tmp_path / "vectors", "bert")
    models = map(str, (scripted_bundle, zoo.target("llama", "int8"), tmp_path / "vectors"))
    arguments = [*models, "--max-models", "2", "--max-context", "384"]
    assert soak(arguments, 200, None, tmp_path / "log", ["Wie sp\u00e4t ist es? \U0001f642"]) == []
