"""Wires a head of any kind to its target."""

import numpy as np
import openvino as ov

from ovspec.bundles.bundle import Bundle
from ovspec.bundles.description import read_model
from ovspec.transforms import graph
from ovspec.transforms.draft_vocabulary import take_target_ids
from ovspec.transforms.expose_state import expose_state
from ovspec.transforms.fp16_scaling import scale_for_fp16
from ovspec.transforms.move_fc import move_fc
from ovspec.transforms.share_embedding import needs_embedding, share_embedding
from ovspec.transforms.share_lm_head import share_lm_head
from ovspec.transforms.tap_layers import tap_final_state, tap_for_assistant, tap_layers


def complete_head(target: ov.Model, head: ov.Model) -> np.ndarray | None:
    """Lend it the target's embedding and LM head where it has none. Returns the target's id for each of its own."""
    if needs_embedding(head):
        share_embedding(target, head)
    if not graph.has_output(head, "logits"):
        share_lm_head(target, head)
    return take_target_ids(head) if graph.has_output(head, "d2t") else None


def attach_head(target: ov.Model, head: ov.Model, bundle: Bundle, *, in_fp16: bool) -> np.ndarray | None:
    target_ids = complete_head(target, head)
    if bundle.draft_kind == "mtp":
        tap_final_state(target)
        return target_ids
    if bundle.draft_kind == "assistant":
        built = read_model(bundle.target)
        tap_for_assistant(target, built.lent_kv if built else ())
        return target_ids
    if bundle.eagle3:
        expose_state(head, normed=bundle.eagle3.normed_state)
        if in_fp16:  # DFlash has its scales built in
            scale_for_fp16(head, bundle.eagle3.fp16_scales)
    tap_layers(target, bundle.manifest.taps, bundle.config.layers)
    move_fc(target, head)
    return target_ids
