"""What to convert, and how: the arguments of `convert`, checked and completed from the catalog."""

import re
from dataclasses import dataclass
from pathlib import Path

from ovspec.bundles import cache, catalog
from ovspec.bundles.manifest import MANIFEST, PUBLISHED_HEADS
from ovspec.bundles.origin import Origin
from ovspec.bundles.sources import Source
from ovspec.calibration.effort import FitSettings
from ovspec.conversion.options import ConvertOptions
from ovspec.errors import InputError, ModelError
from ovspec.pipelines.options import RunOptions
from ovspec.quantisation.compression import Keep
from ovspec.utils.files import PathLike, digest, read_json, read_optional_json, read_text

# In a cached bundle's name, for weights that came quantised.
AS_STORED, REQUANTISED = "stored", "requantised-"

_LONGEST_STEM = 48
# The kinds of draft that each of these options describes.
_HEAD_OPTIONS = {
    "hidden_layers": ("eagle3", "dflash"),
    "head_embedding": ("eagle3", "dflash"),
    "rope_theta": ("eagle3",),
}


@dataclass(frozen=True)
class Conversion:
    origin: Origin
    draft: Source | None
    options: ConvertOptions
    draft_kind: str | None
    run: RunOptions | None = None  # if it is made on the fly, for a run with these options

    @classmethod
    def plan(cls, model: PathLike, options: ConvertOptions) -> "Conversion":
        pair = None if Path(model).is_dir() else catalog.find(str(model))
        lora = Source.find(options.lora) if options.lora else None
        origin = Origin(find_source(pair.target if pair else model), lora)
        if origin.source.local:  # one on the hub shows only later whether it is an adapter
            origin = origin.with_its_base()
        target = origin.source
        kind, draft = next(iter(options.drafts.items()), (None, None))
        if pair and not kind and str(model).lower() != pair.target.lower():  # it was named by its head, or as a pair
            kind, draft = pair.kind, True
        if draft is True and kind in PUBLISHED_HEADS:
            draft = (pair if pair and pair.kind == kind else _pair_for(target, kind, model)).head
        elif isinstance(draft, str) and not Path(draft).is_dir():
            draft = _from_catalog(draft, kind)
        for name, kinds in _HEAD_OPTIONS.items():
            if getattr(options, name) and kind not in kinds:
                raise InputError(f"{name} describes a head. Add --{' or --'.join(kinds)}, or leave it out.")
        if not kind and target.local and read_optional_json(target.local.parent / MANIFEST).get("draft"):
            raise InputError(
                f"{model} is a bundle already, and converting it would lose its draft. Copy the folder, or name a new "
                "draft with --eagle3, --dflash or --draft-model."
            )
        return cls(origin, find_source(draft) if draft and kind != "mtp" else None, options, kind)

    @property
    def target(self) -> Source:
        return self.origin.source

    @property
    def wants_mtp(self) -> bool:
        """On the fly, a target with no other draft gets its own MTP head, if it turns out to have one."""
        return self.draft_kind == "mtp" or (self.run is not None and not self.draft_kind)

    @property
    def is_for_npu(self) -> bool:
        return self.options.is_for_npu or bool(self.run and self.run.device.startswith("NPU"))

    @property
    def may_link(self) -> bool:
        """Whether it is for a run on the kernels, which need no graph."""
        return bool(self.run and self.run.device == "CPU" and not self.run.openvino_flag(is_draft=False))

    @property
    def keep(self) -> Keep:
        """Weights that are quantised already keep their values, unless the user or the NPU asks for others."""
        if self.options.weight_format or self.options.sym:
            return "none"
        return "for_npu" if self.is_for_npu else "all"

    @property
    def fit(self) -> FitSettings | None:
        """For int4. OpenVINO widens compact grids to eight bits, so those are for the CPU's kernels."""
        options = self.options
        if options.calibration is False or options.awq or options.scale_estimation:
            return None
        is_for_kernels = options.device.upper() == "CPU"
        if run := self.run:  # --exact is there to measure what the kernels would run
            is_for_kernels = run.device == "CPU" and run.openvino_flag(is_draft=False) in (None, "--exact")
        has_own_grid = bool(options.sym or options.group_size or options.ratio)
        return FitSettings(mixes_widths=is_for_kernels and not has_own_grid, is_bounded=self.run is not None)

    def cache_path(self, label: str, fit: FitSettings | None) -> Path:
        """The `label` says what the weights became, which only the model's own config can tell."""
        options = self.options
        head = options.hidden_layers, options.rope_theta, options.head_embedding
        dataset = [read_text(options.dataset)] if options.dataset else []
        sources = self.origin.identity, self.draft and self.draft.identity
        # A GGUF file that an earlier release converted was quantised again, and is not to be found under its old name.
        marks: list[object] = [AS_STORED] if self.target.is_gguf else []
        marks += [fit] if fit and label.endswith("int4") else []
        settings = digest(*sources, options.compression, head, *dataset, *marks)
        stem = re.sub(r"[^\w.-]", "_", self.target.short_name).lstrip(".")[:_LONGEST_STEM]
        return cache.models() / "-".join(filter(None, (stem, label, self.draft_kind, settings[:8])))

    def cached(self) -> Path | None:
        """Its bundle, if the cache has one. This touches no network."""
        asked = self.options.compression.weight_format
        formats = [asked] if self.options.weight_format else [asked, "int4"]  # for a model too large for int8
        labels = formats + ([AS_STORED] if self.keep == "all" else [REQUANTISED + name for name in formats])
        fits = [self.fit]
        if self.fit and self.run:  # any fit that suits the route will do, and the fullest comes first
            mixes = self.fit.mixes_widths, False
            fits = [FitSettings(mixed, is_bounded) for is_bounded in (False, True) for mixed in mixes]
        paths = (self.cache_path(label, fit) for label in labels for fit in fits)
        return next((path for path in paths if path.is_dir()), None)


def _from_catalog(draft: str, kind: str | None) -> str:
    """A pair's name stands for its target as a draft model, and otherwise for its head."""
    pair = catalog.find(draft)
    if pair is None or pair.name != draft.lower():
        return draft
    return pair.target if kind == "model" else pair.head


def _pair_for(target: Source, kind: str, model: PathLike) -> catalog.Pair:
    """A local copy is known by its name, by the id that its bundle records, or by the name inside a GGUF file."""
    pair = catalog.for_target(target.short_name, kind)
    if pair is None and target.is_gguf:
        pair = catalog.for_target(str(read_json(target.small_files() / "config.json")["gguf"]["name"]), kind)
    if pair is None and kind != "eagle3":
        lacks = "DFlash draft" if kind == "dflash" else kind
        raise ModelError(f"The catalog has no {lacks} for {model}. Name one after --{kind}.")
    if pair is None:
        raise ModelError(
            f"The catalog has no Eagle3 head for {model}. Name one after --eagle3, or make one with "
            f"`ovspec train {model} -o HEAD`. Without --eagle3, the lookup drafter still works."
        )
    return pair


def find_source(name: PathLike) -> Source:
    return Source.find(cache.model_named(name) or name)
