"""A stateless graph's inputs and outputs: their names, and the values of those that say where a pass's rows are.

A pass has a fixed number of rows, and its padding comes last.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import openvino as ov

from ovspec.graph.model import Model
from ovspec.graph.ops import Attention, Convolution, DeltaRule, Rope, Rotation
from ovspec.ir.nodes import FP16_LOWEST
from ovspec.vision.base import Wiring

# The host keeps two kinds of tensor between passes, each an input whose name starts with one of these.
PAST = "past."  # a layer's cached keys or values. Its output has those of the pass's rows
STATE = "state."  # a recurrent layer's. Its output is the state after the settled rows
OUTPUT_SUFFIX = ".new"

SETTLED = "settled"  # one for each row that the recurrent states take in, and zero for the rest


@dataclass(frozen=True)
class Sizes:
    rows: int
    context: int
    kept_type: ov.Type  # of the tensors that the host keeps


@dataclass(frozen=True)
class Placement:
    """Of a pass's rows, without its padding."""

    num_past: int  # the cached rows that they all come after
    positions: np.ndarray
    sees: np.ndarray  # for each, which of them it may attend to
    num_settled: int
    rope_positions: np.ndarray | None = None  # [row, axis], if an image has made them differ from the positions
    sees_in_images: np.ndarray | None = None  # the later rows that each may attend to, in the bidirectional layers


def mask_name(window: int | None) -> str:
    return f"mask.{window or 'all'}"


def history_name(taps: int) -> str:
    return f"history.{taps}"


def cos_sin(rotation: Rotation, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each [1, 1, row, size]. They are computed on the host, since FP16 could not hold the angles."""
    angles = np.tile(rotation.angles(positions), 2)[None, None]
    return np.cos(angles) * rotation.gain, np.sin(angles) * rotation.gain


class RowInputs:
    def __init__(self, model: Model, wiring: Wiring | None = None) -> None:
        self.wiring = wiring
        self._rotations = list(dict.fromkeys(op.rotation for op in model.ops_of(Rope)))
        self._windows = {op.window for op in model.ops_of(Attention)}
        self._taps = {op.taps for op in model.ops_of(Convolution)}
        self._has_delta_rule = bool(model.ops_of(DeltaRule))

    def cos_sin_names(self, rotation: Rotation) -> tuple[str, str]:
        index = self._rotations.index(rotation)
        return f"cos.{index}", f"sin.{index}"

    def values(self, placement: Placement, rows: int, context: int) -> Iterator[tuple[str, np.ndarray]]:
        wiring = self.wiring
        padding = (0, rows - len(placement.positions))
        for rotation in self._rotations:
            if wiring and wiring.rotation and placement.rope_positions is not None:
                tables = cos_sin(wiring.rotation, np.pad(placement.rope_positions, [padding, (0, 0)]))
            else:
                tables = cos_sin(rotation, np.pad(placement.positions, padding))
            yield from zip(self.cos_sin_names(rotation), tables, strict=True)
        for window in self._windows:
            ahead = placement.sees_in_images if wiring and wiring.is_bidirectional(window) else None
            sees = placement.sees if ahead is None else placement.sees | ahead
            yield mask_name(window), _mask(placement, sees, window, rows, context)[None, None]
        for taps in self._taps:  # which of the old state's rows and the pass's make the new state
            yield history_name(taps), placement.num_settled + np.arange(taps - 1)
        if self._has_delta_rule:
            yield SETTLED, (np.arange(rows) < placement.num_settled)[None, None, None]


def _mask(placement: Placement, sees: np.ndarray, window: int | None, rows: int, context: int) -> np.ndarray:
    """Over the whole cache and then the pass's rows. A row of padding sees itself alone."""
    count = len(placement.positions)
    oldest = placement.positions[:, None] - (window or context) + 1
    visible = np.zeros((rows, context + rows), bool)
    visible[:, context:] = np.eye(rows, dtype=bool)
    visible[:count, : placement.num_past] = np.arange(placement.num_past) >= oldest
    visible[:count, context : context + count] = sees & (placement.positions >= oldest)
    return np.where(visible, np.float32(0), FP16_LOWEST)
