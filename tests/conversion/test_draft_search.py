"""What `--drafter auto` finds for a model that has no draft."""

import shutil

import pytest

import ovspec
import support
from gguf_files import write_gguf
from ovspec.bundles import cache, catalog, hub
from ovspec.bundles.lineage import base_models
from ovspec.bundles.sources import Source
from ovspec.conversion import trial
from ovspec.errors import ModelError


@pytest.fixture
def known(zoo, tmp_path, monkeypatch):
    """A catalog for `owner/Tiny`: a head that cannot be fetched, one that is random, and then a copy of the model."""
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "cache"))
    pairs = [
        catalog.Pair("absent", "owner/Tiny", "owner/absent", False),
        catalog.Pair("random", "owner/Base", str(zoo.head()), False),
    ]
    monkeypatch.setattr(catalog, "pairs", lambda: pairs)
    monkeypatch.setattr(catalog, "sibling_for", lambda name: str(zoo.source("llama")) if name == "Tiny" else None)
    fetched = []

    def fetch(repo, *_, **__):
        fetched.append(repo.name)
        raise ModelError("There is no network.")

    monkeypatch.setattr(hub.HubRepo, "fetch", fetch)
    return fetched


def copy_of(source, folder, card=""):
    shutil.copytree(source, folder)
    (folder / "README.md").write_text(card, encoding="utf-8")
    return folder


def test_the_first_draft_that_pays_is_used_and_none_is_tried_twice(zoo, known, tmp_path, monkeypatch, logged):
    monkeypatch.setattr(trial, "least_tokens_per_pass", lambda bundle: 1.5)  # the copy is no smaller
    model = copy_of(zoo.source("llama"), tmp_path / "Tiny", "---\nbase_model: owner/Base\n---\n")
    plain = ovspec.Pipeline(model, drafter="lookup")
    assert not known and not cache.drafts().exists()

    for _ in range(2):
        logged.clear()
        pipe = ovspec.Pipeline(model, draft_tokens=3)
        result = pipe.generate("Hello", max_new_tokens=20, ignore_eos=True)
        assert result.token_ids == plain.generate("Hello", max_new_tokens=20, ignore_eos=True).token_ids
        assert "model + lookup" in pipe.description and result.stats.tokens_per_pass > 2
        assert logged.text.count("Drafting with") == 1 and "WARNING" not in logged.text
    assert known == ["owner/absent"] and "Trying" not in logged.text


def test_a_draft_model_that_is_as_large_as_its_target_does_not_pay(zoo, known, tmp_path):
    assert "model" not in ovspec.Pipeline(copy_of(zoo.source("llama"), tmp_path / "Tiny")).description


def test_a_fine_tune_of_the_starter_gets_its_head(tmp_path):
    original = Source.find(support.STARTER).weights()
    fine_tune = tmp_path / "my-tune"
    fine_tune.mkdir()
    for file in [*original.glob("*.json"), original / "model.safetensors"]:
        shutil.copyfile(file, fine_tune / file.name)
    (fine_tune / "README.md").write_text(f"---\nbase_model:\n- {support.STARTER}\n---\n", encoding="utf-8")
    pipe = ovspec.Pipeline(fine_tune, draft_tokens=3)
    assert "eagle3" in pipe.description
    assert pipe.generate("Why is the sky blue?", max_new_tokens=60).stats.tokens_per_pass > 1.3


@pytest.mark.parametrize(
    ("card", "names"),
    [
        ("\ufeff---\r\nlicense: mit\r\nbase_model: 'owner/Base'\r\n---\r\n# A --- title", ["Base"]),
        ("---\nbase_model: [a/One, b/Two, 3]\n---\n", ["One", "Two"]),
        ("---\nbase_model: [never closed\n---\n", []),
        ("# No header", []),
    ],
)
def test_a_card_names_its_base_models(tmp_path, card, names):
    (tmp_path / "README.md").write_text(card, encoding="utf-8")
    assert base_models(tmp_path) == names


def test_a_gguf_file_names_its_base_model(zoo, tmp_path):
    def settings(writer):
        writer.add_base_model_repo_url(0, "https://example.org/owner/Base")

    assert base_models(
        Source.find(write_gguf(zoo.source("llama"), tmp_path / "m.gguf", settings=settings)).small_files()
    ) == ["Base"]


@pytest.mark.parametrize("name", ["Qwen3-8B-AWQ", "OpenVINO/Qwen3-8B-int4-cw-ov", "Qwen3 8B", "Qwen3-8B-GPTQ-Int4"])
def test_a_quantised_copy_is_known_by_its_originals_name(name):
    assert catalog.for_target(name, "eagle3").target == "Qwen/Qwen3-8B" and catalog.sibling_for(name)
