"""When a model is paged, and the passes that make it so."""

import openvino as ov
from openvino._offline_transformations import paged_attention_transformation

from ovspec.backends.base import ModelSpec
from ovspec.backends.call import Call
from ovspec.backends.compiled import CompiledBackend
from ovspec.backends.devices import Device, devices_of
from ovspec.backends.errors import PagingError
from ovspec.backends.image_inputs import add_image_inputs
from ovspec.backends.paged.recurrent import RecurrentPagedRunner
from ovspec.backends.paged.runner import PagedRunner
from ovspec.backends.runner import Runner
from ovspec.errors import last_line
from ovspec.transforms import graph
from ovspec.transforms.select_rows import select_rows
from ovspec.transforms.sliding_window import slide_by_position
from ovspec.vision.base import Wiring

_ROW_AXIS = 0


class PagedBackend(CompiledBackend):
    cache_kind = "paged"

    @staticmethod
    def applies(spec: ModelSpec) -> bool:
        """The target and the draft get the same answer, so that they hold as many sequences."""
        options = spec.options
        if spec.head_kind == "dflash" or not spec.can_page:
            return False
        if options.pipeline != "auto" or options.uses_npu:
            return options.pipeline == "batching"
        target, draft = devices_of(options)
        return (
            target.kind == "CPU"  # there it verifies several rows faster, even for one user
            or not spec.one_user
            or spec.bundle.is_recurrent  # only here can its state be rolled back
            or options.limits_batching
            or target.compresses_state
            or (spec.uses_draft and draft.compresses_state)
        )

    def tree_obstacle(self, *, is_asked_for: bool) -> str | None:
        device = self.spec.device
        if self.spec.is_recurrent:
            return "a recurrent layer reads its rows in one order"
        if device.quantises_cache:  # the keys of a block share their scales
            return "the rows of a quantised paged cache cannot be moved"
        if is_asked_for:
            return None
        if device.kind == "GPU":
            return "a tree's rows would be moved through the host's memory here"
        return "a tree would round differently from plain decoding here"

    def transform(self, model: ov.Model, *, with_trees: bool) -> None:
        if self.spec.wiring and not pages_images(self.spec.wiring, self.spec.device):
            raise PagingError("the GPU's paged attention may not let an image's rows see each other")
        if not graph.has_input(model, "position_ids"):  # paging gives some ALiBi models the wrong slopes
            raise PagingError("it takes no positions")
        try:
            paged_attention_transformation(model, allow_qq_bias=with_trees)
        except RuntimeError as error:
            raise PagingError(last_line(error)) from None
        if model.get_sinks() or graph.nodes_of(model, "ScaledDotProductAttention"):
            raise PagingError("OpenVINO does not know some of its layers")
        model.validate_nodes_and_infer_types()
        if any(self.spec.windows):
            slide_by_position(model, self.spec.windows)
        add_image_inputs(model, self.spec)
        select_rows(model, _ROW_AXIS, skip_last_mlp=self.spec.head_kind == "eagle3")

    def make_runner(self, calls: list[Call]) -> Runner:
        (call,) = calls
        return (RecurrentPagedRunner if self.spec.is_recurrent else PagedRunner)(call, self.spec)


def pages_images(wiring: Wiring, device: Device) -> bool:
    """The GPU's kernels let an image's rows see each other only in a pass with nothing cached before it."""
    return wiring.bidirectional == "none" or device.kind == "CPU"
