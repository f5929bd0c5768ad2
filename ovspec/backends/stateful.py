"""Stateful SDPA, on the CPU and GPU: one sequence, whose cache is the model's own state.

Trimming that state would copy the whole cache at each rejection. Rejected rows stay in it
instead, hidden by the attention mask, and are squeezed out only once they have piled up.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import openvino as ov

from ovspec.backends.base import ModelSpec
from ovspec.backends.call import Call
from ovspec.backends.compiled import CompiledBackend
from ovspec.backends.image_inputs import add_image_inputs, later_rows_seen, put_image_inputs, put_image_mask
from ovspec.backends.runner import Runner, SequenceCache, SequenceInput, SequenceOutput
from ovspec.backends.runner_pool import RunnerPool
from ovspec.backends.single import SingleSequenceRunner, additive_tree_mask
from ovspec.errors import DeviceError, InferenceError, last_line
from ovspec.transforms.select_rows import select_rows
from ovspec.transforms.sliding_window import slide_by_position
from ovspec.transforms.tree_mask import add_tree_mask

_ROW_AXIS = 1
_STATE_ROW_AXIS = 2
_TOLERATED_HIDDEN_ROWS = 96  # about where attending over them has cost as much as one compaction
_TOLERATED_HIDDEN_SHARE = 0.25  # of a long cache, whose compaction takes longer


class StatefulBackend(CompiledBackend):
    cache_kind = "stateful"

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        if spec.device.compresses_state:
            raise DeviceError(
                "A GPU's compressed KV cache cannot be rolled back in the stateful pipeline. "
                "Drop KV_CACHE_PRECISION, or run both models on the GPU with --pipeline batching."
            )

    @staticmethod
    def applies(spec: ModelSpec) -> bool:
        return True

    def tree_obstacle(self, *, is_asked_for: bool) -> str | None:
        if self.spec.head_kind == "dflash":
            return "it reads one block"
        if self.spec.is_recurrent:
            return "its recurrent state cannot be rolled back here"
        return "its attention counts rows" if self.spec.counts_rows else None

    def transform(self, model: ov.Model, *, with_trees: bool) -> None:
        if any(self.spec.windows) and not self.spec.counts_rows:
            slide_by_position(model, self.spec.windows)
        if with_trees:
            add_tree_mask(model)
        add_image_inputs(model, self.spec)
        select_rows(model, _ROW_AXIS, skip_last_mlp=self.spec.head_kind == "eagle3")

    def make_runner(self, calls: list[Call]) -> Runner:
        (call,) = calls
        if self.spec.head_kind == "dflash":
            return RunnerPool(lambda: StatefulRunner(call.another(), self.spec))
        return (RecurrentStatefulRunner if self.spec.is_recurrent else StatefulRunner)(call, self.spec)


class StatefulRunner(SingleSequenceRunner):
    prefill_chunk = 256

    def __init__(self, call: Call, spec: ModelSpec) -> None:
        super().__init__(call, spec.max_context)
        self._counts_rows = spec.counts_rows
        self._wiring = spec.wiring
        self._mask = np.zeros(0, np.int64)  # one entry for each row in the model's state
        self._has_non_finite_rows = False
        if "beam_idx" in call.inputs:
            call.put("beam_idx", [0])

    def forward(self, inputs: Sequence[SequenceInput], pad_to: int = 0) -> list[SequenceOutput]:
        (entry,) = inputs
        length = entry.cache.length + len(entry.tokens)
        padding = min(pad_to - len(entry.tokens), self.capacity - length)
        outputs = super().forward([_padded(entry, padding) if padding > 0 else entry])
        self.rewind(entry.cache, length)
        self._has_non_finite_rows = not math.isfinite(sum(scores[0] for scores in outputs[0].top_scores))
        return outputs

    def _append(self, entry: SequenceInput) -> None:
        length = entry.cache.length
        tolerated = max(_TOLERATED_HIDDEN_ROWS, length * _TOLERATED_HIDDEN_SHARE)
        # A mask cannot hide NaN, because zero times NaN is NaN. Nor can it keep a model from counting rows.
        if self._has_non_finite_rows or self._counts_rows:
            tolerated = 0
        if len(self._mask) - length > tolerated:
            self._compact()
        tree_mask = additive_tree_mask(entry)
        if tree_mask is not None:
            over_the_past = np.zeros((len(tree_mask), len(self._mask)), np.float32)
            tree_mask = np.concatenate([over_the_past, tree_mask], 1)
        positions = entry.positions()
        self._mask = np.concatenate([self._mask, np.ones(len(positions), np.int64)])
        self._call.select([entry])
        if self._wiring:
            given = entry.given_rows()
            put_image_inputs(self._call, self._wiring, [(positions, given)], (1, len(positions)))
            put_image_mask(self._call, later_rows_seen(given, length, len(positions)), len(self._mask))
        self._infer(entry.lookahead or entry.tokens, positions, self._mask, entry.hidden, tree_mask)
        self._mask[len(self._mask) - len(entry.lookahead) :] = 0

    def _cut(self, length: int) -> None:
        if length == 0:
            self._call.request.reset_state()
            self._mask = self._mask[:0]
        elif length < self._cache.length:
            self._mask[np.flatnonzero(self._mask)[length:]] = 0

    def _keep_only(self, rows: Sequence[int], start: int) -> None:
        live = np.flatnonzero(self._mask)
        self._mask[live[start:]] = 0
        self._mask[live[list(rows)]] = 1

    def _compact(self) -> None:
        live = np.flatnonzero(self._mask)
        try:
            for state in self._call.request.query_state():
                current = state.state
                rows = np.take(current.data, live, _STATE_ROW_AXIS)
                compacted = ov.Tensor(current.element_type, rows.shape)
                compacted.data[...] = rows
                state.state = compacted
        except RuntimeError as error:
            raise InferenceError(
                f"The device cannot rewrite its KV cache ({last_line(error)}). Use --pipeline batching."
            ) from error
        self._mask = self._mask[live]


class RecurrentStatefulRunner(StatefulRunner):
    """It verifies no drafts. Some of these graphs take several tokens only as a first pass, so anything but the
    next token starts again from nothing."""

    def __init__(self, call: Call, spec: ModelSpec) -> None:
        super().__init__(call, spec)
        self.prefill_chunk = spec.max_context
        self._conv_width = spec.bundle.config.raw.get("conv_kernel", 0)

    def rewind(self, cache: SequenceCache, length: int) -> None:
        super().rewind(cache, length if length >= cache.length else 0)

    def _append(self, entry: SequenceInput) -> None:
        if len(entry.tokens) > 1:
            self._cut(0)
            entry = replace(
                entry, cache=SequenceCache([], images=entry.cache.images), tokens=entry.cache.tokens + entry.tokens
            )
        if "cache_position" in self._call.inputs:  # Mamba's, which also masks the new tokens alone
            self._call.put("cache_position", range(self._conv_width) if len(entry.tokens) > 1 else [self._conv_width])
            self._mask = self._mask[:0]
        super()._append(entry)


def _padded(entry: SequenceInput, count: int) -> SequenceInput:
    """The padding is scored too, since it stays in the state and so must be known to be finite."""
    last = len(entry.tokens) - 1
    tokens = entry.tokens + [entry.tokens[last]] * count
    parents = entry.parents and entry.parents + [last] * count
    return replace(entry, tokens=tokens, parents=parents, num_scored=entry.num_scored + count)
