"""What ovspec derives from a model and keeps in the cache: packed weights, compiled blobs, timings and towers.

The files of an entry are `NAME.*`. Each folder that uses the entry leaves a claim beside them, and the entry is deleted
with its last claim. So bundles with the same weights share one copy.
"""

import contextlib
import os
import platform
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from ovspec.errors import InputError
from ovspec.utils import identity
from ovspec.utils.files import cache_root, digest, folder_size, read_json, remove_tree, write_json

FOLDER = "compiled"
PACKED = ".packed"
PLAN = ".plan.json"  # written after the packed weights, once they have passed their checks
TIMINGS = ".costs.json"
BLOBS = ".blobs"  # a folder, which OpenVINO fills
TOWER = ".tower"  # a folder with the graph of a vision tower
_CLAIM = ".claim"
_ENDINGS = (PACKED, PLAN, TIMINGS, BLOBS, TOWER, ".blob", ".cl_cache")  # the last two are OpenVINO's own
_UNUSED_SECONDS = 30 * 24 * 3600  # after which a claim lapses


def folder() -> Path:
    return cache_root() / FOLDER


def claim(name: str, ending: str, owner: Path) -> Path:
    """The path of a file of the entry `name`, which is kept for as long as `owner` exists and uses it."""
    owner = owner.resolve()
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        write_json(folder() / f"{name}.{digest(owner)}{_CLAIM}", {"owner": str(owner), "host": platform.node()})
    return folder() / f"{name}{ending}"


def forget(bundle: Path) -> int:
    """Delete what was derived from this bundle, unless another uses it too. Returns the bytes that this frees."""
    names = set()
    for file, _ in _claims_within(bundle):
        names.add(_entry_name(file))
        _delete(file)
    return sum(_delete(file) for file in _unclaimed() if _entry_name(file) in names)


def hand_over(old: Path, new: Path) -> None:
    """For a bundle that has been renamed."""
    for file, owner in _claims_within(old):
        claim(_entry_name(file), "", new / owner.relative_to(old.resolve()))
        _delete(file)


def packing_lock() -> FileLock:
    """Held while weights are packed. The system drops it if its holder is killed."""
    return FileLock(folder() / ".packing.lock")


def sweep() -> None:
    """Delete what belongs to no model any more, and what a process that was killed left half written."""
    if not folder().is_dir():
        return
    for file, owner, host in _claims():
        # Another machine or container that shares the cache has folders that cannot be seen from here.
        if _has_lapsed(file) or (host == platform.node() and not os.path.exists(owner)):
            _delete(file)
    for file in [*_unclaimed(), *filter(_has_lapsed, identity.receipts().glob("*"))]:
        _delete(file)
    with contextlib.suppress(OSError), packing_lock().acquire(timeout=0):
        unfinished = [file for file in folder().glob(f"*{PACKED}") if not file.with_suffix(PLAN).exists()]
        for file in [*unfinished, *folder().glob(f".*{PACKED}.*.tmp")]:
            _delete(file)


def _claims() -> Iterator[tuple[Path, Path, str]]:
    for file in list(folder().glob(f"*{_CLAIM}")):
        try:
            content = read_json(file)
            yield file, Path(content["owner"]), content["host"]
        except (InputError, KeyError, TypeError):  # a damaged one, which can only lapse
            yield file, Path(), ""


def _claims_within(bundle: Path) -> list[tuple[Path, Path]]:
    bundle = bundle.resolve()
    return [(file, owner) for file, owner, _ in _claims() if owner.is_relative_to(bundle)]


def _unclaimed() -> list[Path]:
    files = [file for file in folder().glob("*") if file.name.endswith(_ENDINGS)]
    claimed = {_entry_name(file) for file in folder().glob(f"*{_CLAIM}")}  # listed last, since a claim is made first
    return [file for file in files if _entry_name(file) not in claimed]


def _entry_name(file: Path) -> str:
    return file.name.partition(".")[0]


def _has_lapsed(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return time.time() - file.stat().st_mtime > _UNUSED_SECONDS
    return False


def _delete(path: Path) -> int:
    """Returns its size. Windows keeps a file that is mapped, which is then left to a later sweep."""
    try:
        size = folder_size(path) if path.is_dir() else path.stat().st_size
        remove_tree(path)
    except OSError:
        return 0
    return size
