"""One infer request, with input tensors that are made once and refilled."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov

from ovspec.backends.runner import Feed, Rows
from ovspec.errors import InferenceError, last_line
from ovspec.transforms.argmax import BEST, LOGIT_ROWS, SCORE
from ovspec.transforms.graph import HIDDEN_IN, HIDDEN_OUT
from ovspec.transforms.select_rows import SCORED_ROWS


class Call:
    def __init__(self, compiled: ov.CompiledModel, is_draft: bool, target_ids: np.ndarray | None = None) -> None:
        self.compiled = compiled
        self.request = compiled.create_infer_request()
        self.inputs = {name: port for port in compiled.inputs for name in port.get_names()}
        outputs = {name: port for port in compiled.outputs for name in port.get_names()}
        self._outputs = {name: outputs[name] for name in ("logits", BEST, SCORE, HIDDEN_OUT) if name in outputs}
        self.is_head = HIDDEN_IN in self.inputs
        self.gives_features = HIDDEN_OUT in outputs and not self.is_head
        self._is_draft, self._target_ids = is_draft, target_ids
        self._tensors: dict[str, tuple[ov.Tensor, np.ndarray]] = {}

    def put(self, name: str, values: Any, shape: tuple[int, ...] | None = None) -> None:
        shape = (len(values),) if shape is None else shape
        tensor, view = self._tensors.get(name, (None, None))
        if tensor is None or view is None or view.shape != shape:
            if tensor is None:
                tensor = ov.Tensor(self.inputs[name].get_element_type(), shape)
            else:
                tensor.set_shape(shape)
            view = tensor.data
            self._tensors[name] = tensor, view
            self.request.set_tensor(self.inputs[name], tensor)
        view[...] = values

    def get(self, name: str) -> np.ndarray:
        """An output as rows."""
        data = self.request.get_tensor(self._outputs[name]).data
        return data.reshape(-1, data.shape[-1])

    def infer(self) -> float:
        started = time.perf_counter()
        try:
            self.request.infer(share_outputs=True)
        except RuntimeError as error:
            raise InferenceError(f"The device failed to run the model: {last_line(error)}") from error
        return time.perf_counter() - started

    def select(self, feeds: Sequence[Feed]) -> None:
        """Tell the graph which rows to score, and which of those to return whole."""
        scored: list[int] = []
        whole: list[int] = []
        end = 0
        for feed in feeds:
            end += len(feed.tokens)
            if feed.wants_logits:
                whole += range(len(scored), len(scored) + feed.scored)
            scored += range(end - feed.scored, end)
        if SCORED_ROWS in self.inputs:
            self.put(SCORED_ROWS, scored)
        if LOGIT_ROWS in self.inputs:
            self.put(LOGIT_ROWS, whole)

    def rows(self, feeds: Sequence[Feed]) -> list[Rows]:
        total = sum(feed.scored for feed in feeds)
        on_device = LOGIT_ROWS in self.inputs
        logits = self.get("logits") if not on_device or any(feed.wants_logits for feed in feeds) else np.empty(0)
        if on_device:
            best, scores = self.get(BEST).ravel().tolist(), self.get(SCORE).ravel().tolist()
        else:
            logits = _last(logits, total)
            best, scores = self._argmax(logits)
        state = _last(self.get(HIDDEN_OUT), total) if self.is_head else None
        rows, start, whole = [], 0, 0
        for feed in feeds:
            mine = slice(start, start + feed.scored)
            own_logits = None
            if feed.wants_logits:
                own_logits = logits[whole : whole + feed.scored] if on_device else logits[mine]
                whole += feed.scored
            rows.append(Rows(best[mine], scores[mine], own_logits, None if state is None else state[mine]))
            start = mine.stop
        return rows

    def _argmax(self, logits: np.ndarray) -> tuple[list[int], list[float]]:
        best = logits.argmax(-1)  # which finds a NaN first
        scores = logits[np.arange(len(best)), best]
        if self._is_draft:
            with np.errstate(invalid="ignore"):
                scores = 1 / np.exp(logits - scores[:, None], dtype=np.float32).sum(-1)
        return (best if self._target_ids is None else self._target_ids[best]).tolist(), scores.tolist()


def _last(rows: np.ndarray, count: int) -> np.ndarray:
    """Static shapes are padded on the left."""
    return rows[len(rows) - count :]
