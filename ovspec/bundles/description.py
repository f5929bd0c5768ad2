"""The description of a model that ovspec has built: its config, and where its tensors are.

They are in the export beside it, which the kernels then read with no graph. Or, for a model that was converted on the
fly, they are still in the files that it came from, and the export is written only once a route needs it.
"""

import gc
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ovspec.architectures.registry import build_model
from ovspec.bundles import room, staging
from ovspec.bundles.checksums import graph_key, record_checksums
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.layout import DESCRIPTION, GRAPH, is_exported, is_linked
from ovspec.bundles.origin import Origin
from ovspec.bundles.sources import Source
from ovspec.errors import InferenceError, ModelError, last_line
from ovspec.graph.model import Model
from ovspec.graph.ops import Attention
from ovspec.graph.weights import Weight
from ovspec.ir.storage import StoredTensor, read_tensor
from ovspec.ir.writing import write_ir
from ovspec.loaders.checkpoint import Checkpoint, read_tensors
from ovspec.loaders.heads.checkpoints import standard_tensors
from ovspec.quantisation.compression import Compression, Keep, compress
from ovspec.utils import progress
from ovspec.utils.files import digest, replacing
from ovspec.utils.identity import checksum

_SCRATCH_GRAPH = ".partial.xml"
_GRAPH_LOCK = "graphs"  # one for the target and the draft, since both add to the manifest


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Link(_Record):
    """How to get the tensors from the model's own files again."""

    source: dict[str, Any]
    lora: dict[str, Any] | None
    identity: str
    compression: Compression
    keep: Keep
    names: list[str]  # a head may store tensors that it takes from its target instead

    @classmethod
    def to(cls, origin: Origin, checkpoint: Checkpoint, compression: Compression, keep: Keep) -> "Link":
        return cls(
            source=origin.source.to_json(),
            lora=origin.lora.to_json() if origin.lora else None,
            identity=origin.identity,
            compression=compression,
            keep=keep,
            names=list(checkpoint.tensors),
        )


class Description(_Record):
    version: Literal[1] = 1
    config: dict[str, Any]
    link: Link | None = None
    tensors: dict[str, StoredTensor] = {}
    seal: str = ""  # of the above and the graph, since another tool may have rewritten either

    def seal_for(self, graph_file: Path) -> str:
        return digest(checksum(graph_file), self.model_dump(mode="json", include={"config", "tensors"}))


def read_description(folder: Path) -> Description | None:
    """None for an export that must be imported: another tool's, an earlier or later release's, or an edited one."""
    file = folder / DESCRIPTION
    if not file.is_file():
        return None
    try:
        description = Description.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        description = None
    if is_exported(folder):
        return description if description and description.seal == description.seal_for(folder / GRAPH) else None
    if not (description and description.link):
        raise ModelError(f"{folder / GRAPH} is missing. Copy the whole folder, or convert it again with --force.")
    return description


def read_model(folder: Path) -> Model | None:
    """Of a folder that has a description. No weight is read yet."""
    description = read_description(folder)
    return build_model(description.config, _tensors(folder, description)) if description else None


def linked_identity(folder: Path) -> str | None:
    """Of a model that was converted on the fly. It stays the same when its graph is written."""
    description = read_description(folder)
    if not (description and description.link):
        return None
    return digest(description.model_dump(mode="json", include={"config", "link"}))


def model_key(folder: Path) -> str:
    """Names what is made from a model's weights, wherever they are."""
    return linked_identity(folder) or graph_key(folder)


def attention_windows(folder: Path) -> list[int | None]:
    """Of a decoder: each attention layer's, or None where it sees everything."""
    model = read_model(folder)
    return [op.window for op in model.ops_of(Attention)] if model else ModelConfig(folder).windows


def compressed_tensors(
    config: Mapping[str, Any], tensors: Mapping[str, Weight], compression: Compression | None, keep: Keep, name: str
) -> dict[str, Weight]:
    """Raises if the tensors do not fit the config."""
    return compress(build_model(config, tensors, name), tensors, compression, keep)


def write_link(folder: Path, config: Mapping[str, Any], link: Link) -> None:
    _write_description(folder, Description(config=dict(config), link=link))


def write_export(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Weight], stage: str, link: Link | None = None
) -> None:
    """The graph comes last, since it is what makes a folder count as exported."""
    scratch = folder / _SCRATCH_GRAPH
    try:
        with progress.stage(stage) as report:
            stored = write_ir(build_model(config, tensors), tensors, scratch, report)
        scratch.with_suffix(".bin").replace((folder / GRAPH).with_suffix(".bin"))
        description = Description(config=dict(config), link=link, tensors=stored)
        _write_description(folder, description.model_copy(update={"seal": description.seal_for(scratch)}))
        scratch.replace(folder / GRAPH)
    finally:
        gc.collect()  # Windows cannot delete a file that is still open
        for file in (scratch, scratch.with_suffix(".bin")):
            file.unlink(missing_ok=True)


def ensure_graph(folder: Path) -> None:
    """Write the export of a model that was converted on the fly, unless it is there."""
    if not is_linked(folder):
        return
    with staging.locked(folder.parent / _GRAPH_LOCK):
        description = read_description(folder)
        if is_exported(folder) or description is None:  # another process has written it meanwhile
            return
        tensors = _tensors(folder, description)
        size = sum(StoredTensor(weight.shape, weight.format, 0).end for weight in tensors.values())
        room.check_disk(folder, size, "The model's OpenVINO graph", "Free some space, or move OVSPEC_CACHE.")
        try:
            write_export(folder, description.config, tensors, "Writing the OpenVINO graph, once", description.link)
        except (OSError, RuntimeError) as error:
            raise InferenceError(f"Could not write to {folder}: {last_line(error)}") from error
        record_checksums(folder.parent)


def drop_link(folder: Path) -> None:
    """From the copy of an export, which must hold no path."""
    if description := read_description(folder):
        _write_description(folder, description.model_copy(update={"link": None}))
    else:
        (folder / DESCRIPTION).unlink(missing_ok=True)


def _write_description(folder: Path, description: Description) -> None:
    with replacing(folder / DESCRIPTION) as scratch:
        scratch.write_text(description.model_dump_json(), encoding="utf-8")


def _tensors(folder: Path, description: Description) -> dict[str, Weight]:
    if is_exported(folder):
        file = (folder / GRAPH).with_suffix(".bin")
        return {name: read_tensor(name, file, stored) for name, stored in description.tensors.items()}
    link = description.link
    assert link is not None
    origin = unchanged_origin(link, folder)
    model_type = description.config["model_type"]
    if model_type in ("eagle3", "dflash"):
        source = origin.source.weights()
        stored = standard_tensors(model_type, source, read_tensors(source))
    else:
        checkpoint = origin.mtp_head() if model_type == "mtp" else origin.checkpoint()
        stored = checkpoint.tensors if checkpoint else {}
    tensors = {name: stored[name] for name in link.names if name in stored}
    return compressed_tensors(description.config, tensors, link.compression, link.keep, origin.source.name)


def unchanged_origin(link: Link, folder: Path) -> Origin:
    try:
        origin = Origin(Source.from_json(link.source), Source.from_json(link.lora) if link.lora else None)
        if origin.identity == link.identity:
            return origin
    except (OSError, ModelError):
        pass
    raise ModelError(
        f"{folder.parent.name} was converted on the fly, and the files that it came from have moved or changed. "
        "Give those to -m again. `ovspec convert` makes a bundle that stands alone."
    )
