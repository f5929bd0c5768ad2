"""Reads an export's decoder as one graph, which takes token ids."""

from pathlib import Path

import openvino as ov

from ovspec.bundles.description import ensure_graph
from ovspec.bundles.layout import graph_files
from ovspec.errors import ModelError, last_line
from ovspec.transforms.text_inputs import join_embeddings, use_text_inputs
from ovspec.transforms.weight_format import StoredWeights, stored_weights
from ovspec.transforms.widen_compact import compact_matrices, widen_compact
from ovspec.utils import progress
from ovspec.utils.core import core


def read_graph(folder: Path) -> ov.Model:
    model = _read_as_stored(folder)
    widen_compact(model)
    return model


def read_stored_weights(folder: Path) -> StoredWeights:
    """No weight is read for it."""
    model = _read_as_stored(folder)
    if compact_matrices(model):
        return StoredWeights("int4", asymmetric_int4=True, has_lone_group=False)
    return stored_weights(model)


def _read_as_stored(folder: Path) -> ov.Model:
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
    return model


def read_stateful_graph(folder: Path) -> ov.Model:
    """For OpenVINO to run."""
    model = read_graph(folder)
    if not model.get_sinks():
        raise ModelError(f"{folder} is not a stateful export. Export it with `--task text-generation-with-past`.")
    if compact_matrices(model):
        progress.log.info(
            "These int4 weights are fitted for the CPU's kernels, and take eight bits each on OpenVINO. "
            "They keep four there if the model is converted with --ratio 1, or for the device."
        )
    return model
