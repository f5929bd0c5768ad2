"""A decoder, an Eagle3 head or DFlash from its graph, with the ops that `ovspec.architectures` gives it.

All raise `NotImportedError` for a graph that has other parts. None changes the graph, or reads a matrix.
The layout of the heads is taken on trust, so compare the result with OpenVINO before relying on it.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.description import read_model
from ovspec.bundles.manifest import DFlashHead
from ovspec.graph import ops
from ovspec.graph.model import Head, Model
from ovspec.graph.ops import Value
from ovspec.graph.weights import Borrowed, Weight
from ovspec.importing import patterns
from ovspec.importing.patterns import NotImportedError, operands, require
from ovspec.importing.translator import Translator
from ovspec.importing.weights import read_matrix, stored_constant
from ovspec.transforms import graph
from ovspec.transforms.draft_vocabulary import read_target_ids
from ovspec.transforms.reading import read_graph


def import_decoder(model: ov.Model, config: ModelConfig) -> Model:
    """A target, or a small draft model."""
    masks = [{"window": window} for window in config.windows]
    translator = Translator(model, masks, config.max_context, config.vocab_size)
    logits = _output(model, "logits")
    normed = _read_layers(translator, _lm_head_input(logits), len(masks))
    return _checked(translator.builder.finish(normed, translator.value(logits)), len(masks))


def import_head(model: ov.Model, bundle: Bundle) -> Model:
    """`model` is the bundle's draft as it is stored. What it takes from the target is `Borrowed`."""
    if bundle.draft_kind == "mtp":
        raise NotImportedError("its attention has a gate")
    is_dflash = bundle.dflash is not None
    masks = _dflash_masks(bundle.dflash) if bundle.dflash else [{"window": window} for window in bundle.draft_windows]
    vocab_size = bundle.config.vocab_size
    translator = Translator(model, masks, bundle.config.max_context, vocab_size)

    taps = graph.parameter(model, graph.HIDDEN_IN).output(0)
    features = translator.value(taps)
    hidden = translator.value(_first_projection(taps))
    first_stream = None if is_dflash else hidden
    if graph.has_output(model, "logits"):
        normed = _read_layers(translator, _lm_head_input(_output(model, "logits")), len(masks), first_stream)
        logits = translator.value(_output(model, "logits"))
    else:
        normed = _read_layers(translator, _output(model, graph.HIDDEN_OUT), len(masks), first_stream)
        logits = translator.builder.lm_head(normed, Borrowed("lm_head", (vocab_size, normed.width)))

    target_ids = read_target_ids(model) if graph.has_output(model, "d2t") else None
    head = Head("dflash" if is_dflash else "eagle3", features, hidden, target_ids)
    return _checked(translator.builder.finish(normed, logits, head), len(masks))


def shared_weights(folder: Path) -> dict[str, Weight]:
    """What a head can borrow from the target in this folder, whether ovspec has built that or not."""
    if built := read_model(folder):
        assert isinstance(built.embedding, Weight) and isinstance(built.lm_head.weight, Weight)
        return {"embedding": built.embedding, "lm_head": built.lm_head.weight}
    return import_shared(read_graph(folder))


def import_shared(model: ov.Model) -> dict[str, Weight]:
    """What a head can borrow, by its role. This works for any decoder, whatever its layers and its weights' format."""
    table = graph.embedding(model).input_value(0)
    projection = graph.lm_head(model)
    matrix = projection.input_value(1)
    embedding = read_matrix(table)
    lm_head = embedding if patterns.same(stored_constant(matrix), stored_constant(table)) else read_matrix(matrix)
    if not projection.get_attributes()["transpose_b"]:
        lm_head = Weight.of(lm_head.name, np.ascontiguousarray(lm_head.floats().T))
    return {"embedding": embedding, "lm_head": lm_head}


def _dflash_masks(head: DFlashHead) -> Sequence[Mapping[str, Any]]:
    return [{"window": layer.window, "lookahead": layer.lookahead} for layer in head.attention]


def _output(model: ov.Model, name: str) -> ov.Output:
    return graph.before_converts(graph.result(model, name).input_value(0))


def _lm_head_input(logits: ov.Output) -> ov.Output:
    product, _ = patterns.split_factors(logits)
    if biased := patterns.split_constant(product, "Add"):
        product = biased[0]
    return patterns.split_factors(operands(product, "MatMul")[0])[0]


def _first_projection(value: ov.Output) -> ov.Output:
    """A head's `fc`, to which every path from its features leads."""
    while not graph.is_projection(value):
        readers = graph.readers(value)
        require(readers, value)
        value = readers[0].output(0)
    return value


def _read_layers(translator: Translator, normed: ov.Output, count: int, first_stream: Value | None = None) -> Value:
    """Back along the residual sums, two to a layer, and then forward, so that no walk is deeper than one layer."""
    streams = [patterns.read_norm(normed).source if patterns.is_norm(normed) else normed]
    for _ in range(count):
        middle = operands(streams[0], "Add")[0]
        streams.insert(0, operands(middle, "Add")[0])
    translator.builder.tap(first_stream or translator.value(streams[0]))
    for stream in streams[1:]:
        translator.builder.tap(translator.value(stream))
    return translator.value(normed)


def _checked(model: Model, layers: int) -> Model:
    if len(model.ops_of(ops.Attention)) != layers:
        raise NotImportedError("not all of its layers have attention")
    if not model.ops_of(ops.Rope):  # then the positions come in through the mask, which is not read
        raise NotImportedError("it has no rotary embedding")
    return model
