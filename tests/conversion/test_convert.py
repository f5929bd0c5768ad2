import errno
import json
import shutil
import subprocess
import sys
import threading
from collections import namedtuple
from functools import partial

import pytest
import torch

import ovspec
import support
from ovspec import DeviceError, InferenceError, InputError, ModelError
from ovspec.bundles import cache, room
from ovspec.bundles.bundle import Bundle
from ovspec.conversion import trial
from ovspec.transforms.reading import read_graph, read_stored_weights
from ovspec.transforms.weight_format import stored_weights
from support import VOCAB, WIDTH, head_config, head_tensors, write_head


@pytest.fixture
def target(zoo):
    return zoo.target("llama", "fp32")


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text(encoding="utf-8")) | changes), encoding="utf-8")


def test_a_bundle_is_movable_and_holds_no_path(zoo, tiny, tmp_path):
    moved = shutil.copytree(tiny, tmp_path / "mövéd 模型")
    texts = [file.read_text(encoding="utf-8") for file in moved.rglob("*") if file.suffix in (".json", ".xml")]
    assert not any(zoo.root.name in text for text in texts)
    assert ovspec.Pipeline(moved).generate("Hello", max_new_tokens=3, ignore_eos=True).finish_reason == "length"


def test_other_tools_load_the_target(zoo):
    genai = pytest.importorskip("openvino_genai")
    pipeline = genai.LLMPipeline(str(zoo.target("llama", "int8") / "target"), "CPU")
    assert pipeline.generate("Hello", max_new_tokens=4, ignore_eos=True)


def test_a_newer_format_says_to_upgrade(tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "b") / "ovspec.json", format_version=99)
    with pytest.raises(ModelError, match="Upgrade"):
        ovspec.Pipeline(tmp_path / "b")


@pytest.mark.parametrize(
    "file", ["target/openvino_model.bin", "draft/openvino_model.xml", "target/tokenizer.json", "ovspec.json"]
)
def test_a_truncated_bundle_is_named(tiny, tmp_path, file):
    cut = shutil.copytree(tiny, tmp_path / "b") / file
    cut.write_bytes(cut.read_bytes()[:200])
    with pytest.raises(InputError, match=r"damaged|not valid JSON"):
        ovspec.Pipeline(tmp_path / "b")


def test_truncated_weights_are_named(zoo, tmp_path):
    for folder in (shutil.copytree(zoo.source("llama"), tmp_path / "model"), write_head(tmp_path / "head")):
        (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:5000])
    for model, head in ((tmp_path / "model", False), (zoo.source("llama"), tmp_path / "head")):
        with pytest.raises(ModelError, match=r"model\.safetensors is .*cut short"):
            ovspec.convert(model, tmp_path / "out", eagle3=head)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["head", "model"]


@pytest.mark.parametrize(
    ("config", "tensors", "options", "message"),
    [
        (head_config(hidden_size=32, head_dim=16), head_tensors(32, 32), {}, "width 32, not 64"),
        (
            head_config(vocab_size=VOCAB + 8),
            {k: v for k, v in head_tensors().items() if k != "t2d"},
            {},
            "vocabulary of 408",
        ),
        (None, None, {"hidden_layers": [2, 15, 27]}, "Cannot tap layers 2,15,27"),
        (None, None, {"hidden_layers": [1, 2]}, "reads 3 layers"),
        (None, None, {"head_embedding": "own"}, "no embedding"),
        (None, None, {"weight_format": "int4"}, "exported already"),
        (None, None, {"wieght_format": "int4"}, "Did you mean 'weight_format'"),
    ],
)
def test_a_head_that_cannot_fit_is_refused(target, tmp_path, config, tensors, options, message):
    with pytest.raises(InputError, match=message):
        ovspec.convert(target, tmp_path / "out", eagle3=write_head(tmp_path / "head", config, tensors), **options)
    assert not (tmp_path / "out").exists()


def test_a_random_stored_embedding_is_replaced_unless_asked_for(zoo, target, tmp_path, logged):
    head = write_head(tmp_path / "head", tensors=head_tensors() | {"embed_tokens.weight": torch.randn(VOCAB, WIDTH)})

    def has_own_embedding(name, **options):
        logged.clear()
        draft = read_graph(ovspec.convert(target, tmp_path / name, eagle3=head, **options) / "draft")
        return any("input_ids" in port.get_names() for port in draft.inputs)

    assert not has_own_embedding("shared") and "stored embedding is not the target's" in logged.text
    assert has_own_embedding("own", head_embedding="own") and "stored embedding" not in logged.text
    assert "accepts almost nothing" in logged.text


def test_an_existing_output_is_kept(target, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").touch()
    with pytest.raises(InputError, match="not a bundle"):
        ovspec.convert(target, tmp_path / "mine", force=True)
    bundle = ovspec.convert(target, tmp_path / "bundle")
    with pytest.raises(InputError, match="--force"):
        ovspec.convert(target, bundle)
    ovspec.convert(bundle, bundle, eagle3=write_head(tmp_path / "head"), force=True)
    assert Bundle.open(bundle).draft_kind == "eagle3" and (tmp_path / "mine" / "notes.txt").exists()


def test_too_little_room_is_refused_before_any_work(zoo, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
        with pytest.raises(InputError, match=r"needs about .* of disk"):
            ovspec.convert(zoo.source("llama"), tmp_path / "out")
    traced = support.write_model(tmp_path / "olmo2", "olmo2")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**18))
    monkeypatch.setattr(room, "parameter_count", lambda _: 10**15)
    with pytest.raises(InputError, match=r"needs about .* of memory"):
        ovspec.convert(traced, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [traced]


def test_a_full_disk_keeps_the_old_bundle(target, tmp_path, monkeypatch):
    bundle = ovspec.convert(target, tmp_path / "bundle")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(InferenceError, match="disk filled up"):
        ovspec.convert(target, bundle, force=True)
    assert list(tmp_path.iterdir()) == [bundle] and Bundle.open(bundle)


def test_a_kill_leaves_no_half_bundle(target, tmp_path):
    # `os._exit` cleans up no more than a kill does, and comes just before the bundle is put in place.
    program = (
        "import os, sys, ovspec; from ovspec.bundles import staging; "
        "staging._swap = lambda *_: os._exit(9); ovspec.convert(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", program, target, tmp_path / "out"]).returncode == 9
    assert [path.name for path in tmp_path.iterdir()] == [".out.partial"]
    ovspec.convert(target, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_two_converts_at_once_share_one_cache_entry(target, tmp_path, monkeypatch):
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "cache"))
    head, folders = write_head(tmp_path / "head"), []
    threads = [threading.Thread(target=lambda: folders.append(ovspec.convert(target, eagle3=head))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert folders == [cache.models() / name for name in cache.model_names()] * 2
    assert "eagle3" in ovspec.Pipeline(folders[0].name).description
    cache.remove(folders[0].name)
    assert not folders[0].exists()


def test_a_source_folder_is_converted_once(zoo, tmp_path, monkeypatch, logged):
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path))
    for _ in range(2):
        ovspec.Pipeline(zoo.source("llama"), weight_format="fp16", drafter="none")
    assert logged.text.count("Converting") == 1


def test_the_npu_gets_symmetric_int4_with_a_group_that_divides(zoo, tmp_path):
    bundle = Bundle.open(
        ovspec.convert(zoo.source("llama"), tmp_path / "b", device="NPU", awq=True, scale_estimation=True)
    )
    stored = stored_weights(read_graph(bundle.target))
    assert (stored.name, stored.asymmetric_int4, bundle.manifest.group_size) == ("int4", False, 64)
    assert (
        ovspec.Pipeline(tmp_path / "b", emulate_npu=True).generate([5, 6], max_new_tokens=2, ignore_eos=True).token_ids
    )
    with pytest.raises(InputError, match="does not divide"):
        ovspec.convert(zoo.source("llama"), tmp_path / "c", weight_format="int4", group_size=48)


def test_asymmetric_int4_never_reaches_the_npu_compiler(zoo, logged):
    bundle = zoo.target("llama", "int4")
    logged.clear()
    with pytest.raises(DeviceError, match=r"asymmetric int4.*--device NPU"):
        ovspec.Pipeline(bundle, emulate_npu=True)
    assert "Compiling" not in logged.text


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({}, "int8"), ({"weight_format": "int4"}, "int4"), ({"weight_format": "int4", "device": "GPU"}, "int8")],
)
def test_a_draft_model_has_four_bits_beside_a_target_that_has_on_the_cpu(zoo, tmp_path, options, wanted):
    rounded = {"calibration": False} if options else {}
    bundle = ovspec.convert(zoo.source("llama"), tmp_path / "b", draft_model=zoo.source("llama"), **options, **rounded)
    stored = read_stored_weights(bundle / "draft")
    assert stored.name == wanted and not stored.asymmetric_int4


@pytest.mark.parametrize("sym", [False, True])
def test_a_draft_model_is_fitted_beside_a_target_that_is(tmp_path, monkeypatch, logged, sym):
    def stop(_):
        raise KeyboardInterrupt

    target, draft = (support.write_model(tmp_path / name, num_hidden_layers=1) for name in ("target", "draft"))
    convert = partial(ovspec.convert, target, tmp_path / "b", draft_model=draft, weight_format="int4", sym=sym)
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trial, "acceptance", stop)  # which comes after both fits
        convert()
    bundle = convert()
    assert logged.text.count("Fitting the int4 weights") == 2 and not cache.fits().exists()
    assert Bundle.open(bundle).manifest.draft.weight_format == "int4"
    assert read_stored_weights(bundle / "draft").asymmetric_int4 != sym  # the NPU runs both models or neither


def test_a_small_model_drafts(zoo, target, tmp_path, runner):
    bundle = ovspec.convert(target, tmp_path / "b", draft_model=target)
    pipe = ovspec.Pipeline(bundle, drafter="model", draft_tokens=3, exact=True, **support.RUNNERS[runner])
    for options in ({}, {"temperature": 0.9, "seed": 1}):
        result = pipe.generate([7, 8, 9], max_new_tokens=41, ignore_eos=True, **options)
        plain = zoo.engine("llama", "paged", drafter="none").add_request(
            [7, 8, 9], max_new_tokens=41, ignore_eos=True, **options
        )
        assert result.token_ids == plain.result().token_ids
        assert result.stats.tokens_per_pass > 3.5  # it is the target itself, and shares its noise


def test_a_small_model_needs_the_targets_tokenizer(zoo, target, tmp_path):
    with pytest.raises(ModelError, match="different tokenizers"):
        ovspec.convert(target, tmp_path / "b", draft_model=zoo.source("qwen3"))


def test_naming_an_export_finds_the_head_that_was_converted_with_it(target, tmp_path, monkeypatch):
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "cache"))
    export = shutil.copytree(target / "target", tmp_path / "export")
    bundle = ovspec.convert(export, eagle3=write_head(tmp_path / "head"))
    assert "eagle3" in ovspec.Pipeline(export).description
    with pytest.raises(InputError, match="would lose its draft"):
        ovspec.convert(bundle, bundle, force=True)


def test_a_poor_draft_does_not_displace_one_that_works(target, tmp_path, monkeypatch, logged):
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "cache"))
    export = shutil.copytree(target / "target", tmp_path / "export")
    good = ovspec.convert(export, draft_model=export)
    poor = ovspec.convert(export, eagle3=write_head(tmp_path / "head"))
    assert f"give -m {poor.name}" in logged.text
    assert ovspec.Pipeline(export).model_path == good and f"Using {good.name}" in logged.text
