"""The NPU's back end for experts, recurrent layers, softcapped attention, MTP heads, assistants and images.

It writes a static graph of the model for each of a few row counts. They all share the saved graph's weights.
"""

import uuid
from typing import Any

import openvino as ov

from ovspec.backends.base import ModelSpec
from ovspec.backends.call import Call
from ovspec.backends.graphs import Graphs
from ovspec.backends.npu.backend import NpuBackend
from ovspec.backends.npu.limits import needs_stateless_graph
from ovspec.backends.npu.stateless_runner import RecurrentStatelessRunner, StatelessRunner
from ovspec.backends.runner import Runner
from ovspec.bundles.description import read_description, read_model
from ovspec.graph.ops import Experts
from ovspec.ir.stateless.inputs import RowInputs, Sizes
from ovspec.ir.stateless.lowering import lower_stateless
from ovspec.transforms.attach_head import complete_head
from ovspec.transforms.image_inputs import IMAGE_ROW_NUMBERS, IMAGE_ROWS, add_image_rows
from ovspec.transforms.lend_matrices import LentMatrices
from ovspec.transforms.select_rows import SCORED_ROWS, select_rows
from ovspec.utils.integers import round_up

_PREFILL_ROWS = 64  # the delta rule's work grows with the cube of this
_FEW_ROWS = (1, 4)  # with experts, where each row reads weights of its own
_ROW_AXIS = 1


class StatelessBackend(NpuBackend):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        model = read_model(spec.folder)
        assert model is not None
        self._model = model
        # The graphs hold their weights once, in a bank. It knows a weight by its address, which may be used again
        # once these graphs are freed, so no other load may share it.
        self._bank = uuid.uuid4().hex

    @staticmethod
    def applies(spec: ModelSpec) -> bool:
        if spec.device.kind != "NPU":
            return False
        return needs_stateless_graph(spec.folder) or bool(spec.wiring and read_description(spec.folder))

    @property
    def caches_blobs(self) -> bool:
        """The plugin cannot read several blobs back into one bank."""
        return False

    def tree_obstacle(self, *, is_asked_for: bool) -> str | None:
        return "the NPU's recurrent layers follow one chain" if self.spec.is_recurrent else None

    def prepare(self, graphs: Graphs, *, with_trees: bool) -> list[ov.Model]:
        spec = self.spec
        saved = graphs.wired.draft if spec.is_draft else graphs.wired.target
        matrices = LentMatrices(saved)
        self.fit_weights(saved)
        kept_type = ov.Type.f32 if spec.device.exact else ov.Type.f16
        models = []
        for rows in self._row_counts():
            model = lower_stateless(self._model, matrices, Sizes(rows, spec.max_context, kept_type))
            if spec.is_head:
                complete_head(saved, model)  # which has borrowed the same from the target already
            elif not spec.is_draft:
                graphs.wire(model)
            shapes = {"input_ids": [1, rows], SCORED_ROWS: [min(rows, self.sizes.rows)]}
            if wiring := spec.wiring:
                add_image_rows(model, wiring, spec.bundle.config.layers)
                shapes |= {IMAGE_ROWS: [1 + rows, wiring.row_width], IMAGE_ROW_NUMBERS: [1, rows]}
            select_rows(model, _ROW_AXIS)
            model.reshape(shapes)
            models.append(model)
        return models

    def pipeline_properties(self, model: ov.Model) -> dict[str, Any]:
        """What the plugin's LLM pipeline sets for its own graphs."""
        return {
            "NPUW_FOLD": "YES",  # layers that are alike are compiled once
            "NPUW_FUNCALL_FOR_ALL": "YES",
            "NPUW_WEIGHTS_BANK": self._bank,
            "NPUW_DQ": "YES",  # with the next two: the compiler multiplies by the compressed weights
            "NPUW_DQ_FULL": "NO",
            "NPU_COMPILER_DYNAMIC_QUANTIZATION": "YES",
            "NPU_COMPILATION_MODE_PARAMS": "compute-layers-with-higher-precision=Sqrt,Power,ReduceMean,Add_RMSNorm",
        }

    def make_runner(self, calls: list[Call]) -> Runner:
        kind = RecurrentStatelessRunner if self.spec.is_recurrent else StatelessRunner
        by_rows = dict(zip(self._row_counts(), calls, strict=True))
        runner = kind(by_rows, RowInputs(self._model, self.spec.wiring), self.spec.max_context)
        runner.max_scored_rows = self.sizes.rows
        runner.has_static_rows = not self._model.ops_of(Experts)
        return runner

    def _row_counts(self) -> list[int]:
        rows = self.sizes.rows
        if self.spec.is_recurrent and rows > 1:
            rows *= 2  # the last pass's accepted drafts are read again, in front of the new ones
        few = [count for count in _FEW_ROWS if count < rows] if self._model.ops_of(Experts) else []
        family = self.spec.image_family if self.spec.wiring else None
        image_rows = family.most_bidirectional_rows(self.spec.options.max_image_tokens) if family else 0
        return sorted({*few, rows, _PREFILL_ROWS, round_up(max(image_rows, 1), _PREFILL_ROWS)})
