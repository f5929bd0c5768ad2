"""Fills the inputs that `transforms/image_inputs` gives a graph."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import openvino as ov

from ovspec.backends.base import ModelSpec
from ovspec.backends.call import Call
from ovspec.backends.image_rows import GivenRows
from ovspec.ir.nodes import FP16_LOWEST
from ovspec.ir.stateless.inputs import cos_sin
from ovspec.transforms import image_inputs as names
from ovspec.vision.base import POSITION_AXES, Wiring

Part = tuple[Sequence[int], GivenRows | None]  # one sequence's rows in a pass: their positions, and their images


def add_image_inputs(model: ov.Model, spec: ModelSpec) -> None:
    """To a stateful or a paged graph, if its model takes images."""
    if wiring := spec.wiring:
        names.add_image_rows(model, wiring, spec.bundle.config.layers)
        if wiring.rotation:
            names.take_angles_as_inputs(model, 2 * len(wiring.rotation.frequencies))
        if wiring.bidirectional != "none":
            names.attend_within_images(model, [wiring.is_bidirectional(window) for window in spec.windows])


def put_image_inputs(call: Call, wiring: Wiring, parts: Sequence[Part], shape: tuple[int, int]) -> None:
    """`shape` is that of the graph's rows, with any padding after the parts."""
    count = shape[0] * shape[1]
    numbers = np.zeros(count, np.int32)
    rope_positions = np.zeros((count, POSITION_AXES), int)
    table = [np.zeros((1, wiring.row_width), np.float32)]
    start = 0
    for positions, given in parts:
        rows = slice(start, start + len(positions))
        if wiring.rotation:
            rope_positions[rows] = given.rope_positions if given else np.array(positions)[:, None]
        if given and len(given.indices):
            numbers[rows][given.indices] = sum(map(len, table)) + np.arange(len(given.indices))
            table.append(given.values)
        start = rows.stop

    values = np.concatenate(table)
    if (static_rows := call.inputs[names.IMAGE_ROWS].get_partial_shape()[0]).is_static:
        values = np.pad(values, ((0, static_rows.get_length() - len(values)), (0, 0)))
    call.put(names.IMAGE_ROWS, values, values.shape)
    call.put(names.IMAGE_ROW_NUMBERS, numbers.reshape(shape), shape)
    if names.IMAGE_TOKENS in call.inputs:
        call.put(names.IMAGE_TOKENS, numbers > 0)
    if wiring.rotation and names.COS in call.inputs:
        tables = cos_sin(replace(wiring.rotation, gain=1.0), rope_positions)  # the graph applies the gain
        for name, angles in zip((names.COS, names.SIN), tables, strict=True):
            call.put(name, angles.reshape(*shape, -1), (*shape, angles.shape[-1]))


def later_rows_seen(given: GivenRows | None, start: int, count: int) -> np.ndarray | None:
    """For each of a pass's rows, which later ones of its image it sees. The pass begins at the cache's row `start`."""
    if not (given and len(given.indices)):
        return None
    seen = np.zeros((count, count), bool)
    columns = np.arange(count)
    seen[given.indices] = (given.indices[:, None] < columns) & (columns < given.ends[:, None] - start)
    return seen


def put_image_mask(call: Call, seen: np.ndarray | None, num_keys: int) -> None:
    """Of a stateful graph, whose last keys are the pass's."""
    if names.IMAGE_MASK in call.inputs:
        is_open = np.zeros((1, 1), bool) if seen is None else np.pad(seen, ((0, 0), (num_keys - len(seen), 0)))
        call.put(names.IMAGE_MASK, np.where(is_open, np.float32(0), FP16_LOWEST), (1, 1, *is_open.shape))
