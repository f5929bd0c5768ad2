"""The user's cache of converted and compiled models."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from ovspec.bundles import derived
from ovspec.errors import InputError
from ovspec.utils.files import PathLike, cache_root, digest, folder_size, read_optional_json, remove_tree, write_json


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    size: int


def root() -> Path:
    return cache_root()


def models() -> Path:
    return root() / "models"


def compiled() -> Path:
    return derived.folder()


def drafts() -> Path:
    """Those that were found for models without one."""
    return root() / "drafts"


def fits() -> Path:
    """The work of int4 conversions that have not finished."""
    return root() / "unfinished-fits"


def model_named(name: PathLike) -> Path | None:
    """The converted model that `ovspec cache list` shows under this name. A folder of that name comes first."""
    is_name = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name) and not Path(name).exists()
    return models() / name if is_name and (models() / name).is_dir() else None


def model_names() -> list[str]:
    return [folder.name for folder in sorted(models().glob("[!.]*"))]


def prefer(source: str, bundle: Path) -> None:
    """Make `bundle` the one that runs when the user names its source."""
    write_json(models() / f".{digest(source)}.json", {"bundle": bundle.name})


def preferred(source: str) -> Path | None:
    name = read_optional_json(models() / f".{digest(source)}.json").get("bundle")
    return models() / name if name and isinstance(name, str) and (models() / name).is_dir() else None


def entries() -> list[Entry]:
    folders = [*(models() / name for name in model_names()), drafts(), fits(), compiled()]
    return [Entry(folder.name, folder, folder_size(folder)) for folder in folders if folder.is_dir()]


def removed_folders() -> list[Path]:
    """Those of removals that did not finish."""
    return [*models().glob(".*.removed"), *root().glob(".*.removed")]


def remove(name: str) -> Entry:
    """With its packed weights and compiled blobs, which the size that is returned includes."""
    entry = next((entry for entry in entries() if entry.name == name), None)
    if entry is None:
        raise InputError(f"The cache has nothing named {name!r}. `ovspec cache list` shows the names.")
    # Renamed first, so that a removal that fails halfway leaves no entry that looks whole.
    doomed = entry.path.with_name(f".{name}.removed")
    remove_tree(doomed, ignore_errors=True)
    try:
        entry.path.rename(doomed)
    except OSError as error:
        raise InputError(f"Cannot remove {name}: {error.strerror}. Close the programs that use it.") from None
    remove_tree(doomed, ignore_errors=True)
    left = folder_size(doomed)  # files that a program has open on Windows, until a later sweep
    return replace(entry, size=entry.size - left + derived.forget(entry.path))
