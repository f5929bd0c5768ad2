"""Where a model, head or adapter comes from: a folder, a GGUF file, or the Hugging Face hub."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovspec.bundles import cache, catalog, staging
from ovspec.bundles.hub import HubRepo
from ovspec.bundles.layout import (
    EMBEDDING_GRAPH,
    GRAPH,
    LANGUAGE_GRAPH,
    MTP_GRAPH,
    PER_LAYER_GRAPH,
    VISION_GRAPHS,
    is_exported,
)
from ovspec.bundles.lineage import MODEL_CARD, base_models
from ovspec.bundles.manifest import MANIFEST
from ovspec.errors import ModelError
from ovspec.loaders.checkpoint import weight_files
from ovspec.loaders.gguf import parts
from ovspec.loaders.lora import ADAPTER_CONFIG, ADAPTER_FILES, is_adapter
from ovspec.loaders.stored import refuse_lfs_pointer
from ovspec.utils import progress
from ovspec.utils.files import PathLike, digest, read_optional_json, shipped
from ovspec.utils.identity import checksum, source_key
from ovspec.utils.version import __version__

_GRAPHS = (GRAPH, LANGUAGE_GRAPH, EMBEDDING_GRAPH, PER_LAYER_GRAPH, MTP_GRAPH, *VISION_GRAPHS)
_SMALL_ENDINGS = (".json", ".jinja", ".txt", ".model")
_OPENVINO_TOKENIZER = re.compile(r"openvino_(de)?tokenizer\.(xml|bin)")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<tag>\w[\w./+-]*))?")
_GGUF_REPO_ENDING = re.compile(r"[-._]gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    name: str  # a hub id, with any `:TYPE` of a GGUF file, or a path's last part. Never a path: bundles record it
    local: Path | None
    gguf: Path | None = None  # a local one
    hub: HubRepo | None = field(default=None, compare=False)

    @classmethod
    def find(cls, given: PathLike) -> "Source":
        """This touches no network."""
        text, path = str(given), Path(given).expanduser()
        if text.strip() and path.is_dir():
            return cls(path.resolve().name, path / "target" if (path / MANIFEST).is_file() else path)
        if text == catalog.STARTER_HEAD:
            return cls(text, shipped("starter-head"))
        if path.is_file() and parts.is_gguf(path):
            return cls(path.name, None, path)
        hub_id = _HUB_ID.fullmatch(text) if isinstance(given, str) else None
        if path.suffix.lower() == ".gguf" and not (hub_id and hub_id["tag"]):
            refuse_lfs_pointer(path)
            raise ModelError(f"{given} is missing or not a GGUF file. Check the path, or download the file again.")
        if path.is_file():
            raise ModelError(f"{given} is a file. Give the folder that holds the model.")
        if hub_id:
            return cls(text, None, hub=HubRepo(hub_id["repo"], tag=hub_id["tag"]))
        raise ModelError(
            f"There is no model {text!r}: it is not a folder, a GGUF file, a Hugging Face id (owner/name) or a name "
            f"from `ovspec inspect` or `ovspec cache list`.{catalog.suggestion(text)}"
        )

    def to_json(self) -> dict[str, Any]:
        """What finds the same files again, from any working folder. It holds a local source's path."""
        if self.hub:
            return {"name": self.name, "revision": self.hub.revision, "tag": self.hub.tag}
        if self.gguf:
            # Not resolved: in the hub's cache, a link's target has no name that leads to the other parts.
            return {"name": self.name, "gguf": str(self.gguf.absolute())}
        assert self.local
        return {"name": self.name} | ({} if self.name == catalog.STARTER_HEAD else {"local": str(self.local.resolve())})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Source":
        """This touches no network, and nor does reading a revision that the hub's cache has."""
        name = str(stored["name"])
        if place := stored.get("local") or stored.get("gguf"):
            if not Path(place).exists():
                raise ModelError(f"{place} is no longer there. Put it back, or give its new path as the model.")
            return cls(name, Path(place)) if "local" in stored else cls(name, None, Path(place))
        if name == catalog.STARTER_HEAD:
            return cls(name, shipped("starter-head"))
        return cls(name, None, hub=HubRepo(name.partition(":")[0], stored.get("revision"), stored.get("tag")))

    @property
    def is_remote(self) -> bool:
        return self.hub is not None

    @property
    def is_gguf(self) -> bool:
        """A repository goes by its name, since this touches no network."""
        if self.hub:
            return bool(self.hub.tag or _GGUF_REPO_ENDING.search(self.name))
        return self.gguf is not None

    @property
    def short_name(self) -> str:
        recorded = read_optional_json(self.local.parent / MANIFEST).get("source") if self.local else None
        name = str(recorded or self.name).partition(":")[0].rpartition("/")[2]
        return _GGUF_REPO_ENDING.sub("", parts.model_name(name))

    @property
    def identity(self) -> str:
        """For naming cache entries."""
        if self.name == catalog.STARTER_HEAD and self.local:
            # By content, since reinstalling the package changes the file's date.
            return checksum(self.local / "model.safetensors")
        if self.gguf:
            return _gguf_identity(self.gguf)
        return source_key(self.local) if self.local else self.name.lower()

    def small_files(self) -> Path:
        """A folder with the config and the tokenizer, so that checks can come before the long download.

        A GGUF file holds those itself, so it is downloaded.
        """
        if self.is_gguf:
            return _gguf_small_files(self.weights())
        if self.local:
            return self.local
        assert self.hub
        if not self.hub.fetch(self._small_names, small=True):
            raise ModelError(f"{self.name} has no config.json, so it is not a model that ovspec can read.")
        return self.hub.folder

    def weights(self, *, with_code: bool = False) -> Path:
        """A GGUF file, or the folder of a checkpoint, an adapter or an export. It is downloaded if need be."""
        if self.hub is None:
            place = self.gguf or self.local
            assert place
            return place
        if self.is_gguf:
            self.hub.tag = self.hub.fetch(self._gguf_names)[0]  # pinned, like the revision
            return self.hub.folder / self.hub.tag
        folder = self.small_files()
        if not self.hub.fetch(lambda names: _weight_names(folder, names, with_code)):
            raise ModelError(f"{self.name} has no weights in safetensors, PyTorch or OpenVINO format.")
        return folder

    def mmproj(self, *, may_download: bool) -> Path | None:
        """The file with the vision tower of a GGUF model, if it has one."""
        model = self.weights()
        beside = [file.name for file in model.parent.iterdir()]
        if found := parts.choose_mmproj(beside, model.name, holds_one_model=self.is_remote):
            return model.parent / found[0]
        if self.hub is None or not may_download:
            return None
        found = self.hub.fetch(lambda names: parts.choose_mmproj(names, model.name, holds_one_model=True))
        return self.hub.folder / found[0] if found else None

    def _small_names(self, names: list[str]) -> list[str]:
        has_weights = any(name.endswith((".safetensors", ".bin")) for name in names)
        if not has_weights and (choices := parts.models_by_tag(names)):
            raise ModelError(f"{self.name} holds GGUF files. {self._how_to_choose(choices)}")
        small = [
            name
            for name in names
            if "/" not in name and (name.endswith(_SMALL_ENDINGS) or name in (*_GRAPHS, MODEL_CARD))
        ]
        if "tokenizer.json" not in names:
            small += filter(_OPENVINO_TOKENIZER.fullmatch, names)
        return small if {"config.json", ADAPTER_CONFIG} & set(names) else []

    def _gguf_names(self, names: list[str]) -> list[str]:
        assert self.hub
        tag = self.hub.tag
        chosen = parts.choose_model(names, tag)
        if self.hub.gguf_architecture not in (None, *parts.SIDECAR_ARCHITECTURES):
            from ovspec.loaders.gguf.config import check_architecture

            check_architecture(self.hub.name, str(self.hub.gguf_architecture))
        if chosen or not self.hub.is_listed:
            return chosen
        if choices := parts.models_by_tag(names):
            cause = f"no one file of the type {tag}" if tag else "several GGUF files"
            raise ModelError(f"{self.hub.name} has {cause}. {self._how_to_choose(choices)}")
        raise ModelError(f"{self.hub.name} has no GGUF files. Check the name, and leave out any `:TYPE`.")

    def _how_to_choose(self, choices: Mapping[str, str]) -> str:
        return f"Give {self.name.partition(':')[0]}:TYPE, with one of {', '.join(choices)}."

    def fetch(self) -> Path:
        """The folder of an adapter."""
        if self.is_gguf:
            raise ModelError(f"{self.name} is GGUF, and an adapter must be a folder or a Hugging Face id.")
        return self.weights()

    def describe(self) -> dict[str, Any]:
        """For the manifest, once its files have been fetched."""
        if self.local and (self.local.parent / MANIFEST).is_file():
            earlier = read_optional_json(self.local.parent / MANIFEST)
            return {key: earlier.get(key) for key in ("source", "revision", "base_models")}
        revision = self.hub.revision if self.hub else None
        return {"source": self.name, "revision": revision, "base_models": base_models(self.small_files())}


def _weight_names(folder: Path, names: list[str], with_code: bool) -> list[str]:
    """Of a repository's files, given the folder of its small ones."""
    adapter = [name for name in ADAPTER_FILES if name in names][:1]
    if adapter and is_adapter(folder):
        return adapter
    if is_exported(folder):
        graphs = [name.replace(".xml", ".bin") for name in _GRAPHS if name in names]
        return [*graphs, *filter(_OPENVINO_TOKENIZER.fullmatch, names)]
    weights = weight_files(folder, names)
    code = [name for name in names if with_code and name.endswith(".py") and "/" not in name]
    return weights and [*weights, *adapter, *code]


def _gguf_identity(file: Path) -> str:
    return source_key([part for part in parts.parts_of(file) if part.is_file()])


def _gguf_small_files(file: Path) -> Path:
    folder = cache.root() / "gguf" / digest(__version__, _gguf_identity(file))
    with staging.locked(folder):
        if not folder.is_dir():
            from ovspec.loaders.gguf.small_files import write_small_files

            with staging.staged(folder) as partial, progress.stage(f"Reading {file.name}"):
                write_small_files(file, partial)
    return folder
