"""Reads an export's decoder as one graph, which takes token ids."""

from pathlib import Path

import openvino as ov

from ovspec.bundles.description import ensure_graph
from ovspec.bundles.layout import graph_files
from ovspec.errors import ModelError, last_line
from ovspec.transforms.join_bit_planes import join_bit_planes
from ovspec.transforms.text_inputs import join_embeddings, use_text_inputs
from ovspec.utils.core import core


def read_graph(folder: Path) -> ov.Model:
    ensure_graph(folder)
    try:
        model, *embeddings = [core().read_model(file) for file in graph_files(folder)]
    except RuntimeError as error:
        raise ModelError(
            f"The model in {folder} is cut short or damaged ({last_line(error)}). Copy or convert it again."
        ) from None
    if embeddings:
        join_embeddings(model, embeddings)
    use_text_inputs(model)
    join_bit_planes(model)
    return model


def read_stateful_graph(folder: Path) -> ov.Model:
    model = read_graph(folder)
    if not model.get_sinks():
        raise ModelError(f"{folder} is not a stateful export. Export it with `--task text-generation-with-past`.")
    return model
