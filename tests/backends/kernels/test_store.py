"""Packed weights in the cache: damage is found, warm starts do no work, and nothing stays for good."""

import contextlib
import gc
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

import ovspec
import support
import synthetic
from ovspec.bundles import cache, staging
from ovspec.utils import identity, progress
from ovspec.utils.files import folder_size

pytestmark = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")

STOPPED_WHILE_PACKING = """
import os, sys, time
from ovspec_cli.main import main
def stop(_file):
    os.kill(os.getpid(), {number})
    time.sleep(60)
os.fsync = stop
sys.argv = ["ovspec", "generate", "Hi", "-m", sys.argv[1]]
main()
"""


@pytest.fixture
def model(zoo, tmp_path, monkeypatch):
    """A bundle in a cache of its own."""
    bundle = zoo.target("llama", "int8")
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(bundle, cache.models() / "tiny")


@pytest.fixture
def other(zoo):
    return zoo.target("qwen2", "int8")


@pytest.fixture
def stages(monkeypatch):
    """The shares that each stage reported."""
    shares = {}

    @contextlib.contextmanager
    def display(description):
        yield shares.setdefault(description, []).append

    monkeypatch.setattr(progress, "_display", display)
    return shares


def answer(model, drafter="none"):
    pipe = ovspec.Pipeline(model, drafter=drafter, kernels="ovspec")
    return pipe.generate([5, 6, 7], max_new_tokens=8, ignore_eos=True).token_ids


def packed_files():
    return [file for file in cache.root().rglob("*") if ".packed" in file.name]


def punch_hole(file):
    """As a copy that was cut off leaves it, with its size and its dates."""
    status = file.stat()
    content = bytearray(file.read_bytes())
    third = len(content) // 3
    content[third : 2 * third] = bytes(third)
    file.unlink()
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_packing_reports_its_progress(model, stages):
    answer(model)
    (shares,) = [shares for description, shares in stages.items() if description.startswith("Packing")]
    assert shares == sorted(shares) and shares[-1] == 1


def test_a_warm_start_neither_packs_nor_reads_the_weights_even_after_a_rename(model, stages, monkeypatch):
    wanted = answer(model, "lookup")
    stages.clear()
    monkeypatch.setattr(identity, "_sha256", lambda file: pytest.fail(f"{file} was read"))
    assert answer(model.rename(model.with_name("moved")), "lookup") == wanted
    assert not stages


def test_what_was_packed_while_converting_is_found_afterwards(other, model, stages):
    bundle = cache.models() / "new"
    with staging.locked(bundle), staging.staged(bundle) as partial:
        answer(shutil.copytree(other, partial, dirs_exist_ok=True))
        gc.collect()
    answer(model)  # which sweeps
    stages.clear()
    answer(bundle)
    assert not stages


@pytest.mark.parametrize("damage", ["hole", "cut short", "deleted", "changed plan", "no plan"])
def test_damage_in_a_copy_of_the_cache_is_packed_again(model, tmp_path, monkeypatch, damage):
    wanted = answer(model)
    monkeypatch.setenv("OVSPEC_CACHE", str(shutil.copytree(cache.root(), tmp_path / "copy")))
    (weights,) = packed_files()
    plan = weights.with_suffix(".plan.json")
    before = weights.read_bytes(), plan.read_bytes()
    if damage == "hole":
        punch_hole(weights)
    elif damage == "cut short":
        os.truncate(weights, 1000)
    elif damage == "deleted":
        weights.unlink()
    else:
        changed = re.sub(rb'"epsilon":[^,}]+', b'"epsilon":5.0', before[1])
        assert changed != before[1]
        plan.write_bytes(changed if damage == "changed plan" else b"[")
    assert answer(cache.models() / "tiny") == wanted
    assert (weights.read_bytes(), plan.read_bytes()) == before


def test_an_export_whose_weights_change_and_keep_their_date_is_packed_again(model, tmp_path):
    export = shutil.copytree(model / "target", tmp_path / "export")
    answer(export)
    file = export / "openvino_model.bin"
    status = file.stat()
    with file.open("r+b") as stream:
        stream.seek(2000)  # in the embedding
        stream.write(bytes(64))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    if sys.platform != "win32":  # which has no time of the last change
        answer(export)
        assert len(packed_files()) == 2


def test_a_cache_that_cannot_be_written_still_gives_the_kernels(model, tmp_path, monkeypatch):
    wanted = answer(model)
    (tmp_path / "file").touch()
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "file"))
    assert answer(model) == wanted


def test_cache_remove_frees_the_packed_weights_with_their_last_bundle(model):
    twin = shutil.copytree(model, model.with_name("twin"))
    assert answer(model, "lookup") == answer(twin)
    (weights,) = packed_files()
    bundle_size = folder_size(twin)
    assert cache.remove("twin").size == bundle_size and weights.exists()
    size = bundle_size + weights.stat().st_size
    assert size < cache.remove("tiny").size < size + 100_000  # the plan and the timings
    assert not [file for file in cache.compiled().iterdir() if file.suffix != ".lock"]


def test_converting_again_frees_the_old_packed_weights(other, model):
    answer(model)
    (old,) = packed_files()
    ovspec.convert(other, model, force=True)
    assert not old.exists()


@pytest.mark.parametrize("fate", ["deleted", "unused"])
def test_the_weights_of_a_bundle_that_is_no_longer_used_leave_the_cache(other, model, fate):
    answer(model)
    (old,) = packed_files()
    if fate == "deleted":
        shutil.rmtree(model)
    else:
        for file in cache.compiled().iterdir():
            os.utime(file, (0, 0))
    answer(other)
    assert not old.exists() and len(packed_files()) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it has no signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_run_that_is_stopped_while_packing_leaves_nothing_for_good(model, name):
    script = STOPPED_WHILE_PACKING.format(number=int(getattr(signal, name)))
    stopped = subprocess.run([sys.executable, "-c", script, model], capture_output=True, stdin=subprocess.DEVNULL)
    assert stopped.returncode and b"Traceback" not in stopped.stderr
    if name == "SIGKILL":
        assert packed_files()
        support.run_command("cache", "list")
    assert not packed_files()
