"""A bundle's graphs, with the head wired to its target. Each back end then applies the passes that it needs."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import openvino as ov

from ovspec.bundles.bundle import Bundle
from ovspec.transforms.attach_head import attach_head
from ovspec.transforms.reading import read_stateful_graph
from ovspec.transforms.tap_layers import tap_layers
from ovspec.transforms.text_inputs import check_inputs


class Wired(NamedTuple):
    target: ov.Model
    draft: ov.Model | None
    target_ids: np.ndarray | None  # of each of a head's logits


class Graphs:
    """They are read on first use, so that a start on the kernels reads none."""

    def __init__(self, bundle: Bundle, *, uses_draft: bool, in_fp16: bool, raw_taps: tuple[int, ...] = ()) -> None:
        self._bundle = bundle
        self._uses_draft = uses_draft
        self._in_fp16 = in_fp16
        self._raw_taps = raw_taps

    @property
    def feature_scale(self) -> float:
        """The factor by which these graphs' head, and the features that it reads, are scaled to fit FP16."""
        head = self._bundle.eagle3
        return head.fp16_scales.stream if head and self._in_fp16 else 1.0

    @cached_property
    def wired(self) -> Wired:
        target = read_stateful_graph(self._bundle.target)
        check_inputs(target)
        return self.wire(target)

    def wire(self, target: ov.Model) -> Wired:
        """Give a graph of the target the output that a head reads."""
        bundle = self._bundle
        if self._raw_taps:
            tap_layers(target, self._raw_taps, bundle.config.layers, with_final=True)
        if not (self._uses_draft and bundle.draft):
            return Wired(target, None, None)
        draft = read_stateful_graph(bundle.draft)
        if not bundle.has_head:
            check_inputs(draft)
            return Wired(target, draft, None)
        return Wired(target, draft, attach_head(target, draft, bundle, in_fp16=self._in_fp16))
