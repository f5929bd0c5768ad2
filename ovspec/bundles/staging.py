"""Writes a bundle beside its place and then renames it, so that a kill or a full disk leaves no half bundle.

Whoever writes holds a lock, which the system drops on a kill. So a later process can tell what is left over.
"""

import errno
import itertools
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ovspec.bundles import cache, derived
from ovspec.bundles.manifest import MANIFEST
from ovspec.errors import InferenceError, InputError, OvspecError, last_line
from ovspec.utils import progress
from ovspec.utils.files import digest, format_size, remove_tree

_NEARLY_FULL = 20_000_000
_SCRATCH = "scratch"


@contextmanager
def locked(output: Path) -> Iterator[None]:
    """One writer for each output."""
    file = _lock_file(output)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(file)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            with progress.stage(f"Waiting for another ovspec that is writing {output}"):
                lock.acquire()
    except OSError as error:
        raise _unwritable(error) from None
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
    partial, old = _beside(output)
    _clear(output)
    sweep()
    with suppress(OSError):  # so that a sweep finds it, wherever it is
        _note_file(output).write_bytes(os.fsencode(output))
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot create {output}: {error.strerror}. Choose another -o.") from None
    try:
        yield partial
        _swap(partial, output, old)
        derived.forget(output)
        derived.hand_over(partial, output)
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
        _clear(output)


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder for the length of the block. It is in the cache, since the system's own may be in memory."""
    sweep()
    folder = cache.root() / _SCRATCH / uuid.uuid4().hex
    with ExitStack() as stack:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_scratch, folder)
            stack.enter_context(FileLock(folder.with_suffix(".lock")))
            folder.mkdir()
        except OSError as error:
            raise _unwritable(error) from None
        yield folder


def sweep() -> None:
    """Delete what killed processes left behind, and what was derived from bundles that are gone."""
    for output in _unfinished_outputs():
        with suppress(OSError), FileLock(_lock_file(output), timeout=0):
            _clear(output)
    for folder in cache.root().glob(f"{_SCRATCH}/*"):
        if folder.is_dir():
            with suppress(OSError):
                with FileLock(folder.with_suffix(".lock"), timeout=0):
                    pass
                _remove_scratch(folder)
    for folder in cache.removed_folders():
        remove_tree(folder, ignore_errors=True)
    with suppress(OSError):
        derived.sweep()


def _unwritable(error: OSError) -> InputError:
    return InputError(f"Cannot write to {cache.root()}: {error.strerror}. Set OVSPEC_CACHE to another folder.")


def _lock_file(output: Path) -> Path:
    return cache.root() / "locks" / f"{digest(output.resolve())}.lock"


def _note_file(output: Path) -> Path:
    return _lock_file(output).with_suffix(".staging")


def _beside(output: Path) -> tuple[Path, Path]:
    """The new bundle while it is written, and the old one while the two are swapped."""
    return output.with_name(f".{output.name}.partial"), output.with_name(f".{output.name}.old")


def _unfinished_outputs() -> set[Path]:
    outputs = {partial.with_name(partial.stem[1:]) for partial in cache.models().glob(".?*.partial")}
    for note in cache.root().glob("locks/*.staging"):
        with suppress(OSError, ValueError):
            output = Path(os.fsdecode(note.read_bytes()))
            if note == _note_file(output):  # it is whole
                outputs.add(output)
    return outputs


def _clear(output: Path) -> None:
    partial, old = _beside(output)
    if old.exists() and not output.exists():  # stopped between the two renames
        old.rename(output)
    for leftover in (partial, old):
        remove_tree(leftover, ignore_errors=True)
    derived.forget(partial)
    if not (partial.exists() or old.exists()):
        with suppress(OSError):
            _note_file(output).unlink()


def _remove_scratch(folder: Path) -> None:
    remove_tree(folder, ignore_errors=True)
    remove_tree(folder.with_suffix(".lock"), ignore_errors=True)
    derived.forget(folder)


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
