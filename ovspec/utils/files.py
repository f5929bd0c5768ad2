"""Reading files as users save them, and writing ours so that a kill leaves no half file."""

import glob
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import resources
from pathlib import Path
from typing import Any

import platformdirs
import psutil

from ovspec.errors import InputError

PathLike = str | os.PathLike[str]


def shipped(name: str) -> Path:
    """A file or folder that is installed with the package."""
    return Path(str(resources.files("ovspec_models") / name))


def cache_root() -> Path:
    return Path(os.environ.get("OVSPEC_CACHE") or platformdirs.user_cache_dir("ovspec", appauthor=False)).expanduser()


def decode_text(data: bytes, origin: object) -> str:
    """UTF-8, -16 or -32 bytes, with or without a BOM, as text with plain newlines."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{origin}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: PathLike) -> str:
    try:
        return decode_text(Path(path).read_bytes(), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def parse_json(text: str, origin: object) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise InputError(f"{origin} is not valid JSON: {cause} at line {error.lineno}.") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply.") from None


def parse_json_object(text: str, origin: object) -> dict[str, Any]:
    value = parse_json(text, origin)
    if not isinstance(value, dict):
        raise InputError(f'{origin} must hold a JSON object, such as {{"name": "value"}}.')
    return value


def read_json(path: PathLike) -> dict[str, Any]:
    return parse_json_object(read_text(path), path)


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` once the block has finished."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):  # of a process that was killed
        writer = leftover.stem.rpartition(".")[2]
        if writer.isdecimal() and not psutil.pid_exists(int(writer)):
            with suppress(OSError):
                leftover.unlink()
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_tree(path: Path, *, ignore_errors: bool = False) -> None:
    """A folder or a file. Read-only files too, such as OpenVINO's blobs, which Windows would refuse to delete."""
    for file in (path, *path.rglob("*")):
        if file.is_file() and not file.is_symlink():
            with suppress(OSError):
                file.chmod(file.stat().st_mode | stat.S_IWRITE)
    if path.is_file():
        with suppress(OSError) if ignore_errors else nullcontext():
            path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=ignore_errors)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode("utf-8")).hexdigest()[:16]


def folder_size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
