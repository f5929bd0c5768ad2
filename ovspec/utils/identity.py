"""How ovspec knows a file: by its content, which is read again only once the file has been touched.

A size and a date alone prove nothing. Copies keep them whatever is lost on the way, two fine-tunes have one size,
and some installers give every file one date.
"""

import contextlib
import hashlib
from functools import lru_cache
from pathlib import Path

from ovspec.utils import progress
from ovspec.utils.files import cache_root, digest, format_size

_CHUNK_BYTES = 2**20
_ANNOUNCED_BYTES = 500_000_000  # a smaller file is read in about a second


def stamp(path: Path) -> str:
    """Changes when a file is written or copied, and not when its folder is renamed. Of a folder, when its files' do."""
    if path.is_dir():
        return digest([(file.name, stamp(file)) for file in _files_in(path)])
    status = path.stat()
    # No copy can keep ctime, which is the last change on POSIX and the creation on Windows.
    return digest(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def checksum(file: Path) -> str:
    """Its SHA-256, from a receipt in the cache for as long as its stamp stays the same."""
    return _checksum(file, receipts() / stamp(file))


def receipts() -> Path:
    return cache_root() / "verified"


def source_key(source: Path | list[Path]) -> str:
    """Names a checkpoint's folder, or the parts of a GGUF file, by place, size and date.

    It is part of the names of converted models, so it must never change. Nor may a restored backup change it.
    """
    if isinstance(source, list):
        return digest(*((file.resolve(), *_size_and_date(file)) for file in source))
    return digest(source.resolve(), [(file.name, *_size_and_date(file)) for file in _files_in(source)])


@lru_cache(maxsize=64)  # for a cache that cannot be written
def _checksum(file: Path, receipt: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        recorded = receipt.read_text(encoding="ascii")
        if len(bytes.fromhex(recorded)) == hashlib.sha256().digest_size:
            with contextlib.suppress(OSError):
                receipt.touch()  # so that it does not expire
            return recorded
    found = _sha256(file)
    with contextlib.suppress(OSError):
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.write_text(found, encoding="ascii")
    return found


def _sha256(file: Path) -> str:
    size = file.stat().st_size
    content = hashlib.sha256()
    stage = progress.stage(f"Checking {format_size(size)} of weights, once") if size > _ANNOUNCED_BYTES else None
    with stage or contextlib.nullcontext() as report, file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            content.update(chunk)
            if report:
                report(stream.tell() / size)
    return content.hexdigest()


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.is_file())


def _size_and_date(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
