"""What the back ends share that have OpenVINO compile a graph."""

from abc import abstractmethod
from typing import Any

import openvino as ov

from ovspec.backends.base import Backend, ModelSpec
from ovspec.backends.call import Call
from ovspec.backends.errors import DraftCompileError
from ovspec.backends.graphs import Graphs
from ovspec.backends.runner import DRAFT_TOP_K, Runner
from ovspec.bundles import derived
from ovspec.bundles.checksums import graph_key
from ovspec.bundles.description import ensure_graph
from ovspec.bundles.layout import is_small
from ovspec.errors import DeviceError, InferenceError, last_line
from ovspec.transforms.argmax import add_argmax, add_top_k
from ovspec.transforms.fuse_projections import fuse_projections
from ovspec.utils import progress
from ovspec.utils.core import core


class CompiledBackend(Backend):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        ensure_graph(spec.folder)

    def load(self, graphs: Graphs, *, with_trees: bool) -> Runner:
        is_draft = self.spec.is_draft
        target_ids = graphs.wired.target_ids if is_draft else None
        models = self.prepare(graphs, with_trees=with_trees)
        runner = self.make_runner([Call(self._compile_or_explain(model), is_draft, target_ids) for model in models])
        runner.target_ids = target_ids
        return runner

    def prepare(self, graphs: Graphs, *, with_trees: bool) -> list[ov.Model]:
        """The graphs to compile."""
        spec = self.spec
        model = graphs.wired.draft if spec.is_draft else graphs.wired.target
        # Fusing copies the weights. In a large model that costs real memory, and saves little: calls are long anyway.
        if spec.device.kind == "CPU" and is_small(spec.folder):
            fuse_projections(model)
        self.transform(model, with_trees=with_trees)
        if spec.device.picks_tokens and spec.is_draft:
            add_top_k(model, DRAFT_TOP_K, graphs.wired.target_ids)
        elif spec.device.picks_tokens:
            add_argmax(model)
        return [model]

    @abstractmethod
    def transform(self, model: ov.Model, *, with_trees: bool) -> None:
        """Apply the graph passes that the runner needs."""

    @abstractmethod
    def make_runner(self, calls: list[Call]) -> Runner:
        """There is a call for each graph that was prepared."""

    @property
    def caches_blobs(self) -> bool:
        """The CPU compiles in about the time that a blob takes to read, and cannot read a paged model's back."""
        return self.spec.device.kind != "CPU" and not self.spec.device.emulated

    def properties(self, model: ov.Model) -> dict[str, Any]:
        device = self.spec.device
        if not self.caches_blobs:
            return device.properties()
        blobs = derived.claim(graph_key(self.spec.folder), derived.BLOBS, self.spec.folder)
        return {"CACHE_DIR": str(blobs)} | device.properties()

    def compile(self, model: ov.Model, properties: dict[str, Any]) -> ov.CompiledModel:
        return core().compile_model(model, self.spec.device.name, properties)

    def _compile_or_explain(self, model: ov.Model) -> ov.CompiledModel:
        device = self.spec.device
        role = "draft" if self.spec.is_draft else "model"
        wait = " (minutes the first time; then it is cached)" if device.kind == "NPU" and self.caches_blobs else ""
        with progress.stage(f"Compiling the {role} for {device}{wait}"):
            try:
                return self.compile(model, self.properties(model))
            except (RuntimeError, TypeError) as error:
                cause = last_line(error)
                if device.overrides:
                    raise DeviceError(f"{device} refused the {role}: {cause}. Check the ov-config.") from None
                kind = DraftCompileError if self.spec.is_draft else InferenceError
                raise kind(f"{device} could not compile the {role}: {cause}") from error
