"""Runs tokenised inputs in batches: the transformer on the device, and its pooling and head on the host, in f32."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import openvino as ov

from ovspec.backends.devices import Device
from ovspec.bundles import derived, room, staging
from ovspec.embedding.model import RetrievalModel
from ovspec.embedding.processor import Job
from ovspec.errors import DeviceError, InferenceError, InputError, last_line
from ovspec.graph import ops
from ovspec.graph.model import Model
from ovspec.graph.reference import Reference, pool
from ovspec.graph.weights import Weight
from ovspec.ir.storage import StoredTensor
from ovspec.ir.whole_texts import BatchInputs, lower_whole_texts
from ovspec.ir.writing import write_ir
from ovspec.utils import progress
from ovspec.utils.core import core
from ovspec.utils.files import digest
from ovspec.utils.identity import stamp
from ovspec.utils.version import __version__

BATCH_TOKENS = 1024
_MOST_PADDING = 32  # tokens in a batch. More of them cost more than another call
_LEAST_STATIC_ROWS = 32
_STATIC_STEP = 4  # from one static length to the next
_ANY_LENGTH = 0  # in place of a static length
_GRAPH = "model.xml"


def static_lengths(max_length: int) -> list[int]:
    """The NPU needs static shapes, so it gets a graph for one text of each of these lengths."""
    lengths = [max_length]
    while lengths[0] // _STATIC_STEP >= _LEAST_STATIC_ROWS:
        lengths.insert(0, lengths[0] // _STATIC_STEP)
    return lengths


def batches(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Indices, longest first. A batch ends where it would pass `max_tokens` with its padding, or pad too much."""
    batch: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        longest = lengths[batch[0] if batch else index]
        padding += longest - lengths[index]
        if batch and (longest * (len(batch) + 1) > max_tokens or padding > _MOST_PADDING):
            yield batch
            batch = []
            padding = 0
        batch.append(index)
    if batch:
        yield batch


class BatchRunner:
    """Threads take turns, a batch at a time."""

    def __init__(self, model: RetrievalModel, device: Device, max_length: int) -> None:
        forward = model.forward
        if model.recipe.task == "rerank" and device.kind == "CPU":  # 16-bit arithmetic swaps documents that are close
            device = replace(device, exact=True)
        self._device = device
        self._inputs = BatchInputs(forward)
        self._pools = forward.ops_of(ops.Pool)
        head = forward.ops_for([forward.logits], [op.output for op in self._pools])
        self._head = Reference(replace(forward, ops=tuple(map(_in_memory, head))))
        self._lock = threading.Lock()
        folder = saved_graph(model)
        self._static_lengths = static_lengths(max_length) if device.kind == "NPU" else []
        with progress.stage(f"Compiling {model.source.name} for {device}"):
            self._requests = {
                rows: self.compile(folder, device, self._inputs, rows).create_infer_request()
                for rows in self._static_lengths or [_ANY_LENGTH]
            }

    @staticmethod
    def compile(folder: Path, device: Device, inputs: BatchInputs, rows: int) -> ov.CompiledModel:
        """With `rows`, for one text of that length."""
        properties = device.properties()
        if device.kind != "CPU" and not device.emulated:
            properties = {"CACHE_DIR": str(folder)} | properties
        try:
            graph = core().read_model(folder / _GRAPH)
            if rows:
                sample = inputs.values([np.zeros((2, rows), np.int32)], rows)
                graph.reshape({port.any_name: list(sample[port.any_name].shape) for port in graph.inputs})
            return core().compile_model(graph, "CPU" if device.emulated else device.name, properties)
        except (RuntimeError, TypeError) as error:
            if device.overrides:
                raise DeviceError(f"{device} refused the model: {last_line(error)}. Check ov_config.") from None
            raise InferenceError(f"{device} could not compile the model: {last_line(error)}") from error

    def steps(self, job: Job) -> Iterator[np.ndarray | None]:
        """Yields None after each batch, so that a server can do other work or stop. Last comes the job's result."""
        logits = self._head.model.logits
        rows = np.empty((len(job.inputs), logits.width), np.float32)
        lengths = [tokens.shape[1] for tokens in job.inputs]
        for batch in batches(lengths, 1 if self._static_lengths else BATCH_TOKENS):
            pooled = self._pooled([job.inputs[index] for index in batch], [job.skipped[index] for index in batch])
            (rows[batch],) = self._head.run(None, [logits], pooled)
            yield None
        if not np.isfinite(rows).all():
            raise InferenceError(f"The model overflowed on {self._device}. Run it with exact, on the CPU or a GPU.")
        yield job.finish(rows)

    def close(self) -> None:
        with self._lock:
            self._requests = {}

    def _pooled(self, texts: list[np.ndarray], skipped: list[int]) -> dict[ops.Value, np.ndarray]:
        lengths = [text.shape[1] for text in texts]
        static_rows = next((rows for rows in self._static_lengths if rows >= max(lengths)), _ANY_LENGTH)
        values = self._inputs.values(texts, static_rows or max(lengths))
        with self._lock:
            if not self._requests:
                raise InputError("This Embedder has been closed. Make a new one.")
            request = self._requests[static_rows]
            try:
                given = {port: values[port.any_name] for port in request.model_inputs}
                hidden = request.infer(given, share_inputs=True, share_outputs=True)[0]
            except RuntimeError as error:
                raise InferenceError(f"{self._device} could not run the model: {last_line(error)}") from error
            # The next batch overwrites `hidden`. If a text is all prompt, its last token stands for it.
            spans = [(hidden[index, :end], min(skipped[index], end - 1)) for index, end in enumerate(lengths)]
            return {op.output: np.stack([pool(rows, op.mode, start) for rows, start in spans]) for op in self._pools}


def _in_memory(op: ops.Op) -> ops.Op:
    """So that no call reads the checkpoint again."""
    values = {field.name: getattr(op, field.name) for field in fields(op)}
    weights = {key: Weight.of(one.name, one.floats()) for key, one in values.items() if isinstance(one, Weight)}
    return replace(op, **weights)  # type: ignore[arg-type]


def _transformer_of(forward: Model) -> Model:
    """The part that runs on the device."""
    return replace(forward, ops=tuple(forward.ops_for([forward.normed])))


def saved_graph(model: RetrievalModel) -> Path:
    """Its folder in the cache. OpenVINO maps a saved graph's weights, and keeps them in the type they are stored in."""
    folder = derived.claim(digest(__version__, "whole texts", stamp(model.folder)), derived.BLOBS, model.folder)
    with staging.locked(folder):
        if not folder.is_dir():
            transformer = _transformer_of(model.forward)
            tensors = {weight.name: weight for weight in transformer.matrices() if isinstance(weight, Weight)}
            room.check_disk_to_convert(folder, stored_bytes(model))
            with staging.staged(folder) as partial, progress.stage(f"Converting {model.source.name}") as report:
                write_ir(transformer, tensors, partial / _GRAPH, report, lower_whole_texts)
    return folder


def stored_bytes(model: RetrievalModel) -> int:
    weights = {weight for weight in _transformer_of(model.forward).matrices() if isinstance(weight, Weight)}
    return sum(StoredTensor(weight.shape, weight.format, 0).end for weight in weights)
