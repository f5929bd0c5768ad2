"""Whether a model can see, and where its vision tower is.

A bundle that stands alone has the tower's graph beside its target's. For a model that was converted on the fly, that
graph is written into the cache at the first image. A ready-made export has graphs of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ovspec.bundles import derived, room, staging
from ovspec.bundles.checksums import verify_files
from ovspec.bundles.description import read_description, unchanged_origin
from ovspec.bundles.layout import TOWER_GRAPH, VISION, VISION_GRAPHS, is_exported
from ovspec.bundles.origin import Origin
from ovspec.errors import InferenceError, ModelError, last_line
from ovspec.graph.model import Model
from ovspec.graph.ops import EmbedPlaces, Linear, Op
from ovspec.graph.weights import FLOAT_TYPES, Weight
from ovspec.ir.tower import lower_tower
from ovspec.ir.writing import write_ir
from ovspec.loaders.checkpoint import open_tower, read_config, tower_name
from ovspec.loaders.lora import merge_lora
from ovspec.loaders.stored import StoredTower
from ovspec.quantisation.rounding import in_format
from ovspec.utils import progress
from ovspec.utils.files import digest, read_json, write_json
from ovspec.utils.identity import checksum, source_key
from ovspec.utils.version import __version__
from ovspec.vision.base import Family
from ovspec.vision.registry import FAMILIES, SEEING_MODELS, build_tower, family_of


class BlindModelError(ModelError):
    """A model that has no vision tower, or none of a kind that ovspec knows."""


@dataclass(frozen=True)
class Vision:
    family: Family
    folder: Path  # the decoder's
    is_export: bool = False
    # While the tower is still in the files that the model came from:
    source_key: str = ""
    write: Callable[[Path], None] | None = None

    @cached_property
    def key(self) -> str:
        """Names what is made from its weights."""
        if self.write:
            return digest(__version__, self.source_key)
        names = VISION_GRAPHS if self.is_export else (TOWER_GRAPH, VISION)
        files = [self.folder / name for name in names if (self.folder / name).is_file()]
        weights = [file.with_suffix(".bin") for file in files if file.suffix == ".xml"]
        if missing := [file for file in weights if not file.is_file()]:
            raise ModelError(f"{missing[0]} is missing. Copy the whole folder, or convert the model again.")
        verify_files(self.folder, weights)
        return digest(*map(checksum, [*files, *weights]))

    def graphs_folder(self) -> Path:
        """The first time, this may write the tower's graph."""
        if self.write is None:
            return self.folder
        folder = derived.claim(self.key, derived.TOWER, self.folder)
        with staging.locked(folder):
            if not (folder / VISION).is_file():
                with staging.staged(folder) as partial:
                    self.write(partial)
        return folder


def read_vision(folder: Path, name: str, *, may_download: bool = True) -> Vision:
    """Of a decoder's folder, or of a model's small files. Raises `ModelError` if it takes no images."""
    if (folder / VISION).is_file():
        if not (folder / TOWER_GRAPH).is_file():
            raise ModelError(f"{folder / TOWER_GRAPH} is missing. Copy the whole folder, or convert it again.")
        settings = read_json(folder / VISION)
        return Vision(family_of(settings.get("config", {}), settings.get("preprocessor", {})), folder)
    description = read_description(folder)
    if description and description.link:
        origin = unchanged_origin(description.link, folder)
        return vision_of(origin, folder, may_download=may_download)
    tower = _tower_of_a_known_family(folder, name, is_converted=description is not None)
    if is_exported(folder) and not (folder / VISION_GRAPHS[0]).is_file():
        raise ModelError(f"{name} cannot see images without {VISION_GRAPHS[0]}. Download the whole export.")
    return Vision(family_of(tower.config, tower.preprocessor), folder, is_export=True)


def vision_of(origin: Origin, folder: Path, *, fp32: bool = False, may_download: bool = True) -> Vision:
    """Of a model in its original files, whose decoder is converted into `folder`."""
    source = origin.source
    if source.hub and not (may_download or source.hub.folder.is_dir()):
        raise BlindModelError(f"The files of {source.name} are no longer in the hub's cache.")
    key = [origin.identity, source.hub and source.hub.revision]
    if not source.is_gguf:
        tower = _tower_of_a_known_family(source.small_files(), source.name)
    elif file := source.mmproj(may_download=may_download):
        from ovspec.loaders.gguf.mmproj import open_mmproj

        tower = open_mmproj(file, read_config(source.small_files()))
        key.append(source_key([file]))
    elif source.hub and not may_download:
        raise ModelError(f"Any mmproj file of {source.name} is yet to be downloaded.")
    else:
        raise BlindModelError(
            f"{source.name} cannot see images, since it has no mmproj file. If it is a {SEEING_MODELS} model, "
            f"put that file beside it, named mmproj-{source.short_name}.gguf."
        )
    family = family_of(tower.config, tower.preprocessor)

    def write(output: Path) -> None:
        source.weights()  # which downloads them, if they are not here yet
        checkpoint = tower.open()
        if origin.lora:
            checkpoint = merge_lora(checkpoint, origin.lora.fetch(), tower_name)
        _write_tower(build_tower(family, checkpoint.tensors, source.name), output, "f32" if fp32 else "f16")
        write_json(output / VISION, {"config": tower.config, "preprocessor": tower.preprocessor})

    return Vision(family, folder, source_key=digest(*key), write=write)


def _tower_of_a_known_family(folder: Path, name: str, *, is_converted: bool = False) -> StoredTower:
    config = read_config(folder)
    if not config.get("vision_config"):
        was_dropped = " If its original can, convert that again." if is_converted else ""
        raise BlindModelError(f"{name} cannot see images. Use a {SEEING_MODELS} model.{was_dropped}")
    if (kind := config.get("model_type")) not in FAMILIES:
        raise BlindModelError(f"{name} is a {kind} model, of which ovspec runs only the text. Use {SEEING_MODELS}.")
    return open_tower(folder)


def _write_tower(model: Model, output: Path, format: str) -> None:
    """In floats, since integers make a tower's passes no quicker, and its rows three times as wrong."""
    matrices: dict[str, Weight] = {}

    def stored(weight: Weight) -> Weight:
        return matrices.setdefault(weight.name, in_format(weight, format))

    def with_stored_matrix(op: Op) -> Op:
        if isinstance(op, Linear) and isinstance(op.weight, Weight):
            return replace(op, weight=stored(op.weight))
        return replace(op, table=stored(op.table)) if isinstance(op, EmbedPlaces) else op

    model = replace(model, ops=tuple(map(with_stored_matrix, model.ops)))
    size = sum(weight.size for weight in matrices.values()) * FLOAT_TYPES[format].itemsize
    room.check_disk(output, size, "The model's vision tower", "Free some space, or move OVSPEC_CACHE.")
    try:
        with progress.stage("Converting the vision tower, once") as report:
            write_ir(model, matrices, output / TOWER_GRAPH, report, lower_tower)
    except (OSError, RuntimeError) as error:
        raise InferenceError(f"Could not write to {output}: {last_line(error)}") from error
