"""Runs a vision tower in a thread of its own, so that other requests go on decoding, and keeps what it has encoded."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
import openvino as ov

from ovspec.backends.devices import Device
from ovspec.backends.prompt_cache import PromptCache
from ovspec.bundles import derived
from ovspec.bundles.layout import TOWER_GRAPH
from ovspec.bundles.vision import Vision
from ovspec.errors import InferenceError, OvspecError, last_line
from ovspec.ir.tower import tower_values
from ovspec.utils import progress
from ovspec.utils.core import core
from ovspec.utils.files import digest
from ovspec.vision.base import PromptImage

_KEPT_BYTES = 512_000_000  # of the images that no request uses. The largest of Qwen3-VL takes 335 MB
_POLL_MS = 50  # between two looks at whether anybody still waits


class _AbandonedError(Exception):
    pass


@dataclass
class _Job:
    rows: Future[np.ndarray] = field(default_factory=Future)
    users: WeakSet[object] = field(default_factory=WeakSet)


class ImageEncoder:
    """Any thread may call it. It loads nothing before its first image."""

    def __init__(self, vision: Vision, device: Device, disk: PromptCache | None) -> None:
        self.vision = vision
        self.wiring = vision.family.wiring
        self.num_encoded = 0  # images that the tower has read
        self._device = device
        self._disk = disk
        self._jobs: OrderedDict[str, _Job] = OrderedDict()  # finished ones too, longest unused first
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "ovspec-images")
        self._requests: dict[str, ov.InferRequest] = {}  # by their graph's file

    def key_of(self, image: PromptImage) -> str:
        """Names all that its rows depend on."""
        return image.picture.digest + digest(self._key, image.layout)

    def request(self, image: PromptImage, scope: str, user: object) -> Future[np.ndarray]:
        """Its tiles' rows, one below the other. The work stops if every `user` is withdrawn first.

        Scopes share nothing, since a quick answer would show a client what others have sent.
        """
        name = hashlib.sha256(f"{self.key_of(image)} {scope!r}".encode()).hexdigest()
        with self._lock:
            job = self._jobs.get(name)
            if job is None:
                job = _Job()
                self._thread.submit(self._work, name, job, image)
            job.users.add(user)
            self._jobs[name] = job
            self._jobs.move_to_end(name)
        return job.rows

    def withdraw(self, user: object) -> None:
        with self._lock:
            for job in self._jobs.values():
                job.users.discard(user)
            self._evict(_KEPT_BYTES)

    def clear(self) -> None:
        with self._lock:
            self._evict(0)

    def close(self) -> None:
        """Once every user is withdrawn."""
        self.clear()
        self._thread.submit(self._requests.clear)
        self._thread.shutdown(wait=False)

    @cached_property
    def _key(self) -> str:
        return digest(self.vision.key, ov.get_version(), self._device.hardware(), self._device.exact)

    def _evict(self, kept_bytes: int) -> None:
        for name, job in reversed(list(self._jobs.items())):
            if job.rows.done() and not job.users:
                kept_bytes -= job.rows.result().nbytes
                if kept_bytes < 0:
                    del self._jobs[name]

    def _work(self, name: str, job: _Job, image: PromptImage) -> None:
        def check_wanted() -> None:
            with self._lock:
                if not job.users:
                    self._forget(name, job)
                    raise _AbandonedError

        try:
            check_wanted()
            job.rows.set_result(self._read_or_encode(name, image, check_wanted))
        except Exception as error:
            with self._lock:
                self._forget(name, job)
            failure = InferenceError(f"The vision tower failed on {image.picture.name}: {last_line(error)}")
            job.rows.set_exception(error if isinstance(error, OvspecError) else failure)

    def _forget(self, name: str, job: _Job) -> None:
        if self._jobs.get(name) is job:
            del self._jobs[name]

    def _read_or_encode(self, name: str, image: PromptImage, check_wanted: Callable[[], None]) -> np.ndarray:
        family = self.vision.family
        layout = image.layout
        rows = np.empty((layout.num_tiles, layout.tile_tokens, self.wiring.row_width), np.float32)
        if self._disk and self._disk.read(name, [rows]):
            self._disk.mark_used([name])
            return rows.reshape(-1, rows.shape[-1])

        def run_export(graph: str, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
            return self._infer(f"openvino_{graph}_model.xml", inputs, check_wanted)

        for index, tile in enumerate(family.tiles(image.picture.pixels(), layout)):
            if self.vision.is_export:
                encoded = family.run_export(run_export, tile)
            else:
                inputs = tower_values(family.tower_inputs(tile), family.tower_rotation)
                (encoded,) = self._infer(TOWER_GRAPH, inputs, check_wanted)
            rows[index] = encoded.reshape(rows.shape[1:])
        if not np.isfinite(rows).all():
            raise InferenceError(
                "The vision tower gave NaN or infinity. Its activations probably overflowed FP16, or its weights are "
                "damaged. Try --vision-device CPU."
            )
        self.num_encoded += 1
        if self._disk:
            self._disk.write(name, [rows])
        return rows.reshape(-1, rows.shape[-1])

    def _infer(self, file: str, inputs: Mapping[str, np.ndarray], check_wanted: Callable[[], None]) -> list[np.ndarray]:
        if file not in self._requests:
            self._requests[file] = self._compile(file).create_infer_request()
        request = self._requests[file]
        check_wanted()
        request.start_async({name: np.ascontiguousarray(values) for name, values in inputs.items()})
        try:
            while not request.wait_for(_POLL_MS):
                check_wanted()
        except _AbandonedError:
            request.cancel()
            self._requests[file] = request.get_compiled_model().create_infer_request()
            raise
        return [tensor.data.astype(np.float32) for tensor in request.output_tensors]

    def _compile(self, file: str) -> ov.CompiledModel:
        device = self._device
        properties: dict[str, Any] = device.properties()
        del properties["KV_CACHE_PRECISION"]
        if device.kind != "CPU":
            properties["CACHE_DIR"] = str(derived.claim(self.vision.key, derived.BLOBS, self.vision.folder))
        graph = self.vision.graphs_folder() / file
        with progress.stage(f"Compiling the vision tower for {device}"):
            return core().compile_model(graph, device.name, properties)
