"""Finds weights that were damaged in a copy. They can have the right size, and would give wrong text with no error."""

import contextlib
import hashlib
from pathlib import Path

from ovspec.bundles import cache
from ovspec.bundles.bundle import read_manifest
from ovspec.bundles.layout import is_exported, weight_files
from ovspec.bundles.manifest import MANIFEST
from ovspec.errors import ModelError
from ovspec.utils import progress
from ovspec.utils.files import digest

_CHUNK_BYTES = 2**20


def checksums(bundle: Path) -> dict[str, str]:
    """Of the weights alone, since users do edit a config or a chat template."""
    files = [file for folder in sorted(bundle.iterdir()) if is_exported(folder) for file in weight_files(folder)]
    return {file.relative_to(bundle).as_posix(): _sha256(file) for file in files}


def verify_weights(folder: Path) -> None:
    """Of a target or draft whose bundle records a checksum. A file is read again only once it has changed."""
    if not (folder.parent / MANIFEST).is_file():
        return
    recorded = read_manifest(folder.parent).get("checksums", {})
    for file in weight_files(folder):
        if wanted := recorded.get(f"{folder.name}/{file.name}"):
            _verify(file, wanted)


def _verify(file: Path, wanted: str) -> None:
    status = file.stat()
    state = digest(wanted, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    receipt = cache.root() / "verified" / digest(file.resolve())
    with contextlib.suppress(OSError, ValueError):
        if receipt.read_text(encoding="ascii") == state:
            return
    with progress.stage(f"Checking the {file.parent.name}'s weights, once"):
        if _sha256(file) != wanted:
            raise ModelError(
                f"{file} is cut short or damaged: it does not have the checksum in {MANIFEST}. "
                "Copy the bundle again, or convert the model again with --force."
            )
    with contextlib.suppress(OSError):
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.write_text(state, encoding="ascii")


def _sha256(file: Path) -> str:
    content = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            content.update(chunk)
    return content.hexdigest()
