"""A converted model on disk: the target's export, an optional draft, and the manifest that ties them."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ovspec.bundles.manifest import FORMAT_VERSION, MANIFEST, damaged_key
from ovspec.errors import InputError, ModelError
from ovspec.text.tokenizer import Tokenizer, shared_tokenizer
from ovspec.utils.files import read_json, read_optional_json, write_json

GRAPH = "openvino_model.xml"

_MOST_SMALL_BYTES = 600_000_000
_SUPPORTED_TYPES = ("llama", "qwen2", "qwen3", "mistral", "phi3")


def is_small(folder: Path) -> bool:
    return (folder / GRAPH).with_suffix(".bin").stat().st_size <= _MOST_SMALL_BYTES


def is_head_config(raw: Mapping[str, Any]) -> bool:
    return "draft_vocab_size" in raw or "eagle" in str(raw.get("architectures")).lower()


def _context_limit(raw: Mapping[str, Any]) -> int:
    stated = int(raw["max_position_embeddings"])
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type"))
    original = rope.get("original_max_position_embeddings") or raw.get("original_max_position_embeddings") or stated
    if kind in ("longrope", "su"):
        # Past this length the model changes its rope for the whole call, so drafts would change the text.
        return min(stated, int(original))
    if kind == "yarn":  # model cards say to add this block, and to leave the stated length as it is
        return max(stated, int(int(original) * float(rope.get("factor") or 1)))
    return stated


class ModelConfig:
    """What ovspec needs from a decoder's `config.json`."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "config.json").is_file():
            raise ModelError(f"{folder} has no config.json, so it is not a model folder. Check the path.")
        self.raw = raw = read_json(folder / "config.json")
        if is_head_config(raw):
            raise ModelError(f"{folder} is a draft head, not a model. Use `ovspec convert MODEL --eagle3 HEAD`.")
        layer_types = raw.get("layer_types") or []
        if others := set(layer_types) - {"full_attention", "sliding_attention"}:
            raise ModelError(
                f"This {raw.get('model_type')} model has {', '.join(sorted(others))} layers, whose state cannot be "
                "rolled back after a rejected draft. Use a model with attention in every layer."
            )
        if raw.get("model_type") not in _SUPPORTED_TYPES:
            raise ModelError(
                f"Models of type {raw.get('model_type')!r} are not supported. Use: {', '.join(_SUPPORTED_TYPES)}."
            )
        try:
            self.layers = int(raw["num_hidden_layers"])
            self.hidden_size = int(raw["hidden_size"])
            self.vocab_size = int(raw["vocab_size"])
            self.max_context = _context_limit(raw)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ModelError(f"{folder / 'config.json'} lacks a valid {error}. Download the model again.") from None

    @property
    def windows(self) -> list[int | None]:
        """Each layer's attention window, or None where it sees everything."""
        raw = self.raw
        is_qwen = raw["model_type"].startswith("qwen")
        if raw["model_type"] == "llama" or (is_qwen and not raw.get("use_sliding_window")):
            return [None] * self.layers
        window = raw.get("sliding_window")
        if is_qwen and raw.get("layer_types"):
            return [window if kind == "sliding_attention" else None for kind in raw["layer_types"]]
        first = raw.get("max_window_layers", 0) if is_qwen else 0
        return [window if layer >= first else None for layer in range(self.layers)]


@dataclass(frozen=True)
class Bundle:
    target: Path
    draft: Path | None
    manifest: Mapping[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        """A bundle, or an optimum-intel export as a bundle with no draft."""
        if not (folder / MANIFEST).is_file():
            return cls(_with_graph(folder), None, {})
        manifest = read_manifest(folder)
        draft = _with_graph(folder / "draft") if manifest.get("draft") else None
        return cls(_with_graph(folder / "target"), draft, manifest)

    @staticmethod
    def is_runnable(folder: Path) -> bool:
        return (folder / MANIFEST).is_file() or (folder / GRAPH).is_file()

    @property
    def path(self) -> Path:
        return self.target.parent if self.manifest else self.target

    @property
    def draft_info(self) -> Mapping[str, Any]:
        return self.manifest.get("draft") or {}

    @property
    def draft_kind(self) -> str | None:
        return self.draft_info.get("kind")

    @property
    def draft_windows(self) -> list[int | None]:
        assert self.draft is not None
        is_head = self.draft_kind == "eagle3"
        return [self.draft_info.get("sliding_window")] if is_head else ModelConfig(self.draft).windows

    @cached_property
    def config(self) -> ModelConfig:
        return ModelConfig(self.target)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return shared_tokenizer(self.target)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_optional_json(self.target / "generation_config.json")


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ModelError(
            f"{folder} has format version {version}, and this ovspec reads up to {FORMAT_VERSION}. Upgrade ovspec."
        )
    if key := damaged_key(manifest):
        raise ModelError(f"{folder / MANIFEST} is damaged at {key!r}. Convert the model again with --force.")
    return manifest


def _with_graph(folder: Path) -> Path:
    for file in (folder / GRAPH, (folder / GRAPH).with_suffix(".bin")):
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


def write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **manifest})
