"""Writes a bundle beside its place and then renames it, so that a kill or a full disk leaves no half bundle."""

import errno
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ovspec.bundles import cache
from ovspec.bundles.manifest import MANIFEST
from ovspec.errors import InferenceError, InputError, OvspecError, last_line
from ovspec.utils import progress
from ovspec.utils.files import digest, format_size, remove_tree

_NEARLY_FULL = 20_000_000


@contextmanager
def locked(output: Path) -> Iterator[None]:
    """One writer for each output. The system drops the lock if its holder is killed."""
    file = cache.root() / "locks" / f"{digest(output.resolve())}.lock"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(file)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            with progress.stage(f"Waiting for another ovspec that is writing {output}"):
                lock.acquire()
    except OSError as error:
        raise InputError(
            f"Cannot write to {cache.root()}: {error.strerror}. Set OVSPEC_CACHE to another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def check_output(output: Path, force: bool) -> None:
    if output.resolve() in (Path.cwd(), *Path.cwd().parents) or os.path.ismount(output):
        raise InputError(
            f"{output} cannot be replaced by a bundle, since it is in use. Give -o a new folder inside it."
        )
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    if not (output / MANIFEST).is_file():
        raise InputError(f"{output} exists and is not a bundle, so not even --force replaces it. Choose another -o.")
    if not force:
        raise InputError(f"{output} already holds a bundle. Add --force to replace it, or choose another -o.")
    if extras := sorted({path.name for path in output.iterdir()} - {MANIFEST, "target", "draft"}):
        raise InputError(f"Replacing {output} would delete your {extras[0]}. Move that away, or choose another -o.")


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """An empty folder that becomes `output` if the block finishes. Hold `locked(output)`."""
    output = output.resolve()
    partial, old = (output.with_name(f".{output.name}.{state}") for state in ("partial", "old"))
    if old.exists() and not output.exists():  # killed between the two renames
        old.rename(output)
    for leftover in (partial, old):
        remove_tree(leftover, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot create {output}: {error.strerror}. Choose another -o.") from None
    try:
        yield partial
        _swap(partial, output, old)
        remove_tree(old, ignore_errors=True)
    except (OSError, RuntimeError, OvspecError) as error:
        # OpenVINO reports a full disk as a stream error, or leaves a short file.
        free = shutil.disk_usage(output.parent).free
        if getattr(error, "errno", None) == errno.ENOSPC or free < _NEARLY_FULL:
            raise InferenceError(
                f"The disk filled up while writing {output} ({format_size(free)} free). Free some space and try again."
            ) from None
        if isinstance(error, OvspecError):
            raise
        raise InferenceError(f"Could not write {output}: {last_line(error)}") from error
    finally:
        if old.exists() and not output.exists():
            old.rename(output)
        remove_tree(partial, ignore_errors=True)


def _swap(new: Path, output: Path, old: Path) -> None:
    try:
        if output.exists():
            output.rename(old)
    except OSError as error:  # Windows cannot rename a folder in which a program has a file open
        spares = (output.with_name(f"{output.name}.new{number or ''}") for number in itertools.count())
        kept = new.rename(next(spare for spare in spares if not spare.exists()))
        raise InferenceError(
            f"{output} cannot be replaced ({error.strerror}), most likely since a program is using it. The new bundle "
            f"is in {kept}: give that to -m, or close the program and move it into place."
        ) from None
    new.rename(output)
