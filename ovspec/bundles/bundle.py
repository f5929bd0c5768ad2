"""A converted model on disk: the target's export, an optional draft, and the manifest that ties them."""

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ovspec.bundles.config import ModelConfig
from ovspec.bundles.description import attention_windows
from ovspec.bundles.layout import graph_files, has_recurrent_state, is_exported, is_linked, mtp_graph, weight_files
from ovspec.bundles.manifest import FORMAT_VERSION, MANIFEST, DFlashHead, Eagle3Head, Manifest, MtpHead, read_manifest
from ovspec.bundles.vision import BlindModelError, Vision, read_vision
from ovspec.errors import InputError, ModelError
from ovspec.text.tokenizer import Tokenizer, shared_tokenizer
from ovspec.utils.files import read_json, read_optional_json


@dataclass(frozen=True)
class Bundle:
    path: Path
    target: Path
    draft: Path | None
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        """A bundle, or an optimum-intel export as a bundle. An export's only draft is its MTP head, if it has one."""
        if not (folder / MANIFEST).is_file():
            mtp = mtp_graph(folder)
            implied = Manifest(format_version=FORMAT_VERSION, draft=MtpHead(kind="mtp") if mtp else None)
            return cls(folder, _with_graph(folder), mtp, implied)
        manifest = read_manifest(folder)
        draft = _with_graph(folder / "draft") if manifest.draft else None
        return cls(folder, _with_graph(folder / "target"), draft, manifest)

    @classmethod
    def described_by(cls, folder: Path, name: str | None = None) -> "Bundle":
        """Of a model's small files alone, which is enough to check a prompt."""
        return cls(folder, folder, None, Manifest(format_version=FORMAT_VERSION, source=name))

    @staticmethod
    def is_runnable(folder: Path) -> bool:
        return (folder / MANIFEST).is_file() or is_exported(folder) or is_linked(folder)

    def with_draft_of(self, folder: Path) -> "Bundle":
        """`folder` is as a bundle, but for having no target."""
        other = read_manifest(folder)
        manifest = self.manifest.model_copy(update={"draft": other.draft, "hidden_layers": other.hidden_layers})
        return replace(self, draft=_with_graph(folder / "draft"), manifest=manifest)

    @property
    def draft_kind(self) -> str | None:
        return self.manifest.draft.kind if self.manifest.draft else None

    @property
    def eagle3(self) -> Eagle3Head | None:
        return self.manifest.draft if isinstance(self.manifest.draft, Eagle3Head) else None

    @property
    def dflash(self) -> DFlashHead | None:
        return self.manifest.draft if isinstance(self.manifest.draft, DFlashHead) else None

    @property
    def has_head(self) -> bool:
        """Whether its draft reads the target's hidden states."""
        return self.draft_kind not in (None, "model")

    @property
    def draft_windows(self) -> list[int | None]:
        assert self.draft is not None
        if self.dflash:
            return []  # its graph has masks of its own
        if self.eagle3:
            return [self.eagle3.sliding_window]
        return [None] if self.draft_kind == "mtp" else attention_windows(self.draft)

    @cached_property
    def config(self) -> ModelConfig:
        return ModelConfig(self.target)

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether the target has layers with a state in place of a KV cache."""
        return has_recurrent_state(self.target)

    def vision(self, *, may_download: bool = True) -> Vision:
        """Raises `ModelError` if it takes no images."""
        return read_vision(self.target, self.manifest.source or self.path.name, may_download=may_download)

    @cached_property
    def may_see(self) -> bool:
        """False only if it surely takes no images. This downloads nothing."""
        try:
            self.vision(may_download=False)
        except InputError as error:
            return not isinstance(error, BlindModelError)
        return True

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return shared_tokenizer(self.target)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_optional_json(self.target / "generation_config.json")


def _with_graph(folder: Path) -> Path:
    if is_linked(folder):
        return folder
    for file in (*graph_files(folder), *weight_files(folder)):
        if not file.is_file():
            raise ModelError(f"{file} is missing. Copy the whole folder, or convert the model again with --force.")
    return folder


class DraftCheck(NamedTuple):
    source: str
    tokens_per_pass: float


def read_draft_check(folder: Path) -> DraftCheck | None:
    """What conversion measured of a bundle's draft. A damaged bundle has none, so that it can be listed or replaced."""
    with contextlib.suppress(InputError, KeyError, TypeError, ValueError):
        draft = read_json(folder / MANIFEST)["draft"]
        return DraftCheck(draft["source"], float(draft["tokens_per_pass"]))
    return None
