"""Turns a bundle and run options into an engine: its models, the drafters and the budget."""

import contextlib
import sys
from dataclasses import replace

from ovspec.backends.base import ModelSpec
from ovspec.backends.errors import DraftCompileError, PagingError
from ovspec.backends.loading import LoadedModels, checked_devices, context_limit
from ovspec.backends.paged.backend import pages_images
from ovspec.bundles.bundle import Bundle
from ovspec.errors import InputError, ModelError
from ovspec.pipelines.engine import EngineCore, Models
from ovspec.pipelines.options import RunOptions
from ovspec.speculation.assistant import AssistantDrafter
from ovspec.speculation.budget import Budget, FixedBudget
from ovspec.speculation.cost_model import CostModel
from ovspec.speculation.dflash import DFlashDrafter
from ovspec.speculation.draft_model import ModelDrafter
from ovspec.speculation.drafter import Drafter
from ovspec.speculation.eagle3 import Eagle3Drafter, MtpDrafter
from ovspec.speculation.forced import ForcedDrafter
from ovspec.speculation.lookup import LookupDrafter
from ovspec.speculation.predicted import PredictionDrafter
from ovspec.speculation.profiling import read_or_measure
from ovspec.speculation.recycling import RecyclingDrafter
from ovspec.speculation.speculator import Speculator
from ovspec.utils import progress
from ovspec.vision.base import Family

_COSTLY_ROW_DRAFTS = 7  # the NPU pays for every compiled row, and a recurrent model keeps a state for each
_DEFAULT_DRAFTS = 15
# By the bundle's kind of draft: its drafter, what the user knows it as, and the flag that adds it.
_MODEL_DRAFTERS = {
    "eagle3": (Eagle3Drafter, "Eagle3 head", "--eagle3"),
    "dflash": (DFlashDrafter, "DFlash draft", "--dflash"),
    "mtp": (MtpDrafter, "MTP head", "--mtp"),
    "assistant": (AssistantDrafter, "assistant", "--assistant"),
    "model": (ModelDrafter, "draft model", "--draft-model"),
}


def load_engine(
    bundle: Bundle,
    options: RunOptions,
    *,
    one_user: bool,
    raw_taps: tuple[int, ...] = (),
    least_drafts: int = 0,
    expects_images: bool = False,
) -> EngineCore:
    device, _ = checked_devices(options)
    is_on_npu = device.kind == "NPU"
    if options.pipeline == "stateful" and bundle.is_recurrent and not is_on_npu:
        options = _without_drafts(options)
    if is_on_npu and bundle.dflash and runs_draft(bundle, options):  # the plugin does not know its inputs
        options = options.replace(draft_device=options.draft_device or "CPU")
    max_context = context_limit(bundle.config.max_context, options)
    max_drafts = max(_max_drafts(bundle, options, one_user), least_drafts)
    spec = ModelSpec(bundle, options, device, max_context, max_drafts, one_user, runs_draft(bundle, options), raw_taps)

    def load(image_family: Family | None) -> Models:
        return _load_paged_or_not(replace(spec, image_family=image_family), options)

    return EngineCore(load(_image_family(spec, expects_images=expects_images)), load)


def _image_family(spec: ModelSpec, *, expects_images: bool) -> Family | None:
    """The decoder gets its inputs for images now if they cost a text nothing. Otherwise it is loaded again for them."""
    options = spec.options
    if expects_images or options.vision_device or options.max_image_tokens:
        family = spec.bundle.vision().family
        family.layout(1, 1, options.max_image_tokens)  # which refuses too few
        return family
    try:
        vision = spec.bundle.vision(may_download=False)
    except InputError:  # the first image will say so
        return None
    is_free = spec.device.kind != "NPU" and not vision.is_export and pages_images(vision.family.wiring, spec.device)
    return vision.family if is_free else None


def _load_paged_or_not(spec: ModelSpec, options: RunOptions) -> Models:
    try:
        return _load_with_any_draft(spec, options)
    except PagingError as error:
        if options.pipeline != "auto" or options.limits_batching:
            raise
        progress.log.info("Running one request at a time, since this model cannot be paged (%s).", error.cause)
    if spec.bundle.is_recurrent:
        options = _without_drafts(options)
        spec = replace(spec, max_drafts=0, uses_draft=False)
    return _load_with_any_draft(replace(spec, can_page=False), options)


def _load_with_any_draft(spec: ModelSpec, options: RunOptions) -> Models:
    try:
        return _load(spec, options)
    except DraftCompileError as error:
        if options.drafter != "auto":
            raise
        progress.log.warning("%s. Going on with lookup alone; --draft-device CPU may run the draft.", error)
    return _load(replace(spec, uses_draft=False), options)


def _without_drafts(options: RunOptions) -> RunOptions:
    if options.drafter not in ("auto", "none") or any((options.fixed_lengths or {}).values()):
        raise InputError(
            "This model has recurrent layers, whose state can be rolled back after a draft only while it is paged. "
            "Drop the options for drafts, or --pipeline stateful if you gave it."
        )
    return options.replace(drafter="none", draft_tokens=0, draft_schedule=None, draft_shape=None)


def runs_draft(bundle: Bundle, options: RunOptions) -> bool:
    """Refuses options for a head or draft model that the bundle lacks."""
    if options.drafter in _MODEL_DRAFTERS and options.drafter != bundle.draft_kind:
        _, lacks, flag = _MODEL_DRAFTERS[options.drafter]
        raise ModelError(
            f"This model has no {lacks}. Add one with `ovspec convert MODEL {flag}`, or use --drafter auto."
        )
    uses_draft = bundle.draft is not None and options.drafter in ("auto", bundle.draft_kind)
    if not uses_draft and (options.draft_device or options.draft_ov_config):
        raise InputError("draft_device and draft_ov_config have no effect here, since no head or draft model runs.")
    return uses_draft


def _max_drafts(bundle: Bundle, options: RunOptions, one_user: bool) -> int:
    longest = max(options.fixed_lengths.values()) if options.fixed_lengths else 0
    has_no_caller_drafts = options.fixed_lengths or (one_user and options.device.startswith("NPU"))
    if options.drafter == "none" and has_no_caller_drafts:
        return longest
    return max(longest, _COSTLY_ROW_DRAFTS if options.uses_npu or bundle.is_recurrent else _DEFAULT_DRAFTS)


def _load(spec: ModelSpec, options: RunOptions) -> Models:
    models = LoadedModels(spec, wants_trees=options.wants_trees, insists_on_trees=options.draft_shape == "tree")
    lengths = options.fixed_lengths or {sys.maxsize: spec.max_drafts}
    budget: Budget | FixedBudget = FixedBudget(lengths, is_tree=models.verifies_trees)
    if options.drafter != "none" and options.fixed_lengths is None:
        budget = Budget(_cost_model(models), spec.max_drafts, is_tree=models.verifies_trees)
    speculator = Speculator(_drafters(options, models), budget, models.target.max_tree_context)
    description = models.describe([drafter.name for drafter in reversed(speculator.drafters) if drafter.name])
    return Models(spec, models.target, speculator, description)


def _cost_model(models: LoadedModels) -> CostModel:
    """The first time, this measures the target's passes."""
    file = models.profile_file

    def delete_profile() -> None:
        with contextlib.suppress(OSError):
            file.unlink()

    return CostModel(read_or_measure(file, models.target, models.spec.max_context), on_stale=delete_profile)


def _drafters(options: RunOptions, models: LoadedModels) -> list[Drafter]:
    """The cheap ones go first, so that a model can skip what they are sure of, and again where it leaves off."""
    predicted = PredictionDrafter()  # the caller's own drafts, which no option turns off
    if options.drafter == "none":
        return [predicted]
    cheap: list[Drafter] = [ForcedDrafter()]
    if options.drafter in ("auto", "lookup"):
        cheap.append(LookupDrafter())
    kind = models.spec.bundle.draft_kind
    if models.draft is None or kind is None:
        return [predicted, *cheap, RecyclingDrafter()]  # beside a model's guesses, its own only cost time
    drafter, _, _ = _MODEL_DRAFTERS[kind]
    return [predicted, *cheap, drafter(models), *cheap]
