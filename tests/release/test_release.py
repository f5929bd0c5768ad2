"""What commit 86a985c promised still holds.

That commit wrote both files here: `interface.json` lists its interface, and `stored.zip` has a bundle and a
half-finished training run of a tiny random model.
"""

import inspect
import json
import zipfile
from pathlib import Path

import pytest
import typer
from fastapi.testclient import TestClient

import ovspec
import support
from ovspec.api import open_engine
from ovspec.conversion.options import ConvertOptions
from ovspec.pipelines.options import RunOptions
from ovspec.sampling.options import DecodingOptions
from ovspec.training.settings import TrainOptions
from ovspec_cli.main import app
from serving import app_of

RELEASE = json.loads(Path(__file__).with_name("interface.json").read_text(encoding="utf-8"))
PROMPT, ANSWER = ([int(token) for token in RELEASE["answer"][name].split()] for name in ("prompt", "token_ids"))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with zipfile.ZipFile(Path(__file__).with_name("stored.zip")) as archive:
        archive.extractall(folder)
    return folder


def assert_takes_the_same_calls(function, released):
    """`released` names the parameters in order, with `=` after those that have a default."""
    signature, names = inspect.signature(function), released.split()
    required = [name for name in names if not name.endswith("=") and not name.startswith("**")]
    named = [name.rstrip("=") for name in names if not name.startswith("**")]
    signature.bind(*required)
    signature.bind(**dict.fromkeys([*named, *(["an_option"] if "**" in released else [])]))
    assert list(signature.parameters)[: len(named)] == named


def test_every_public_name_and_member(stored):
    pipe, engine = ovspec.Pipeline(stored / "bundle", draft_tokens=1), ovspec.Engine(stored / "bundle", draft_tokens=1)
    instances = {"Pipeline": pipe, "Engine": engine, "Request": engine.add_request([5]), "Session": pipe.session()}
    assert RELEASE["names"].keys() <= set(ovspec.__all__)
    for name, released in RELEASE["names"].items():
        public = getattr(ovspec, name)
        if isinstance(released, str):
            assert_takes_the_same_calls(public, released)
        elif isinstance(released, list):
            assert set(released) <= {base.__name__ for base in public.__mro__}
        else:
            assert isinstance(instances[name], public)
            for member, parameters in released.items():
                value = getattr(instances[name], member)
                if parameters is not None:
                    assert_takes_the_same_calls(value, parameters)
    assert set(RELEASE["result_json"]) <= pipe.generate([5], max_new_tokens=2).to_json().keys()


@pytest.mark.parametrize("options", [RunOptions, DecodingOptions, ConvertOptions, TrainOptions])
def test_every_keyword(options):
    assert set(RELEASE["keywords"][options.__name__].split()) <= options.model_fields.keys()


def test_every_command_and_flag():
    for path, flags in RELEASE["flags"].items():
        command = typer.main.get_command(app)
        for name in path.removeprefix("ovspec").split():
            command = command.commands[name]
        assert set(flags.split()) <= {flag for each in command.params for flag in each.opts + each.secondary_opts}


def test_every_route(stored):
    bodies = {"/v1/completions": {"prompt": PROMPT}, "/v1/chat/completions": {"messages": support.HELLO}}
    engine = open_engine(stored / "bundle", {"exact": True, "draft_tokens": 2}, one_user=False)
    chatted = engine.result(engine.add(support.HELLO, max_new_tokens=9)).text
    with TestClient(app_of(engine)) as client:
        for method, path in map(str.split, RELEASE["routes"]):
            body = bodies[path] | {"max_tokens": 9, "temperature": 0} if method == "POST" else None
            response = client.request(method, path.replace("{name:path}", "tiny"), json=body)
            assert response.status_code == 200
            if path == "/v1/completions":
                # Random weights may end the answer inside a character, which is then left out.
                wanted = engine.tokenizer.decode(ANSWER[:9]).rstrip("\ufffd")
                assert wanted and response.json()["choices"][0]["text"] == wanted
            if method == "POST":
                assert response.json()["usage"]["completion_tokens"] == 9
            if path == "/v1/chat/completions":
                assert chatted and response.json()["choices"][0]["message"]["content"] == chatted


@pytest.mark.parametrize("options", [{}, {"pipeline": "stateful"}])
def test_its_bundle_gives_the_same_answer_from_the_same_drafts(stored, options):
    pipe = ovspec.Pipeline(stored / "bundle", exact=True, drafter="eagle3", draft_tokens=3, **options)
    result = pipe.generate(PROMPT, max_new_tokens=len(ANSWER), ignore_eos=True)
    assert result.token_ids == ANSWER and result.stats.accepted == RELEASE["answer"]["accepted"]


def test_its_half_finished_training_run_goes_on_from_where_it_stopped(stored):
    shares = []
    ovspec.train(stored / "bundle", stored / "run", resume=True, on_progress=lambda share, _: shares.append(share))
    assert shares[0] > 0.75
    bundle = ovspec.convert(stored / "bundle", stored / "new", eagle3=stored / "run")
    pipe = ovspec.Pipeline(bundle, exact=True, drafter="eagle3", draft_tokens=3)
    assert pipe.generate(PROMPT, max_new_tokens=len(ANSWER), ignore_eos=True).token_ids == ANSWER
