"""The passes and properties that the NPU's plugin and compiler need, with the workarounds for their faults."""

import re
from typing import Any

import openvino as ov

from ovspec.backends.base import ModelSpec
from ovspec.backends.call import Call
from ovspec.backends.compiled import CompiledBackend
from ovspec.backends.npu.limits import check_runs_on_npu, needs_stateless_graph
from ovspec.backends.npu.runner import NpuRunner
from ovspec.backends.npu.sizes import StaticSizes
from ovspec.backends.runner import Runner
from ovspec.bundles.description import read_description
from ovspec.errors import DeviceError
from ovspec.transforms import graph
from ovspec.transforms.drop_inner_names import drop_inner_names
from ovspec.transforms.reading import read_stored_weights
from ovspec.transforms.rope_table import match_rope_table
from ovspec.transforms.sliding_window import slide_by_position
from ovspec.transforms.split_kv_heads import split_kv_heads
from ovspec.transforms.symmetric_int8 import make_int8_symmetric
from ovspec.transforms.tap_layers import tap_one_column
from ovspec.transforms.tree_mask import add_tree_mask
from ovspec.transforms.weight_format import stored_weights
from ovspec.utils import progress

# Optimisations of the plugin's that fail on some graphs: how each fails, and the property that turns it off.
_FALLBACKS = (
    # With some tapped layers it cannot find those that are alike. Windows' and Linux's C++ libraries word that.
    (re.compile("invalid map<|map::at"), "NPUW_ONLINE_PIPELINE", "NONE"),
    # It can cut out a part that has no input, which its compiler does not take.
    (re.compile("Failed to compile .*_FCEW"), "NPUW_ONLINE_PIPELINE", "NONE"),
    # It takes keys without a rotary embedding, as SmolLM3 has, for values.
    (re.compile("undeclared parameters"), "NPUW_LLM_OPTIMIZE_V_TENSORS", "NO"),
    # Of a stateless graph with few layers, it can cut out a part without one of that part's inputs.
    (re.compile("undeclared parameters"), "NPUW_ONLINE_PIPELINE", "NONE"),
    # It takes the choice of experts for an embedding's look-up, and then fails on their format.
    (re.compile("DQDictGather"), "NPUW_HOST_GATHER", "NO"),
)


class NpuBackend(CompiledBackend):
    cache_kind = "static"

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        if not spec.is_head:
            check_runs_on_npu(spec.folder)
            if spec.wiring and read_description(spec.folder) is None:
                raise DeviceError(
                    "On the NPU, an export takes no images. Convert the original model with "
                    "`ovspec convert MODEL --device NPU`, or use the CPU or GPU."
                )
        elif spec.head_kind != "eagle3" and not needs_stateless_graph(spec.folder):
            raise DeviceError(f"This {spec.head_kind} drafter cannot run on the NPU. Use --draft-device CPU or GPU.")
        self.sizes = StaticSizes.plan(spec.max_context, spec.max_drafts)

    @staticmethod
    def applies(spec: ModelSpec) -> bool:
        return spec.device.kind == "NPU"

    def speed_key(self) -> object:
        return super().speed_key(), self.sizes

    def transform(self, model: ov.Model, *, with_trees: bool) -> None:
        """The plugin mistakes any input that it does not know by name for its cache, so few can be added."""
        device = self.spec.device
        self.fit_weights(model)
        match_rope_table(model)
        if any(self.spec.windows):  # the plugin's own repair of a window knows only some families' masks
            slide_by_position(model, self.spec.windows)
        if with_trees:
            if not graph.has_output(model, graph.HIDDEN_OUT):  # the plugin reads a tree only in its Eagle mode
                tap_one_column(model)
            add_tree_mask(model)
        if device.may_be_npu_3720:
            split_kv_heads(model)
        if with_trees:
            drop_inner_names(model)

    def fit_weights(self, model: ov.Model) -> None:
        # The compiler can abort the whole process on these. The files tell, since compact ones are int8 by now.
        if read_stored_weights(self.spec.folder).asymmetric_int4:
            raise DeviceError(
                f"{self.spec.folder} has asymmetric int4 weights, which the NPU cannot run. "
                "Convert the original model again with `ovspec convert MODEL --device NPU`."
            )
        if not self.spec.device.exact:  # which only the emulation can be
            make_int8_symmetric(model)

    def properties(self, model: ov.Model) -> dict[str, Any]:
        device = self.spec.device
        chosen = {"NPU_USE_NPUW": "YES"} | self.pipeline_properties(model)
        if device.emulated or self.spec.is_head:
            chosen["NPUW_ONLINE_PIPELINE"] = "NONE"  # one layer has no repeats to partition by
            chosen["NPUW_F16IC"] = "NO"  # with FP16 between subgraphs, a prefill mismatches a type
        # The plugin's rewrite of int4 matmuls can crash the CPU's compiler, and with one group a row, the plugin.
        if device.emulated or stored_weights(model).has_lone_group:
            chosen["NPUW_DQ"] = "NO"
        if device.emulated:
            chosen["NPUW_DEVICES"] = "CPU"
        return chosen | super().properties(model)

    def pipeline_properties(self, model: ov.Model) -> dict[str, Any]:
        """Those of the plugin's LLM pipeline, which makes the shapes static and keeps the cache."""
        is_eagle = graph.has_output(model, graph.HIDDEN_OUT)
        chosen: dict[str, Any] = {
            "NPUW_LLM": "YES",
            "NPUW_LLM_BATCH_DIM": 0,
            "NPUW_LLM_SEQ_LEN_DIM": 2,
            "NPUW_LLM_MAX_PROMPT_LEN": self.sizes.prompt,
            "NPUW_LLM_MIN_RESPONSE_LEN": self.sizes.response,
            "NPUW_LLM_PREFILL_CHUNK_SIZE": self.sizes.chunk,
            "NPUW_LLM_MAX_GENERATION_TOKEN_LEN": self.sizes.rows,
            # With several cache sizes, a call that crosses from one to the next throws, or gives wrong logits.
            "NPUW_LLM_GENERATE_PYRAMID": "NO",
        }
        if is_eagle:
            chosen["NPUW_EAGLE"] = "YES"
        if is_eagle or self.sizes.rows > 1:
            chosen["NPUW_SLICE_OUT"] = "NO"
        # The default reads strided inputs, which 3720's compiler does not take. In 2026.5 it splits a head wrongly.
        if self.spec.device.may_be_npu_3720 or self.spec.is_head:
            chosen["NPUW_LLM_PREFILL_ATTENTION_HINT"] = "STATIC"
        return chosen

    def compile(self, model: ov.Model, properties: dict[str, Any]) -> ov.CompiledModel:
        try:
            return super().compile(model, properties)
        except RuntimeError as error:
            is_llm = "NPUW_LLM" in properties  # only that pipeline knows its own properties
            known = (fallback for fallback in _FALLBACKS if is_llm or not fallback[1].startswith("NPUW_LLM"))
            untried = (fallback for fallback in known if fallback[1] not in properties)
            remedy = next(({name: value} for failure, name, value in untried if failure.search(str(error))), None)
            if remedy is None:
                raise
        progress.log.info("The NPU plugin failed on this model. Compiling it again with %s.", remedy)
        return self.compile(model, properties | remedy)

    def make_runner(self, calls: list[Call]) -> Runner:
        (call,) = calls
        return NpuRunner(call, self.spec.max_context, self.sizes)
