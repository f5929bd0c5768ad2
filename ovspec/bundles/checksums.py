"""Finds weights that were damaged in a copy. They can have the right size, and would give wrong text with no error."""

from pathlib import Path

from ovspec.bundles.layout import TOWER_GRAPH, graph_files, is_exported, weight_files
from ovspec.bundles.manifest import MANIFEST, read_manifest, write_manifest
from ovspec.errors import ModelError
from ovspec.utils.files import digest
from ovspec.utils.identity import checksum


def checksums(bundle: Path) -> dict[str, str]:
    """Of the weights alone, since users do edit a config or a chat template."""
    files = [file for folder in sorted(bundle.iterdir()) if is_exported(folder) for file in weight_files(folder)]
    files += bundle.glob(f"*/{Path(TOWER_GRAPH).with_suffix('.bin')}")
    return {file.relative_to(bundle).as_posix(): checksum(file) for file in files}


def record_checksums(bundle: Path) -> None:
    """For a bundle that has gained an export."""
    if (bundle / MANIFEST).is_file():
        write_manifest(bundle, read_manifest(bundle).to_json() | {"checksums": checksums(bundle)})


def verify_weights(folder: Path) -> None:
    """Of a target or draft whose bundle records a checksum."""
    if is_exported(folder):
        verify_files(folder, weight_files(folder))


def verify_files(folder: Path, files: list[Path]) -> None:
    if not (folder.parent / MANIFEST).is_file():
        return
    recorded = read_manifest(folder.parent).checksums
    for file in files:
        wanted = recorded.get(f"{folder.name}/{file.name}")
        if wanted and checksum(file) != wanted:
            raise ModelError(
                f"{file} is cut short or damaged: it does not have the checksum in {MANIFEST}. "
                "Copy the bundle again, or convert the model again with --force."
            )


def graph_key(folder: Path) -> str:
    """Names what is made from an export's graph and weights, wherever they are."""
    return digest(*map(checksum, [*graph_files(folder), *weight_files(folder)]))
