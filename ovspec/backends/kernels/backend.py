"""Decides who computes on the CPU, for the target and for the draft: ovspec's kernels, or OpenVINO."""

import logging
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from ovspec.backends.graphs import Plan
from ovspec.backends.kernels.binding import Packed
from ovspec.backends.kernels.checks import MismatchError, check_instruction_set
from ovspec.backends.kernels.library import Library, NotBuiltError, choose_library
from ovspec.backends.kernels.loading import check_decoder, load_decoder, load_head
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.kernels.plan import UnsupportedError
from ovspec.backends.kernels.threads import ThreadPool, default_thread_count
from ovspec.backends.options import BackendOptions as RunOptions
from ovspec.bundles.bundle import Bundle
from ovspec.errors import DeviceError
from ovspec.transforms.move_fc import check_feature_width
from ovspec.transforms.tap_layers import check_taps

log = logging.getLogger("ovspec")


class KernelModels(NamedTuple):
    """The fields of `Route`, ready to run."""

    target: KernelModel | None = None
    draft: KernelModel | None = None
    head: KernelModel | None = None
    threads: int = 0


@dataclass(frozen=True)
class Route:
    """What runs on the kernels. With no model on the CPU, it has no description."""

    description: str = ""
    target: Packed | None = None
    draft: Packed | None = None
    head: Packed | None = None  # a target on the kernels needs its `fc`, even if the head runs elsewhere

    def applied_to(self, plan: Plan) -> Plan:
        if self.target:
            plan = replace(plan, target=replace(plan.target, is_paged=True, uses_kernels=True))
        if self.draft and plan.draft:
            plan = replace(plan, draft=replace(plan.draft, is_paged=True, uses_kernels=True))
        return plan

    def start(self, bundle: Bundle, options: RunOptions, raw_taps: tuple[int, ...]) -> KernelModels:
        packed = self.target or self.draft
        if packed is None:
            return KernelModels()
        pool = ThreadPool(packed.library, options.threads or default_thread_count())
        taps = tuple(bundle.manifest["hidden_layers"]) if self.head else ()
        check_taps(raw_taps or taps, bundle.config.layers)
        if raw_taps:
            taps = (*raw_taps, bundle.config.layers + 1)  # and what the LM head reads
        target = KernelModel(self.target, pool, taps=taps) if self.target else None
        head = KernelModel(self.head, pool, embedding_of=self.target) if self.head else None
        if target and head:
            check_feature_width(head.feature_width, target.feature_width)
        draft = (head or KernelModel(self.draft, pool)) if self.draft else None
        return KernelModels(target, draft, head, pool.count)


def choose_route(bundle: Bundle, options: RunOptions, *, uses_draft: bool) -> Route:
    """The first time, this packs the weights and checks the kernels on them."""
    has_cpu_draft = uses_draft and (options.draft_device or options.device) == "CPU"
    if options.device != "CPU" and not has_cpu_draft:
        return Route()
    is_draft_alone = options.device != "CPU"
    subject = "the draft on " if is_draft_alone else ""
    try:
        _obey_flags(options, is_draft=is_draft_alone)
        library = _checked_library()
        target = None if is_draft_alone else load_decoder(bundle.target, library)
        head = _load_head(bundle, library, target) if uses_draft and bundle.draft_kind == "eagle3" else None
        route = Route(subject + _on_kernels(library), target, None, head)
        if is_draft_alone:
            return _with_draft(route, bundle, library)
    except UnsupportedError as error:
        # A draft follows a target that runs on OpenVINO's CPU plugin, whose threads would compete with ours.
        return Route(subject + _fall_back(error, options))
    try:
        if has_cpu_draft:
            _obey_flags(options, is_draft=True)
            return _with_draft(route, bundle, library)
    except UnsupportedError as error:
        return replace(route, description=f"{route.description}, the draft on {_fall_back(error, options)}")
    return route


def describe_default_route(bundle: Bundle | None) -> str:
    """For this CPU, and for a bundle's target on it. This packs nothing."""
    try:
        library = _checked_library()
        if bundle:
            check_decoder(bundle.target, library)
    except UnsupportedError as error:
        return _fall_back(error, RunOptions())
    return _on_kernels(library)


def _checked_library() -> Library:
    library = choose_library()
    check_instruction_set(library)
    return library


def _on_kernels(library: Library) -> str:
    return f"ovspec kernels ({library.isa})"


def _obey_flags(options: RunOptions, *, is_draft: bool) -> None:
    if flag := options.openvino_flag(is_draft=is_draft):
        raise UnsupportedError(f"{flag} asks for it")


def _load_head(bundle: Bundle, library: Library, target: Packed | None) -> Packed:
    try:
        return load_head(bundle, library, target)
    except UnsupportedError as error:
        raise type(error)(f"{error} (this is about the head)") from None


def _with_draft(route: Route, bundle: Bundle, library: Library) -> Route:
    assert bundle.draft is not None
    return replace(route, draft=route.head or load_decoder(bundle.draft, library))


def _fall_back(error: UnsupportedError, options: RunOptions) -> str:
    if options.kernels == "ovspec":
        raise DeviceError(f"ovspec's kernels cannot run this, since {error}. Leave --kernels on auto.") from None
    if isinstance(error, NotBuiltError):
        _warn_once(f"Running on OpenVINO, which is slower, since {error}. `pip install -v .` shows why.")
    elif isinstance(error, MismatchError):
        _warn_once(f"Running on OpenVINO, which is slower, since {error}. Please report this.")
    return f"OpenVINO, since {error}"


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
