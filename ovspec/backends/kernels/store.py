"""Packed weights in the user's cache. They are written once and then mapped, so a warm start reads no graph."""

import contextlib
import io
import mmap
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels import abi
from ovspec.backends.kernels.binding import Packed
from ovspec.backends.kernels.checks import MismatchError
from ovspec.backends.kernels.library import Library
from ovspec.backends.kernels.packing import Packer
from ovspec.backends.kernels.plan import Plan
from ovspec.bundles import derived, staging
from ovspec.utils.files import digest, replacing
from ovspec.utils.identity import checksum
from ovspec.utils.version import __version__

# Lays a packer's weights down, in the cache or in memory.
Save = Callable[[Plan, Packer], Packed]


@dataclass(frozen=True)
class _Record:
    """Written last, so that it vouches for the weights beside it. A refusal is kept too, as it takes time to find."""

    plan: Plan | None = None
    seal: str = ""  # of the plan and the weights together
    refusal: str = ""
    is_mismatch: bool = False


_RECORD = TypeAdapter(_Record)


class Entry:
    def __init__(self, library: Library, owner: Path, *key: object) -> None:
        """`owner` is the folder of the target or draft. `key` is whatever decides the weights, such as a string."""
        name = digest(__version__, abi.ABI_VERSION, library.isa, *key)
        self._library = library
        self._record = derived.claim(name, derived.PLAN, owner)
        self._weights = self._record.with_name(f"{name}{derived.PACKED}")

    def load(self, build: Callable[[Save], Packed], validate: Callable[[Packed], object]) -> Packed:
        """What is stored, or else what `build` makes. `build` and `validate` raise `UnsupportedError`."""
        if packed := self.open(validate):
            return packed
        staging.sweep()  # to make room
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # a cache that cannot be written needs no lock
                stack.enter_context(derived.packing_lock())
            return self.open(validate) or self._build(build)

    def open(self, validate: Callable[[Packed], object]) -> Packed | None:
        """None if it is missing or damaged."""
        try:
            record = _RECORD.validate_json(self._record.read_bytes())
        except (OSError, ValueError):
            return None
        if record.refusal:
            raise (MismatchError if record.is_mismatch else UnsupportedError)(record.refusal)
        with contextlib.suppress(OSError, ValueError, UnsupportedError):
            if record.plan and record.seal == self._seal(record.plan):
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
            self._write_record(_Record(packed.plan, self._seal(packed.plan)))
        return packed

    def _save(self, plan: Plan, packer: Packer) -> Packed:
        try:
            self._record.unlink(missing_ok=True)
            self._weights.unlink(missing_ok=True)
            with replacing(self._weights) as scratch, scratch.open("wb") as file:
                packer.write(file)
                file.flush()
                os.fsync(file.fileno())
            return self._map(plan)
        except OSError:  # a full or read-only cache costs time at each start, and nothing after that
            packer.write(memory := io.BytesIO())
            return Packed(plan, np.frombuffer(memory.getbuffer(), np.uint8), self._library)

    def _seal(self, plan: Plan) -> str:
        return digest(checksum(self._weights), _RECORD.dump_json(_Record(plan)).decode())

    def _map(self, plan: Plan) -> Packed:
        with self._weights.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if sys.platform == "linux":  # for when the file is next read from the disk
            with contextlib.suppress(OSError):
                mapped.madvise(mmap.MADV_HUGEPAGE)
        return Packed(plan, np.frombuffer(mapped, np.uint8), self._library)

    def _write_record(self, record: _Record) -> None:
        with contextlib.suppress(OSError), replacing(self._record) as scratch:
            scratch.write_bytes(_RECORD.dump_json(record))
