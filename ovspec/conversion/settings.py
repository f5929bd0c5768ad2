"""What to convert, and how: the arguments of `convert`, checked and completed from the catalog."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import InstanceOf, NonNegativeInt, PositiveInt

from ovspec.bundles import cache, catalog
from ovspec.bundles.manifest import MANIFEST, WeightFormat
from ovspec.conversion.export.compression import Compression
from ovspec.conversion.sources import Source
from ovspec.errors import InputError, ModelError
from ovspec.utils.files import PathLike, digest, read_json, read_optional_json, read_text
from ovspec.utils.options import Options, described, number
from ovspec.utils.validation import check_choice

HiddenLayers = Annotated[Sequence[NonNegativeInt] | None, described("a list of layer numbers")]

_Path = str | InstanceOf[os.PathLike[str]]
_GROUP_SIZE = described("-1, or a whole number of 1 or more")


class ConvertOptions(Options):
    eagle3: Annotated[bool | _Path, described("True, or a head's folder or name")] = False
    draft_model: Annotated[_Path | None, described("a model's folder or name")] = None
    weight_format: WeightFormat | None = None
    sym: bool = False
    group_size: Annotated[Literal[-1] | PositiveInt | None, _GROUP_SIZE] = None
    # A whole number stays one, since these two are part of a cached bundle's name.
    ratio: Annotated[int | float | None, number(0, 1, above=True)] = None
    rope_theta: Annotated[int | float | None, number(1, above=True)] = None
    awq: bool = False
    scale_estimation: bool = False
    dataset: Annotated[_Path | None, described("a file's path")] = None
    device: str = "CPU"
    hidden_layers: HiddenLayers = None
    head_embedding: Literal["target", "own"] | None = None
    force: bool = False
    trust_remote_code: bool = False

    def _check_together(self) -> None:
        check_choice("device", self.device.upper().partition(".")[0], ("CPU", "GPU", "NPU"))
        if self.eagle3 and self.draft_model:
            raise InputError("A bundle holds one draft. Give either --eagle3 or --draft-model.")
        if self.dataset is not None and not (self.awq or self.scale_estimation):
            raise InputError("dataset is what --awq and --scale-estimation fit to. Add one of them, or leave it out.")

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
            pair = pair or _pair_for(target, "eagle3")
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
        dataset = [read_text(options.dataset)] if options.dataset else []
        settings = digest(self.target.identity, self.draft and self.draft.identity, compression, head, *dataset)
        stem = re.sub(r"[^\w.-]", "_", self.target.short_name).lstrip(".")[:48]
        return cache.models() / "-".join(filter(None, (stem, compression.weight_format, self.draft_kind, settings[:8])))


def _pair_for(target: Source, kind: str) -> catalog.Pair | None:
    pair = catalog.for_target(target.short_name, kind)
    if pair is None and target.gguf:
        return catalog.for_target(str(read_json(target.small_files() / "config.json")["gguf"]["name"]), kind)
    return pair


def find_source(name: PathLike) -> Source:
    return Source.find(cache.model_named(name) or name)
