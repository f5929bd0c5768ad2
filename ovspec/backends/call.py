"""One infer request, with input tensors that are made once and refilled."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov

from ovspec.backends.runner import DRAFT_TOP_K, SequenceInput, SequenceOutput
from ovspec.errors import InferenceError, last_line
from ovspec.transforms.argmax import BEST, LOGIT_ROWS, SCORE
from ovspec.transforms.graph import HIDDEN_IN, HIDDEN_OUT
from ovspec.transforms.select_rows import SCORED_ROWS
from ovspec.utils.top_k import top_k


class Call:
    def __init__(self, compiled: ov.CompiledModel, is_draft: bool, target_ids: np.ndarray | None = None) -> None:
        self.compiled = compiled
        self.request = compiled.create_infer_request()
        self.inputs = {name: port for port in compiled.inputs for name in port.get_names()}
        outputs = {name: port for port in compiled.outputs for name in port.get_names()}
        self._outputs = {name: outputs[name] for name in ("logits", BEST, SCORE, HIDDEN_OUT) if name in outputs}
        self.is_head = HIDDEN_IN in self.inputs
        self.gives_features = HIDDEN_OUT in outputs and not self.is_head
        self._is_draft = is_draft
        self._target_ids = target_ids
        self._tensors: dict[str, tuple[ov.Tensor, np.ndarray]] = {}

    def another(self) -> "Call":
        """On the same compiled model, with a state of its own."""
        return Call(self.compiled, self._is_draft, self._target_ids)

    def put(self, name: str, values: Any, shape: tuple[int, ...] | None = None) -> None:
        shape = (len(values),) if shape is None else shape
        tensor, view = self._tensors.get(name, (None, None))
        if tensor is None or view is None or view.shape != shape:
            if tensor is None:
                tensor = ov.Tensor(self.inputs[name].get_element_type(), shape)
            else:
                del self._tensors[name]  # its view is about to dangle, and Ctrl-C may come before the new one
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

    def select(self, inputs: Sequence[SequenceInput]) -> None:
        """Tell the graph which rows to score, and which of those to return whole."""
        scored: list[int] = []
        whole: list[int] = []
        end = 0
        for entry in inputs:
            end += len(entry.lookahead or entry.tokens)
            if entry.wants_logits:
                whole += range(len(scored), len(scored) + entry.num_scored)
            scored += range(end - entry.num_scored, end)
        if SCORED_ROWS in self.inputs:
            self.put(SCORED_ROWS, scored)
        if LOGIT_ROWS in self.inputs:
            self.put(LOGIT_ROWS, whole)

    def outputs(self, inputs: Sequence[SequenceInput]) -> list[SequenceOutput]:
        total = sum(entry.num_scored for entry in inputs)
        picks_on_device = LOGIT_ROWS in self.inputs
        if picks_on_device:
            logits = self.get("logits") if any(entry.wants_logits for entry in inputs) else np.empty(0)
            top_tokens, top_scores = self.get(BEST).tolist(), self.get(SCORE).tolist()
        else:
            logits = _last(self.get("logits"), total)
            top_tokens, top_scores = self._top_k(logits) if self._is_draft else _argmax(logits)
        states = _last(self.get(HIDDEN_OUT), total) if self.is_head else None
        outputs = []
        start = 0
        for entry in inputs:
            count = entry.num_scored
            rows = slice(start, start + count)
            own_logits = logits[:count] if entry.wants_logits else None
            if entry.wants_logits or not picks_on_device:
                logits = logits[count:]
            state = None if states is None else states[rows]
            outputs.append(SequenceOutput(top_tokens[rows], top_scores[rows], own_logits, state))
            start = rows.stop
        return outputs

    def _top_k(self, logits: np.ndarray) -> tuple[list[list[int]], list[list[float]]]:
        top_tokens = []
        top_scores = []
        for row in logits:
            tokens, probabilities = top_k(row, DRAFT_TOP_K)
            top_tokens.append((tokens if self._target_ids is None else self._target_ids[tokens]).tolist())
            top_scores.append(probabilities.tolist())
        return top_tokens, top_scores


def _argmax(logits: np.ndarray) -> tuple[list[list[int]], list[list[float]]]:
    best = logits.argmax(-1)  # which finds a NaN first
    scores = logits[np.arange(len(best)), best]
    return best[:, None].tolist(), scores[:, None].tolist()


def _last(rows: np.ndarray, count: int) -> np.ndarray:
    """Static shapes are padded on the left."""
    return rows[len(rows) - count :]
