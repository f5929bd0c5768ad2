"""From a bundle's folder to packed weights that have passed their checks: get the model, lower it, and pack it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import openvino as ov

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels.binding import Binding, Packed
from ovspec.backends.kernels.checks import check_against_openvino
from ovspec.backends.kernels.library import Library
from ovspec.backends.kernels.lowering import lower
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.kernels.packing import Packer
from ovspec.backends.kernels.store import Entry, Save
from ovspec.backends.kernels.threads import ThreadPool, default_thread_count
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.description import ensure_graph, model_key, read_model
from ovspec.errors import InferenceError, last_line
from ovspec.graph.model import Model
from ovspec.graph.weights import Weight
from ovspec.importing.exports import import_decoder, import_head, shared_weights
from ovspec.importing.patterns import NotImportedError
from ovspec.transforms.attach_head import complete_head
from ovspec.transforms.reading import read_graph
from ovspec.transforms.sliding_window import slide_by_position
from ovspec.utils import progress


@dataclass(frozen=True)
class _Source:
    model: Model
    original: ov.Model | None = None  # the graph that it was imported from, with which it must then agree
    borrowed: Mapping[str, Weight] = field(default_factory=dict)  # the target's weights that a head packs a copy of


def load_decoder(folder: Path, library: Library) -> Packed:
    """A target or a small draft model. Raises `UnsupportedError`."""
    config = ModelConfig(folder)
    entry = _decoder_entry(folder, config, library)
    return entry.load(lambda save: _pack(_read_decoder(folder, config), library, save), Binding)


def check_decoder(folder: Path, library: Library) -> None:
    """Raises as `load_decoder` would, as far as that can be known without packing."""
    config = ModelConfig(folder)
    if not _decoder_entry(folder, config, library).open(Binding):
        lower(_read_decoder(folder, config).model, Packer(library))


def load_head(bundle: Bundle, library: Library, target: Packed | None) -> Packed:
    """Given a `target` on the kernels, the head reads that one's embedding and LM head, and packs no copy of them."""
    assert bundle.draft is not None
    is_alone = target is None
    masks = bundle.draft_windows, bundle.dflash and bundle.dflash.attention
    entry = Entry(library, bundle.draft, model_key(bundle.draft), model_key(bundle.target), masks, is_alone)
    return entry.load(
        lambda save: _pack(_read_head(bundle, is_alone), library, save, target), lambda packed: Binding(packed, target)
    )


def _decoder_entry(folder: Path, config: ModelConfig, library: Library) -> Entry:
    return Entry(library, folder, model_key(folder), config.windows, config.max_context)


def _read_decoder(folder: Path, config: ModelConfig) -> _Source:
    if built := read_model(folder):
        return _Source(built)
    original = read_graph(folder)
    with _importing():
        model = import_decoder(original, config)
    if any(config.windows):
        slide_by_position(original, config.windows)
    return _Source(model, original)


def _read_head(bundle: Bundle, is_alone: bool) -> _Source:
    assert bundle.draft is not None
    with _importing():
        borrowed = shared_weights(bundle.target) if is_alone else {}
        if built := read_model(bundle.draft):
            return _Source(built, borrowed=borrowed)
        original = read_graph(bundle.draft)
        model = import_head(original, bundle)
    ensure_graph(bundle.target)
    complete_head(read_graph(bundle.target), original)
    return _Source(model, original, borrowed)


@contextmanager
def _importing() -> Iterator[None]:
    try:
        yield
    except NotImportedError as error:
        raise UnsupportedError(str(error)) from None


def _pack(source: _Source, library: Library, save: Save, target: Packed | None = None) -> Packed:
    packer = Packer(library)
    plan = lower(source.model, packer, source.borrowed)
    with progress.stage(f"Packing the {'head' if plan.head else 'model'} for this CPU, once"):
        try:
            packed = save(plan, packer)
            if source.original is not None:
                pool = ThreadPool(library, default_thread_count())
                check_against_openvino(KernelModel(packed, pool, target=target), source.original)
        except (MemoryError, RuntimeError) as error:
            raise InferenceError(f"The model could not be prepared for this CPU: {last_line(error)}") from error
    return packed
