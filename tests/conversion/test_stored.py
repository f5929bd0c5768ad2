"""What is on the disk: tokenizers that survive converting, damage that is found, and folders that Windows holds."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import ovspec
import support
from ovspec import InferenceError, InputError, ModelError
from ovspec.bundles import cache
from ovspec.bundles.bundle import Bundle
from ovspec.utils import identity


def edit_json(file, edit):
    content = json.loads(file.read_text(encoding="utf-8"))
    edit(content)
    file.write_text(json.dumps(content), encoding="utf-8")


def test_a_byte_level_tokenizer_that_calls_itself_llamas_is_kept(zoo, tmp_path):
    source, text = shutil.copytree(zoo.source("llama"), tmp_path / "source"), "Hello there,\n the world"
    edit_json(source / "tokenizer_config.json", lambda config: config.update(tokenizer_class="LlamaTokenizerFast"))
    bundle = Bundle.open(ovspec.convert(source, tmp_path / "bundle", weight_format="fp32"))
    assert (bundle.target / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert bundle.tokenizer.decode(bundle.tokenizer.encode(text)) == text and bundle.tokenizer.template
    peer = pytest.importorskip("openvino_genai").Tokenizer(str(bundle.target))
    assert peer.encode(text).input_ids.data[0].tolist() == bundle.tokenizer.encode(text)


def test_convert_refuses_what_does_not_round_trip_or_run(zoo, tmp_path):
    export = shutil.copytree(zoo.target("llama", "fp32") / "target", tmp_path / "export")
    weights = export / "openvino_model.bin"
    with weights.open("r+b") as file:
        file.seek(weights.stat().st_size // 2)
        file.write(b"\xff" * 4096)
    with pytest.raises(ovspec.OvspecError):
        ovspec.convert(export, tmp_path / "out")
    edit_json(export / "tokenizer.json", lambda content: content.update(decoder=None))
    with pytest.raises(ModelError, match="garbled"):
        ovspec.convert(export, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("part", ["target", "draft"])
def test_weights_of_the_right_size_with_zeros_in_them_are_found(tiny, tmp_path, part, monkeypatch):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    ovspec.Pipeline(copy, draft_tokens=1)
    with monkeypatch.context() as patch:
        patch.setattr(identity, "_sha256", None)  # they are read once
        ovspec.Pipeline(copy, draft_tokens=1)
    file = copy / part / "openvino_model.bin"
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(ModelError, match="checksum"):
        ovspec.Pipeline(copy, draft_tokens=1)
    if part == "target":
        with pytest.raises(ModelError, match="checksum"):
            ovspec.convert(copy, tmp_path / "out", eagle3=support.write_head(tmp_path / "head"))


def test_a_bundle_from_before_checksums_opens(tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    edit_json(copy / "ovspec.json", lambda old: (old.pop("checksums"), old["draft"].pop("sliding_window")))
    assert ovspec.Pipeline(copy, draft_tokens=1).generate([5], max_new_tokens=4, ignore_eos=True).stats.drafted


@pytest.mark.parametrize(
    ("top", "draft"),
    [
        *[({"hidden_layers": value}, {}) for value in ("2,3,4", [2, "3", 4], [], [-1, 2, 3])],
        *[({name: [1]}, {}) for name in ("weight_format", "source", "checksums", "draft", "format_version")],
        *[({}, {name: []}) for name in ("kind", "fp16_scales", "normed_state", "acceptance", "sliding_window")],
        *[({}, {"fp16_scales": value}) for value in ({"stream": 0}, {"other": 1})],
    ],
    ids=str,
)
def test_a_manifest_with_a_wrong_value_is_called_damaged(tiny, tmp_path, top, draft):
    manifest = Path(shutil.copy(tiny / "ovspec.json", tmp_path))
    edit_json(manifest, lambda content: (content["draft"].update(draft), content.update(top)))
    with pytest.raises(ModelError, match="is damaged"):
        ovspec.Pipeline(tmp_path)


def test_a_profile_with_wrong_values_is_measured_again(zoo, tmp_path, monkeypatch, logged):
    model = zoo.target("llama", "int8")
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path))
    ovspec.Pipeline(model)
    (file,) = cache.compiled().glob("*.costs.json")
    changes = [{"passes": "x"}, {"passes": [1]}, {"rows": [], "passes": []}, {"reshape": -1}, {"reshape": None}]
    for change in changes:
        edit_json(file, lambda content, change=change: content.update(change))
        assert ovspec.Pipeline(model).generate([5], max_new_tokens=4).token_ids
    ovspec.Pipeline(model)
    assert logged.text.count("Timing this device") == 1 + len(changes)


def test_yarn_extends_the_context(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    source = support.write_model(tmp_path / "source", max_position_embeddings=64, rope_parameters=rope)
    pipe = ovspec.Pipeline(
        ovspec.convert(source, tmp_path / "bundle", weight_format="fp32"), exact=True, drafter="none"
    )
    prompt = list(range(10, 250))
    assert pipe.max_context == 256
    assert pipe.generate(prompt, max_new_tokens=5).token_ids == support.reference_greedy(
        support.reference_model(source), prompt, 5
    )


def test_read_only_blobs_are_removed(tmp_path, monkeypatch):
    unlink = os.unlink

    def as_on_windows(path, **where):
        if not os.stat(path, **where).st_mode & stat.S_IWRITE:
            raise PermissionError(13, "Access is denied")
        unlink(path, **where)

    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "unlink", as_on_windows)
    cache.compiled().mkdir()
    (cache.compiled() / "model.blob").touch(stat.S_IREAD)
    cache.remove("compiled")
    assert not any(tmp_path.iterdir())


def test_a_folder_that_is_in_use_loses_nothing(zoo, tmp_path, monkeypatch):
    export, rename = zoo.target("llama", "fp32") / "target", Path.rename
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path))
    bundle = ovspec.convert(export, cache.models() / "bundle")

    def as_on_windows(path, target):
        if path == bundle:
            raise PermissionError(13, "Access is denied")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", as_on_windows)
    with pytest.raises(InferenceError, match=r"The new bundle is in .*bundle\.new"):
        ovspec.convert(export, bundle, force=True)
    with pytest.raises(InputError, match="Close the programs"):
        cache.remove("bundle")
    for folder in (bundle, bundle.with_name("bundle.new")):
        assert ovspec.Pipeline(folder, drafter="none").generate([5], max_new_tokens=2).token_ids
