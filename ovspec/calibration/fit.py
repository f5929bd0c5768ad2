"""A whole fit: measure what each matrix is worth, choose its width, and then go through the layers in turn."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ovspec.calibration.effort import FitSettings, LayerClock
from ovspec.calibration.layers import fit_layer, run_layer
from ovspec.calibration.sensitivity import Sensitivity, measure_sensitivity
from ovspec.calibration.texts import Text
from ovspec.calibration.workspace import Arrays, Workspace
from ovspec.errors import ModelError
from ovspec.graph.model import Model
from ovspec.graph.ops import Experts
from ovspec.graph.reference import Rows
from ovspec.graph.weights import Grid, Weight
from ovspec.quantisation.compression import Compression
from ovspec.quantisation.widths import choose_grids, ladder_of
from ovspec.utils import progress

_MEASURED_SHARE = 1 / 8  # of the text, which goes through the backward pass

_ROWS_AT_ONCE = 2048


def matrices_to_fit(rounded: Mapping[Weight, Weight]) -> list[Weight]:
    """`rounded` has each of a model's weights as it would be with no fit."""
    return [weight for weight, plain in rounded.items() if plain is not weight and plain.grid and plain.grid.bits == 4]


def fit_model(
    model: Model,
    rounded: Mapping[Weight, Weight],
    compression: Compression,
    settings: FitSettings,
    texts: Sequence[Text],
    workspace: Workspace,
) -> dict[Weight, Weight]:
    """The weights that take the place of rounded ones. They are read from the `workspace`."""
    batches = list(_batches(texts))
    ladders = {weight: ladder_of(weight, compression, settings.mixes_widths) for weight in matrices_to_fit(rounded)}
    group_sizes = {weight: ladder[0].group_size for weight, ladder in ladders.items()}
    with progress.stage("Measuring which weights matter most"):
        sensitivity = _sensitivity(model, batches[0], group_sizes, workspace)
    assert isinstance(model.lm_head.weight, Weight)
    lm_head = rounded[model.lm_head.weight]
    grids = choose_grids(sensitivity.losses, lm_head, compression, mixes_widths=settings.mixes_widths)
    with progress.stage("Fitting the weights"):
        _fit_layers(model, batches, grids, sensitivity, workspace)
    experts = {weight: op.count for op in model.ops_of(Experts) for weight in op.weights}
    return {weight: workspace.matrix(weight, grid, experts.get(weight, 1)) for weight, grid in grids.items()}


def _batches(texts: Sequence[Text]) -> Iterator[Rows]:
    """The first is the one that is measured."""
    room = sum(map(len, texts)) * _MEASURED_SHARE
    batch: list[Text] = []
    for text in texts:
        batch.append(text)
        if sum(map(len, batch)) >= room:
            yield Rows.of_texts(batch)
            batch, room = [], _ROWS_AT_ONCE
    if batch:
        yield Rows.of_texts(batch)


def _sensitivity(model: Model, rows: Rows, group_sizes: dict[Weight, int], workspace: Workspace) -> Sensitivity:
    def measure() -> Arrays:
        found = measure_sensitivity(model, rows, group_sizes)
        losses = np.array(list(found.losses.values()))
        if not np.isfinite(losses).all():
            raise ModelError("The model gives NaN or infinity, so its weights may be damaged. Download it again.")
        return {"losses": losses} | {weight.name: values for weight, values in found.token_weights.items()}

    saved = workspace.once("sensitivity", measure)
    return Sensitivity(
        losses=dict(zip(group_sizes, saved["losses"].tolist(), strict=True)),
        token_weights={weight: saved[weight.name] for weight in group_sizes if weight.name in saved},
    )


def _fit_layers(
    model: Model, batches: list[Rows], grids: dict[Weight, Grid], sensitivity: Sensitivity, workspace: Workspace
) -> None:
    embedding, *layers, _ = model.layers()  # the last is the LM head, which is not fitted
    if saved := workspace.load("streams"):
        done = int(saved.pop("layers")[0])
        values = {op.output: saved.pop(op.output.name) for op in model.ops if op.output.name in saved}
    else:
        done = 0
        values = run_layer(model, embedding, batches, {})
    clock = LayerClock(done, len(layers))
    for number, layer in enumerate(layers[done:], done + 1):
        values = run_layer(model, layer, batches, values)
        for fit in fit_layer(layer, values, grids, sensitivity.token_weights):
            workspace.save_matrix(fit.weight, fit.values, fit.expert)
        values = {value: values[value] for value in layer.passes_on}
        workspace.save("streams", {"layers": np.array([number])} | {key.name: rows for key, rows in values.items()})
        clock.finished(number)
