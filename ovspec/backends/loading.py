"""Loads a bundle's target and draft, each on the back end that takes it."""

from dataclasses import replace
from pathlib import Path

import openvino as ov

from ovspec.backends.base import Backend, ModelSpec
from ovspec.backends.devices import Device, devices_of, vision_device_of
from ovspec.backends.graphs import Graphs
from ovspec.backends.kernels.library import forced_isa
from ovspec.backends.options import BackendOptions
from ovspec.backends.registry import choose_backend
from ovspec.backends.runner import Runner
from ovspec.backends.tree_check import passes_tree_check
from ovspec.bundles import derived, staging
from ovspec.bundles.checksums import verify_weights
from ovspec.bundles.description import model_key
from ovspec.errors import InputError
from ovspec.utils import progress
from ovspec.utils.files import digest
from ovspec.utils.version import __version__

_NPU_CONTEXT = 4096
_PROFILED_CONTEXT = 1024  # beyond which the context's limit does not change the timings


def checked_devices(options: BackendOptions) -> tuple[Device, Device]:
    """The target's and the draft's. This is quick, so that it can come before a download."""
    target, draft = devices_of(options)
    target.check()
    draft.check()
    vision_device_of(options).check()
    forced_isa()
    return target, draft


def context_limit(model_limit: int, options: BackendOptions) -> int:
    if (options.max_context or 0) > model_limit:
        raise InputError(f"max_context is {options.max_context}, and this model handles at most {model_limit} tokens.")
    return options.max_context or (min(model_limit, _NPU_CONTEXT) if options.uses_npu else model_limit)


class LoadedModels:
    def __init__(self, spec: ModelSpec, *, wants_trees: bool, insists_on_trees: bool) -> None:
        self.spec = spec
        self._target = _verified_backend(spec)
        self._draft: Backend | None = None
        if spec.uses_draft:
            self._draft = _verified_backend(replace(spec, device=devices_of(spec.options)[1], target=self._target))

        self.tree_obstacle = self._target.tree_obstacle(is_asked_for=insists_on_trees) if wants_trees else None
        self.verifies_trees = wants_trees and not self.tree_obstacle
        if self.tree_obstacle and insists_on_trees:
            progress.log.warning("Verifying chains and not trees, since %s.", self.tree_obstacle)

        graphs = graphs_for(self._target, self._draft)
        self.draft: Runner | None = None
        self.draft_runs_trees = False
        self.feature_scale = 1.0  # from the target's features to the head's
        if self._draft:  # first, since a target that has to do without it is another graph
            self.draft_runs_trees = self.verifies_trees and not self._draft.tree_obstacle(is_asked_for=True)
            self.draft = self._draft.load(graphs, with_trees=self.draft_runs_trees)
            self.feature_scale = _feature_scale(self._draft, graphs) / _feature_scale(self._target, graphs)
        self.target = self._target.load(graphs, with_trees=self.verifies_trees)

        # Drivers differ, and the tests have met none of them.
        if self.verifies_trees and spec.device.kind != "CPU" and not passes_tree_check(self.target):
            self.verifies_trees = False
            self.tree_obstacle = "a tree did not give its chain's logits on this device"
            progress.log.warning("Verifying chains, since %s. Please report this.", self.tree_obstacle)
        self.profile_file = self._claim_profile()
        staging.sweep()  # only now, since a bundle that was moved has claimed its files again

    def _claim_profile(self) -> Path:
        """Where the timings of the target's passes are kept. Its name covers whatever they depend on."""
        spec = self.spec
        context = min(spec.max_context, self.target.capacity, _PROFILED_CONTEXT)
        model = model_key(spec.folder), spec.uses_head, self.verifies_trees, context
        key = digest(__version__, ov.get_version(), spec.device.hardware(), self._target.speed_key(), model)
        return derived.claim(key, derived.TIMINGS, spec.folder)

    def describe(self, drafters: list[str]) -> str:
        """The draft model's name, if it runs, comes first in `drafters`."""
        device = self.spec.device
        draft = self._draft
        if draft and str(draft.spec.device) != str(device):
            drafters = [f"{drafters[0]} on {draft.spec.device}", *drafters[1:]]
        parts = [str(device), self._target.cache_kind, " + ".join(drafters) or "no drafter"]
        if self.tree_obstacle:
            parts.append(f"chains ({self.tree_obstacle})")
        elif drafters:
            parts.append("trees" if self.verifies_trees else "chains")
        routes = [self._target.route] if self._target.route else []
        if draft and draft.route not in ("", self._target.route):
            routes.append(f"the draft on {draft.route}")
        return "; ".join(filter(None, [", ".join(parts), ", ".join(routes)]))


def graphs_for(target: Backend, draft: Backend | None) -> Graphs:
    spec = target.spec
    on_openvino = [backend for backend in (target, draft) if backend and backend.reads_graphs]
    in_fp16 = any(backend.spec.device.computes_in_fp16 for backend in on_openvino)
    return Graphs(spec.bundle, uses_draft=spec.uses_draft, in_fp16=in_fp16, raw_taps=spec.raw_taps)


def _verified_backend(spec: ModelSpec) -> Backend:
    verify_weights(spec.folder)
    if spec.uses_head and spec.bundle.draft:  # the kernels read it along with the target
        verify_weights(spec.bundle.draft)
    return choose_backend(spec)


def _feature_scale(backend: Backend, graphs: Graphs) -> float:
    return graphs.feature_scale if backend.reads_graphs else 1.0
