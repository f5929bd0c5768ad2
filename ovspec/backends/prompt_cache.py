"""Keeps blocks of a KV cache in files, so that another process need not read the same prompt again.

A block's name is a hash of all that it depends on: the model, the kernels, the cache scope and every token and image
up to its end. A file appears whole or not at all, and ends in a checksum. So processes share a folder with no lock.
"""

import contextlib
import hashlib
import os
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ovspec.backends.options import BackendOptions
from ovspec.backends.runner import SequenceCache
from ovspec.errors import InputError
from ovspec.utils import progress
from ovspec.utils.files import PathLike, digest

FOLDER = "ovspec-prompts"  # within the user's folder, so that nothing else there is ever deleted

_DEFAULT_GB = 8
_PRIVATE = 0o700
_CHECKSUM_BYTES = 4
_SWEEP_SHARE = 0.05  # of the limit: so much is written between two looks at the folder's size


class PromptCache:
    def __init__(self, folder: PathLike, limit: int, key: object) -> None:
        """`limit` is in bytes, for all models together. `key` names the model and whatever else decides its bits."""
        self._folder = Path(folder).expanduser() / FOLDER
        self._limit = limit
        self._key = key
        self._room = 0  # that may be written before the next sweep
        self._has_warned = False
        try:
            self._folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise InputError(
                f"Cannot keep a prompt cache in {folder}: {error.strerror}. Give another folder."
            ) from None

    @classmethod
    def of(cls, options: BackendOptions, key: object) -> "PromptCache | None":
        if options.prompt_cache is None:
            return None
        return cls(options.prompt_cache, int((options.prompt_cache_gb or _DEFAULT_GB) * 1e9), key)

    def names(self, tokens: Sequence[int], cache: SequenceCache, block_size: int) -> list[str]:
        """Of each full block that these tokens would have in that cache."""
        prefix = hashlib.sha256(f"{digest(self._key)} {cache.salt!r} ".encode())
        names = []
        for end in range(block_size, len(tokens) + 1, block_size):
            prefix.update(np.array(tokens[end - block_size : end], np.int32).data)
            if images := cache.images.keys(end - block_size, end):
                prefix.update(repr(images).encode())
            names.append(prefix.hexdigest())
        return names

    def has(self, name: str) -> bool:
        return (self._folder / name).is_file()

    def read(self, name: str, arrays: Sequence[np.ndarray]) -> bool:
        """Fill `arrays`. A file that is missing or damaged is a miss, after which they hold anything."""
        file = self._folder / name
        with contextlib.suppress(OSError):
            with file.open("rb") as stream:
                is_whole = all(stream.readinto(array.data) == array.nbytes for array in arrays)
                is_sound = is_whole and stream.read(_CHECKSUM_BYTES + 1) == _checksum(name, arrays)
            if is_sound:
                return True
            file.unlink()
        return False

    def write(self, name: str, arrays: Sequence[np.ndarray]) -> None:
        """It replaces any file of that name, which may be a damaged one."""
        size = sum(array.nbytes for array in arrays) + _CHECKSUM_BYTES
        if size > self._limit:
            return
        try:
            self._make_room(size)
            handle, scratch = tempfile.mkstemp(dir=self._folder)  # which only its owner can read
            try:
                with open(handle, "wb") as stream:
                    stream.writelines([*(array.data for array in arrays), _checksum(name, arrays)])
                os.replace(scratch, self._folder / name)
            finally:
                Path(scratch).unlink(missing_ok=True)
        except OSError as error:
            if not (self._has_warned or self.has(name)):  # on Windows, another process's copy can be in the way
                progress.log.warning("Could not add to the prompt cache: %s. Going on without.", error.strerror)
                self._has_warned = True

    def mark_used(self, names: Sequence[str]) -> None:
        """The last one first, so that a prefix outlives what follows it."""
        for name in reversed(names):
            with contextlib.suppress(OSError):
                os.utime(self._folder / name)

    def _make_room(self, size: int) -> None:
        if size > self._room:
            self._room = max(size, int(self._limit * _SWEEP_SHARE))
            self._sweep(self._limit - self._room)
        self._room -= size

    def _sweep(self, kept_bytes: int) -> None:
        """Delete the files that have been unused for longest. Those of a process that was killed go the same way."""
        files = []
        for file in self._folder.iterdir():
            with contextlib.suppress(OSError):
                files.append((file.stat(), file))
        for status, file in sorted(files, key=lambda entry: -entry[0].st_mtime_ns):
            kept_bytes -= status.st_size
            if kept_bytes < 0:
                with contextlib.suppress(OSError):
                    file.unlink()


def _checksum(name: str, arrays: Sequence[np.ndarray]) -> bytes:
    """With the name, so that one block's content under another's name is a miss too."""
    checksum = zlib.crc32(name.encode())
    for array in arrays:
        checksum = zlib.crc32(array.data, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")
