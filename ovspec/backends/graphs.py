"""Applies the graph passes to a bundle's models, as each one's device and runner need them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov
from openvino._offline_transformations import paged_attention_transformation

from ovspec.backends.devices import Device
from ovspec.bundles.bundle import GRAPH, Bundle
from ovspec.errors import DeviceError, ModelError, last_line
from ovspec.transforms import graph
from ovspec.transforms.argmax import add_argmax
from ovspec.transforms.draft_vocabulary import take_target_ids
from ovspec.transforms.expose_state import expose_state
from ovspec.transforms.fp16_scaling import Fp16Scales, scale_for_fp16
from ovspec.transforms.fuse_projections import fuse_projections
from ovspec.transforms.graph import read_graph
from ovspec.transforms.move_fc import move_fc
from ovspec.transforms.rope_table import match_rope_table
from ovspec.transforms.select_rows import select_rows
from ovspec.transforms.share_embedding import needs_embedding, share_embedding
from ovspec.transforms.sliding_window import slide_by_position
from ovspec.transforms.split_kv_heads import split_kv_heads
from ovspec.transforms.symmetric_int8 import make_int8_symmetric
from ovspec.transforms.tap_layers import tap_layers
from ovspec.transforms.weight_format import stored_weights

# Fusing copies the weights. Beyond this size that costs real memory, and saves little: calls are long anyway.
_MAX_FUSED_BYTES = 600_000_000


@dataclass(frozen=True)
class Placement:
    device: Device
    is_paged: bool
    uses_kernels: bool = False  # ovspec's own, so that OpenVINO compiles nothing for it


@dataclass(frozen=True)
class Plan:
    target: Placement
    draft: Placement | None  # None leaves the bundle's draft unloaded
    raw_taps: tuple[int, ...] = ()  # output these, and what the LM head reads, for training

    @property
    def scales_head(self) -> bool:
        """Whether a head, and the `fc` that moves into its target, are scaled for FP16 wherever OpenVINO runs them."""
        placements = (self.target, self.draft)
        return any(p and not p.uses_kernels and p.device.computes_in_fp16 for p in placements)


@dataclass(frozen=True)
class Graphs:
    """None for a model that OpenVINO does not run."""

    target: ov.Model | None
    draft: ov.Model | None
    target_ids: np.ndarray | None


def is_small(folder: Path) -> bool:
    return (folder / GRAPH).with_suffix(".bin").stat().st_size <= _MAX_FUSED_BYTES


def prepare(bundle: Bundle, plan: Plan) -> Graphs:
    compiles_draft = plan.draft is not None and not plan.draft.uses_kernels
    if plan.target.uses_kernels and not compiles_draft:
        return Graphs(None, None, None)
    target, draft, target_ids = read_graph(bundle.target), None, None
    _check(target, plan.target.device, bundle.target)
    if plan.raw_taps:
        tap_layers(target, plan.raw_taps, with_final=True)
    if plan.draft and bundle.draft:
        draft = read_graph(bundle.draft)
        _check(draft, plan.draft.device, bundle.draft)
        if bundle.draft_kind == "eagle3":
            target_ids = attach_head(target, draft, bundle, in_fp16=plan.scales_head)
        if compiles_draft:
            _fit_runner(draft, plan.draft, bundle.draft, bundle.draft_windows, is_head=target_ids is not None)
            if plan.draft.device.picks_tokens:
                add_argmax(draft, probability=True, target_ids=target_ids)
    if plan.target.uses_kernels:
        return Graphs(None, draft, target_ids)
    _fit_runner(target, plan.target, bundle.target, bundle.config.windows, is_head=False)
    if plan.target.device.picks_tokens:
        add_argmax(target)
    return Graphs(target, draft if compiles_draft else None, target_ids)


def attach_head(target: ov.Model, head: ov.Model, bundle: Bundle, *, in_fp16: bool) -> np.ndarray:
    """Wire a head to its target, and return the target's id for each draft id."""
    target_ids = take_target_ids(head)
    if needs_embedding(head):
        share_embedding(target, head)
    expose_state(head, normed=bundle.draft_info["normed_state"])
    if in_fp16:
        scale_for_fp16(head, Fp16Scales(**bundle.draft_info["fp16_scales"]))
    tap_layers(target, bundle.manifest["hidden_layers"])
    move_fc(target, head)
    return target_ids


def _check(model: ov.Model, device: Device, folder: Path) -> None:
    if not model.get_sinks() or not graph.nodes_of(model, *graph.ATTENTION):
        raise ModelError(f"{folder} is not a stateful export. Export it with `--task text-generation-with-past`.")
    # The NPU's compiler can abort the whole process on these, so they must not reach it.
    if device.kind == "NPU" and stored_weights(model).asymmetric_int4:
        raise DeviceError(
            f"{folder} has asymmetric int4 weights, which the NPU cannot run. "
            "Convert the original model again with `ovspec convert MODEL --device NPU`."
        )


def _fit_runner(
    model: ov.Model, placement: Placement, folder: Path, windows: list[int | None], *, is_head: bool
) -> None:
    if placement.device.kind == "NPU":
        match_rope_table(model)
        if placement.device.may_be_npu_3720:
            split_kv_heads(model)
        if not placement.device.exact:  # which only the emulation can be
            make_int8_symmetric(model)
        return  # its plugin would mistake the inputs that are added below for its cache
    if placement.device.kind == "CPU" and is_small(folder):
        fuse_projections(model)
    if placement.is_paged:
        try:
            paged_attention_transformation(model)
        except RuntimeError as error:
            raise ModelError(f"This model cannot be paged ({last_line(error)}). Use --pipeline stateful.") from None
        model.validate_nodes_and_infer_types()
    if any(windows):
        slide_by_position(model, windows)
    select_rows(model, 0 if placement.is_paged else 1, skip_last_mlp=is_head)
