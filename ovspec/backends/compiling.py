"""Compiles a bundle's graphs, through the cache wherever that makes the next start faster."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov

from ovspec import __version__
from ovspec.backends.devices import Device
from ovspec.backends.graphs import Plan, prepare
from ovspec.backends.npu import StaticSizes
from ovspec.bundles import cache
from ovspec.bundles.bundle import Bundle
from ovspec.errors import DeviceError, InferenceError, last_line
from ovspec.transforms.weight_format import stored_weights
from ovspec.utils import progress
from ovspec.utils.core import core
from ovspec.utils.files import digest, fingerprint

# How the NPU plugin's partitioner fails, in the words of Windows' and Linux's C++ libraries.
_PARTITIONER_FAILURE = re.compile("invalid map<|map::at")


class DraftCompileError(InferenceError):
    """The target may still run."""


@dataclass(frozen=True)
class Compiled:
    target: ov.CompiledModel | None
    draft: ov.CompiledModel | None
    target_ids: np.ndarray | None


def identity(bundle: Bundle, plan: Plan, sizes: StaticSizes) -> str:
    """Changes with anything that changes the compiled models."""
    folders = [fingerprint(folder) for folder in (bundle.target, bundle.draft) if folder]
    placements = [placement for placement in (plan.target, plan.draft) if placement]
    hardware = [
        core().get_property("CPU" if p.device.emulated else p.device.name, "FULL_DEVICE_NAME") for p in placements
    ]
    static = sizes if any(placement.device.kind == "NPU" for placement in placements) else None
    return digest(__version__, ov.get_version(), folders, bundle.manifest, plan, hardware, static)


def compile_properties(
    device: Device, sizes: StaticSizes, *, has_hidden_output: bool, is_draft: bool
) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    if device.kind == "NPU":
        chosen = sizes.properties(has_hidden_output=has_hidden_output, is_draft=is_draft, emulated=device.emulated)
        if device.may_be_npu_3720:  # the default reads strided inputs, which its compiler does not take
            chosen["NPUW_LLM_PREFILL_ATTENTION_HINT"] = "STATIC"
    # The CPU compiles in about the time that a blob takes to read, and cannot read a paged model's back.
    if device.kind != "CPU" and not device.emulated:
        chosen["CACHE_DIR"] = str(cache.compiled())
    return chosen | device.properties()


def compile_bundle(bundle: Bundle, plan: Plan, sizes: StaticSizes) -> Compiled:
    graphs = prepare(bundle, plan)
    is_eagle = graphs.target_ids is not None
    target = draft = None
    if graphs.draft and plan.draft:  # first, since a target that has to do without it is another graph
        properties = compile_properties(plan.draft.device, sizes, has_hidden_output=is_eagle, is_draft=True)
        draft = _compile(graphs.draft, plan.draft.device, properties, "draft")
    if graphs.target:
        properties = compile_properties(plan.target.device, sizes, has_hidden_output=is_eagle, is_draft=False)
        target = _compile(graphs.target, plan.target.device, properties, "model")
    return Compiled(target, draft, graphs.target_ids)


def _compile(model: ov.Model, device: Device, properties: dict[str, Any], role: str) -> ov.CompiledModel:
    wait = " (minutes the first time; then it is cached)" if device.kind == "NPU" and not device.emulated else ""
    if device.kind == "NPU" and stored_weights(model).has_lone_group:
        properties = {"NPUW_DQ": "NO"} | properties  # the plugin's rewrite of such a matmul ends the process
    with progress.stage(f"Compiling the {role} for {device}{wait}"):
        try:
            return _compile_with_retry(model, device, properties)
        except (RuntimeError, TypeError) as error:
            if device.overrides:
                raise DeviceError(f"{device} refused the {role}: {last_line(error)}. Check the ov-config.") from None
            kind = DraftCompileError if role == "draft" else InferenceError
            raise kind(f"{device} could not compile the {role}: {last_line(error)}") from error


def _compile_with_retry(model: ov.Model, device: Device, properties: dict[str, Any]) -> ov.CompiledModel:
    """The NPU plugin compiles one layer for all that are alike. With some tapped layers, it fails to find those."""
    try:
        return core().compile_model(model, device.name, properties)
    except RuntimeError as error:
        is_partitioned = device.kind == "NPU" and "NPUW_ONLINE_PIPELINE" not in properties
        if not (is_partitioned and _PARTITIONER_FAILURE.search(str(error))):
            raise
    progress.log.info("The NPU plugin could not split this model by its layers. Compiling it whole takes longer.")
    return core().compile_model(model, device.name, properties | {"NPUW_ONLINE_PIPELINE": "NONE"})
