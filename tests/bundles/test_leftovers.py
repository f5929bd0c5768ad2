"""What a killed process leaves is swept, what a live one is writing is not, and released names are kept."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ovspec.bundles import cache, derived, staging
from ovspec.utils import identity
from ovspec.utils.files import digest, replacing

KILLED = """
import os, sys
from pathlib import Path
from ovspec.bundles import staging
from ovspec.utils.files import replacing
output = Path(sys.argv[1])
with staging.scratch() as scratch, staging.locked(output), staging.staged(output) as partial:
    with replacing(output.with_name("state")) as state:
        for file in (scratch / "weights", partial / "weights", state):
            file.write_bytes(b"large")
        os._exit(0)
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "cache"))


def test_what_a_killed_process_was_writing_is_swept_wherever_it_is(tmp_path):
    def large_files():
        return [file for file in tmp_path.rglob("*") if file.is_file() and file.read_bytes() == b"large"]

    subprocess.run([sys.executable, "-c", KILLED, tmp_path / "elsewhere [1]" / "bundle"], check=True)
    assert len(large_files()) == 3
    staging.sweep()
    with replacing(tmp_path / "elsewhere [1]" / "state") as state:
        state.touch()
    assert not large_files() and not any((cache.root() / "scratch").iterdir())


def test_a_sweep_leaves_what_is_being_written(tmp_path):
    output = cache.models() / "bundle"
    with staging.scratch() as scratch, staging.locked(output), staging.staged(output) as partial:
        packed = derived.claim("entry", derived.PACKED, partial)
        with derived.packing_lock():
            packed.touch()
            staging.sweep()
        assert scratch.is_dir() and partial.is_dir() and packed.exists()
    assert output.is_dir() and not scratch.exists()


def test_a_bundle_that_was_killed_while_it_was_replaced_comes_back():
    for state in ("old", "partial"):
        (cache.models() / f".bundle.{state}" / state).mkdir(parents=True)
    staging.sweep()
    assert list(cache.models().glob("*/*")) == [cache.models() / "bundle" / "old"]


def test_compiled_blobs_go_with_their_bundle():
    (target := cache.models() / "bundle" / "target").mkdir(parents=True)
    blobs = derived.claim("entry", derived.BLOBS, target)
    blobs.mkdir()
    (blobs / "model.blob").write_bytes(bytes(1000))
    staging.sweep()
    assert cache.remove("bundle").size == 1000 and not blobs.exists()


def test_a_claim_from_another_machine_is_not_judged_by_this_ones_folders(tmp_path, monkeypatch):
    timings = derived.claim("entry", derived.TIMINGS, tmp_path / "not here")
    timings.touch()
    with monkeypatch.context() as patch:
        patch.setattr(derived.platform, "node", lambda: "another")
        staging.sweep()
    assert timings.exists()
    staging.sweep()
    assert not timings.exists()


def test_a_source_keeps_the_key_that_released_versions_gave_it(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (file := folder / "weights").write_bytes(b"abc")
    os.utime(file, ns=(0, 1000))
    assert identity.source_key(folder) == digest(str(folder.resolve()), [["weights", 3, 1000]])
    assert identity.source_key([file]) == digest([str(Path(file).resolve()), 3, 1000])
