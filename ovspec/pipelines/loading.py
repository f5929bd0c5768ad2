"""Turns a bundle and run options into the runner and the speculator that the engine drives."""

import contextlib
from dataclasses import asdict, dataclass, replace

from pydantic import TypeAdapter

from ovspec.backends.block_runner import CacheLimits
from ovspec.backends.call import Call
from ovspec.backends.compiling import DraftCompileError, compile_bundle, identity
from ovspec.backends.devices import Device
from ovspec.backends.graphs import Placement, Plan
from ovspec.backends.kernels.backend import choose_route
from ovspec.backends.kernels.library import forced_isa
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.kernels.runner import KernelRunner
from ovspec.backends.npu import NpuRunner, StaticSizes
from ovspec.backends.paged import PagedRunner
from ovspec.backends.runner import Runner
from ovspec.backends.stateful import StatefulRunner
from ovspec.bundles import cache
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.checksums import verify_weights
from ovspec.errors import DeviceError, InputError, ModelError
from ovspec.pipelines.options import RunOptions
from ovspec.speculation.adaptive import Adaptive
from ovspec.speculation.costs import Calibration, Costs, calibrate
from ovspec.speculation.model import Eagle3Drafter, ModelDrafter, Project
from ovspec.speculation.policy import FixedLength, Policy
from ovspec.speculation.speculator import Speculator
from ovspec.utils import progress
from ovspec.utils.files import digest, write_json

_NPU_CONTEXT = 4096
_BATCH_SIZE = 64


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    speculator: Speculator
    max_context: int
    max_drafts: int
    description: str


def checked_devices(options: RunOptions) -> tuple[Device, Device]:
    """The target's and the draft's. This is quick, so that it can come before a download."""

    def device(name: str) -> Device:
        return Device(
            name,
            options.emulate_npu and name.startswith("NPU"),
            options.exact,
            threads=options.threads,
        )

    target = replace(device(options.device), overrides=options.ov_config)
    draft = replace(device(options.draft_device or options.device), overrides=options.draft_ov_config)
    target.check()
    draft.check()
    forced_isa()
    return target, draft


def context_limit(model_limit: int, options: RunOptions) -> int:
    if (options.max_context or 0) > model_limit:
        raise InputError(f"max_context is {options.max_context}, and this model handles at most {model_limit} tokens.")
    return options.max_context or (min(model_limit, _NPU_CONTEXT) if options.uses_npu else model_limit)


def load(
    bundle: Bundle, options: RunOptions, *, one_user: bool, raw_taps: tuple[int, ...] = (), least_drafts: int = 0
) -> Loaded:
    plan = replace(_plan(bundle, options, one_user), raw_taps=raw_taps)
    max_drafts = max(_max_drafts(options, one_user), least_drafts)
    try:
        return _load(bundle, options, plan, max_drafts)
    except DraftCompileError as error:
        if options.drafter != "auto":
            raise
        progress.log.warning("%s. Going on with lookup alone; --draft-device CPU may run the draft.", error)
    return _load(bundle, options, replace(plan, draft=None), max_drafts)


def _load(bundle: Bundle, options: RunOptions, plan: Plan, max_drafts: int) -> Loaded:
    max_context = context_limit(bundle.config.max_context, options)
    verify_weights(bundle.target)
    if plan.draft and bundle.draft:
        verify_weights(bundle.draft)
    route = choose_route(bundle, options, uses_draft=plan.draft is not None)
    plan = route.applied_to(plan)
    sizes = StaticSizes.plan(max_context, max_drafts)
    compiled = compile_bundle(bundle, plan, sizes)
    native = route.start(bundle, options, plan.raw_taps)
    limits = CacheLimits(options.max_batch_size or _BATCH_SIZE, max_context, options.cache_tokens)

    def make_runner(placement: Placement, *, is_draft: bool) -> Runner:
        if model := native.draft if is_draft else native.target:
            return KernelRunner(model, limits, is_draft=is_draft, normed_state=bundle.draft_info.get("normed_state"))
        call = Call(compiled.draft, True, compiled.target_ids) if is_draft else Call(compiled.target, False)
        if placement.device.kind == "NPU":
            return NpuRunner(call, max_context, sizes)
        return PagedRunner(call, placement.device, limits) if placement.is_paged else StatefulRunner(call, max_context)

    runner = make_runner(plan.target, is_draft=False)
    model: ModelDrafter | None = None
    if plan.draft:
        draft_runner, vocab_size = make_runner(plan.draft, is_draft=True), bundle.config.vocab_size
        if bundle.draft_kind == "eagle3":
            target_ids = native.head.target_ids if native.head else compiled.target_ids
            model = Eagle3Drafter(draft_runner, vocab_size, target_ids, runner, _projection(bundle, plan, native.head))
        else:
            model = ModelDrafter(draft_runner, vocab_size)

    policy: Policy = FixedLength({} if options.drafter == "none" else options.fixed_lengths or {})
    if options.drafter != "none" and options.fixed_lengths is None:
        key = digest(identity(bundle, plan, sizes), route.description, native.threads)
        costs = Costs(_calibration(runner, max_context, key), pads_freely=runner.pads_freely)
        policy = Adaptive(costs, bundle.draft_info.get("acceptance", 0.5) if model else None, max_drafts)
    speculator = Speculator(model, options.drafter in ("auto", "lookup"), policy)
    description = "; ".join(filter(None, [_describe(bundle, options, plan), route.description]))
    return Loaded(runner, speculator, max_context, max_drafts, description)


def _projection(bundle: Bundle, plan: Plan, head: KernelModel | None) -> Project | None:
    """On OpenVINO, a target applies the head's `fc` itself, and it and the head may work at a smaller scale."""
    if head is None or plan.draft is None:
        return None
    scale = bundle.draft_info["fp16_scales"]["stream"] if plan.scales_head else 1.0
    if not plan.target.uses_kernels:
        return lambda features: features / scale
    return head.project if plan.draft.uses_kernels else lambda features: head.project(features) * scale


def _plan(bundle: Bundle, options: RunOptions, one_user: bool) -> Plan:
    target, draft = checked_devices(options)
    if options.drafter in ("eagle3", "model") and options.drafter != bundle.draft_kind:
        lacks, flag = ("Eagle3 head", "--eagle3") if options.drafter == "eagle3" else ("draft model", "--draft-model")
        raise ModelError(
            f"This model has no {lacks}. Add one with `ovspec convert MODEL {flag}`, or use --drafter auto."
        )
    uses_draft = bundle.draft is not None and options.drafter in ("auto", bundle.draft_kind)
    if not uses_draft and (options.draft_device or options.draft_ov_config):
        raise InputError("draft_device and draft_ov_config have no effect here, since no head or draft model runs.")
    is_paged = options.pipeline == "batching"
    if options.pipeline == "auto" and not options.uses_npu:
        # On the CPU, paged attention verifies several rows faster even for one user.
        is_paged = target.kind == "CPU" or not one_user or bool(options.max_batch_size or options.cache_tokens)
    if target.compresses_state or (uses_draft and draft.compresses_state):
        if options.pipeline == "stateful" or options.uses_npu:
            raise DeviceError(
                "A GPU's compressed KV cache cannot be rolled back in the stateful pipeline. "
                "Drop KV_CACHE_PRECISION, or run both models on the GPU with --pipeline batching."
            )
        is_paged = True
    return Plan(Placement(target, is_paged), Placement(draft, is_paged) if uses_draft else None)


def _max_drafts(options: RunOptions, one_user: bool) -> int:
    """The NPU pays for every compiled row, so it gets no more than it needs."""
    longest = max((options.fixed_lengths or {0: 0}).values())
    if options.drafter == "none" and (options.fixed_lengths or (one_user and options.device.startswith("NPU"))):
        return longest
    return max(longest, 7 if options.uses_npu else 15)


def _calibration(runner: Runner, max_context: int, key: str) -> Calibration:
    file = cache.compiled() / f"{digest(key, min(max_context, runner.capacity, 1024))}.costs.json"
    with contextlib.suppress(OSError, ValueError):  # a missing or damaged one is measured again
        return TypeAdapter(Calibration).validate_json(file.read_bytes())
    with progress.stage("Timing this device, once, to choose draft lengths"):
        calibration = calibrate(runner, max_context)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, asdict(calibration))
    return calibration


def _describe(bundle: Bundle, options: RunOptions, plan: Plan) -> str:
    device = plan.target.device
    drafters = [str(bundle.draft_kind)] if plan.draft else []
    if plan.draft and str(plan.draft.device) != str(device):
        drafters[0] += f" on {plan.draft.device}"
    drafters += ["lookup"] if options.drafter in ("auto", "lookup") else []
    runner = "static" if device.kind == "NPU" else "paged" if plan.target.is_paged else "stateful"
    return f"{device}, {runner}, {' + '.join(drafters) or 'no drafter'}"
