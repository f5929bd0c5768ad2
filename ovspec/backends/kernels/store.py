"""Packed weights in the user's cache. They are written once and then mapped, so a warm start reads no graph."""

import contextlib
import hashlib
import io
import mmap
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from pydantic import TypeAdapter

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels import abi
from ovspec.backends.kernels.binding import Packed
from ovspec.backends.kernels.checks import MismatchError
from ovspec.backends.kernels.library import Library
from ovspec.backends.kernels.packing import Packer
from ovspec.backends.kernels.plan import Decoder
from ovspec.bundles import cache
from ovspec.bundles.layout import graph_files, weight_files
from ovspec.utils.files import digest, replacing
from ovspec.utils.version import __version__

_SAMPLES, _SAMPLE_BYTES = 64, 1024
_UNUSED_SECONDS = 30 * 24 * 3600  # after which a model's packed weights are deleted

# Lays a packer's weights down, in the cache or in memory.
Save = Callable[[Decoder, Packer], Packed]


@dataclass(frozen=True)
class _Record:
    """Written last, so that it vouches for the weights beside it. A refusal is kept too, as it takes time to find."""

    plan: Decoder | None = None
    weights_written_ns: int = 0
    refusal: str = ""
    is_mismatch: bool = False


_RECORD = TypeAdapter(_Record)


def graph_key(folder: Path) -> str:
    """Changes when a graph or its weights do, but not when their folder is renamed, as a new bundle's is."""
    weights = weight_files(folder)[0]
    status = weights.stat()
    content = hashlib.sha256(graph_files(folder)[0].read_bytes())
    # Two fine-tunes have one size, and some installers give every file one date.
    with weights.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek(status.st_size * sample // _SAMPLES)
            content.update(file.read(_SAMPLE_BYTES))
    return digest(content.hexdigest(), status.st_size, status.st_mtime_ns)


class Entry:
    def __init__(self, library: Library, *key: object) -> None:
        name = digest(__version__, abi.ABI_VERSION, library.isa, *key)
        self._library = library
        self._record = cache.compiled() / f"{name}.plan.json"
        self._weights = cache.compiled() / f"{name}.packed"

    def load(self, build: Callable[[Save], Packed], validate: Callable[[Packed], object]) -> Packed:
        """What is stored, or else what `build` makes. `build` and `validate` raise `UnsupportedError`."""
        if packed := self.open(validate):
            return packed
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # a cache that cannot be written needs no lock
                self._record.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self._record.parent / ".packing.lock"))
                _remove_unused(self._record.parent)
            return self.open(validate) or self._build(build)

    def open(self, validate: Callable[[Packed], object]) -> Packed | None:
        """None if it is missing or damaged."""
        try:
            record = _RECORD.validate_json(self._record.read_bytes())
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):
            self._record.touch()
        if record.refusal:
            raise (MismatchError if record.is_mismatch else UnsupportedError)(record.refusal)
        with contextlib.suppress(OSError, ValueError, UnsupportedError):
            if record.plan and self._weights.stat().st_mtime_ns == record.weights_written_ns:
                packed = self._map(record.plan)
                validate(packed)
                return packed
        return None

    def _build(self, build: Callable[[Save], Packed]) -> Packed:
        try:
            packed = build(self._save)
        except UnsupportedError as error:
            self._write_record(_Record(refusal=str(error), is_mismatch=isinstance(error, MismatchError)))
            with contextlib.suppress(OSError):
                self._weights.unlink()
            raise
        with contextlib.suppress(OSError):
            self._write_record(_Record(packed.plan, self._weights.stat().st_mtime_ns))
        return packed

    def _save(self, plan: Decoder, packer: Packer) -> Packed:
        try:
            self._weights.unlink(missing_ok=True)
            with replacing(self._weights) as scratch, scratch.open("wb") as file:
                packer.write(file)
                file.flush()
                os.fsync(file.fileno())
            return self._map(plan)
        except OSError:  # a full or read-only cache costs time at each start, and nothing after that
            packer.write(memory := io.BytesIO())
            return Packed(plan, np.frombuffer(memory.getbuffer(), np.uint8), self._library)

    def _map(self, plan: Decoder) -> Packed:
        with self._weights.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if sys.platform == "linux":  # for when the file is next read from the disk
            with contextlib.suppress(OSError):
                mapped.madvise(mmap.MADV_HUGEPAGE)
        return Packed(plan, np.frombuffer(mapped, np.uint8), self._library)

    def _write_record(self, record: _Record) -> None:
        with contextlib.suppress(OSError), replacing(self._record) as scratch:
            scratch.write_bytes(_RECORD.dump_json(record))


def _remove_unused(folder: Path) -> None:
    """Otherwise each model that was converted again, or deleted, would leave its weights here for good."""
    for weights in folder.glob("*.packed"):
        record = weights.with_suffix(".plan.json")
        with contextlib.suppress(OSError):
            if not record.exists() or time.time() - record.stat().st_mtime > _UNUSED_SECONDS:
                weights.unlink()
                record.unlink()
