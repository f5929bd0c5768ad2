"""What to convert, and how: the arguments of `convert`, checked and completed from the catalog."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ovspec import cache, catalog
from ovspec.conversion.sources import Source
from ovspec.errors import InputError, ModelError
from ovspec.export.compression import Compression
from ovspec.files import PathLike, digest, read_optional_json
from ovspec.manifest import MANIFEST
from ovspec.pipelines.options import WEIGHT_FORMATS
from ovspec.validation import check_choice, check_integer, check_number, check_type


@dataclass(frozen=True)
class ConvertOptions:
    eagle3: PathLike | bool = False
    draft_model: PathLike | None = None
    weight_format: str | None = None
    sym: bool = False
    group_size: int | None = None
    ratio: float | None = None
    awq: bool = False
    scale_estimation: bool = False
    device: str = "CPU"
    hidden_layers: Sequence[int] | None = None
    rope_theta: float | None = None
    head_embedding: str | None = None
    force: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        check_choice("weight_format", self.weight_format, WEIGHT_FORMATS)
        check_choice("device", str(self.device).upper().partition(".")[0], ("CPU", "GPU", "NPU"))
        check_choice("head_embedding", self.head_embedding, ("target", "own"))
        check_number("ratio", self.ratio, 0, 1, above=True)
        check_number("rope_theta", self.rope_theta, 1, above=True)
        if self.group_size != -1:
            check_integer("group_size, unless it is -1,", self.group_size, 1)
        check_type("hidden_layers", self.hidden_layers, list | tuple, "a list of layer numbers")
        for layer in self.hidden_layers or ():
            check_integer("Each of hidden_layers", layer, 0)
        if self.eagle3 and self.draft_model:
            raise InputError("A bundle holds one draft. Give either --eagle3 or --draft-model.")

    @property
    def compression(self) -> Compression:
        for_npu = self.device.upper().startswith("NPU")
        weights = self.weight_format or ("int4" if for_npu else "int8")
        sym = self.sym or (for_npu and weights.startswith("int"))
        return Compression(weights, sym, self.group_size, self.ratio, self.awq, self.scale_estimation)


@dataclass(frozen=True)
class Conversion:
    target: Source
    draft: Source | None
    options: ConvertOptions

    @classmethod
    def plan(cls, model: PathLike, options: ConvertOptions) -> "Conversion":
        pair = None if Path(model).is_dir() else catalog.find(str(model))
        target, head = find_source(pair.target if pair else model), options.eagle3
        if head is True or (
            pair and not head and not options.draft_model and str(model).lower() != pair.target.lower()
        ):
            # A local copy is known by its folder's name, or by the id that its bundle records.
            pair = pair or next((p for p in catalog.pairs() if p.target.rpartition("/")[2] == target.short_name), None)
            if pair is None:
                raise ModelError(
                    f"The catalog has no Eagle3 head for {model}. Name one after --eagle3, or make one with "
                    f"`ovspec train {model} -o HEAD`. Without --eagle3, the lookup drafter still works."
                )
            head = pair.head
        head_only = [name for name in ("hidden_layers", "rope_theta", "head_embedding") if getattr(options, name)]
        if head_only and not head:
            raise InputError(f"{head_only[0]} describes an Eagle3 head. Add --eagle3, or leave it out.")
        draft = head or options.draft_model
        if not draft and target.local and read_optional_json(target.local.parent / MANIFEST).get("draft"):
            raise InputError(
                f"{model} is a bundle already, and converting it would lose its draft. Copy the folder, or name a new "
                "draft with --eagle3 or --draft-model."
            )
        return cls(target, find_source(draft) if draft else None, options)

    @property
    def draft_kind(self) -> str | None:
        return None if self.draft is None else "model" if self.options.draft_model else "eagle3"

    @property
    def cache_path(self) -> Path:
        options, compression = self.options, self.options.compression
        head = options.hidden_layers, options.rope_theta, options.head_embedding
        settings = digest(self.target.identity, self.draft and self.draft.identity, compression, head)
        stem = re.sub(r"[^\w.-]", "_", self.target.short_name).lstrip(".")[:48]
        return cache.models() / "-".join(filter(None, (stem, compression.weight_format, self.draft_kind, settings[:8])))


def find_source(name: PathLike) -> Source:
    return Source.find(cache.model_named(name) or name)
