"""From a bundle's folder to packed weights that have passed their checks."""

from pathlib import Path

import openvino as ov

from ovspec.architectures.dflash import BlockAttention
from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels.binding import Binding, Packed
from ovspec.backends.kernels.checks import check_against_openvino
from ovspec.backends.kernels.library import Library
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.kernels.packing import Packer
from ovspec.backends.kernels.plan import Decoder
from ovspec.backends.kernels.read_plan import read_decoder, read_dflash, read_head
from ovspec.backends.kernels.store import Entry, Save
from ovspec.backends.kernels.threads import ThreadPool, default_thread_count
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.checksums import graph_key
from ovspec.bundles.config import ModelConfig
from ovspec.errors import InferenceError, last_line
from ovspec.transforms import graph
from ovspec.transforms.attach_head import complete_head
from ovspec.transforms.reading import read_graph
from ovspec.transforms.share_embedding import needs_embedding
from ovspec.transforms.sliding_window import slide_by_position
from ovspec.utils import progress


def load_decoder(folder: Path, library: Library) -> Packed:
    """A target or a small draft model. Raises `UnsupportedError`."""
    config = ModelConfig(folder)

    def build(save: Save) -> Packed:
        model, packer = read_graph(folder), Packer(library)
        plan = read_decoder(model, packer, config.windows, config.max_context)
        if any(config.windows):
            slide_by_position(model, config.windows)
        return _pack_and_check(plan, packer, save, model, None)

    return _decoder_entry(folder, config, library).load(build, Binding)


def check_decoder(folder: Path, library: Library) -> None:
    """Raises as `load_decoder` would, as far as that can be known without packing."""
    config = ModelConfig(folder)
    if not _decoder_entry(folder, config, library).open(Binding):
        read_decoder(read_graph(folder), Packer(library), config.windows, config.max_context)


def _decoder_entry(folder: Path, config: ModelConfig, library: Library) -> Entry:
    return Entry(library, folder, graph_key(folder), config.windows, config.max_context)


def load_head(bundle: Bundle, library: Library, target: Packed | None) -> Packed:
    """Given a `target` on the kernels, the head reads that one's embedding and LM head, and packs no copy of them."""
    folder = bundle.draft
    assert folder is not None
    if bundle.draft_kind == "mtp":
        raise UnsupportedError("its attention has a gate")
    attention = [BlockAttention(**layer) for layer in bundle.draft_info.get("attention", ())]
    max_context = bundle.config.max_context

    def build(save: Save) -> Packed:
        model, packer = read_graph(folder), Packer(library)
        packs_embedding = target is None or not needs_embedding(model)
        is_scaled = target is None or target.plan.lm_head[0].input_scales is not None
        packs_lm_head = is_scaled or graph.has_output(model, "logits")
        target_ids = complete_head(read_graph(bundle.target), model)
        if attention:
            packs = {"packs_embedding": packs_embedding, "packs_lm_head": packs_lm_head}
            plan = read_dflash(model, packer, target_ids, attention, max_context, **packs)
        else:
            assert target_ids is not None
            (window,) = bundle.draft_windows
            plan = read_head(model, packer, target_ids, window, max_context, packs_embedding=packs_embedding)
        return _pack_and_check(plan, packer, save, model, target)

    key = graph_key(folder), graph_key(bundle.target), bundle.draft_windows, attention, target is None
    entry = Entry(library, folder, *key)
    return entry.load(build, lambda packed: Binding(packed, target))


def _pack_and_check(plan: Decoder, packer: Packer, save: Save, model: ov.Model, embedding_of: Packed | None) -> Packed:
    with progress.stage(f"Packing the {'head' if plan.head else 'model'} for this CPU, once"):
        try:
            packed = save(plan, packer)
            pool = ThreadPool(packed.library, default_thread_count())
            check_against_openvino(KernelModel(packed, pool, embedding_of=embedding_of), model)
        except (MemoryError, RuntimeError) as error:
            raise InferenceError(f"The model could not be prepared for this CPU: {last_line(error)}") from error
    return packed
