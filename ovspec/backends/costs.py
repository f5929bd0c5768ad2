"""What a pass costs on this device now: the measured table, corrected by every step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ovspec.backends.calibration import Calibration
from ovspec.backends.correction import Correction

_TABLE_ROWS = 1024
_STALE_DRIFT = 0.7
_STALE_STEPS = 16


class Load(NamedTuple):
    """A pass before its drafts."""

    num_sequences: int
    num_rows: int
    context: int  # of all its sequences together


class Costs:
    def __init__(self, calibration: Calibration, on_stale: Callable[[], None] = lambda: None) -> None:
        """`on_stale` is called once the table turns out to have been measured on a busy machine."""
        self.change = calibration.change
        self._calibration = calibration
        self._table = _by_row_count(calibration.rows, calibration.passes)
        self._on_stale = on_stale
        self.correction = Correction()
        self._fast_steps = 0
        self._last_rows = 0

    def plain_seconds(self, load: Load) -> float:
        attention = self._calibration.attention * load.context
        return self.correction.drift * (self._table[min(load.num_rows, _TABLE_ROWS)] + attention)

    def draft_seconds(self, load: Load, most: int) -> list[float]:
        """What each number of drafts adds, from none to `most`, as far as the table reaches."""
        passes = self._table[min(load.num_rows, _TABLE_ROWS) : load.num_rows + most + 1]
        attention = self._calibration.row_attention * load.context / load.num_sequences
        scale = self.correction.drift * self.correction.slope
        return [scale * (seconds - passes[0] + count * attention) for count, seconds in enumerate(passes)]

    def prompt_row_seconds(self) -> float:
        return self.correction.drift * self._table[_TABLE_ROWS] / _TABLE_ROWS

    def observe(self, load: Load, count: int, seconds: float) -> None:
        """A pass with `count` more rows than `load` took this long."""
        is_steady = load.num_rows + count == self._last_rows
        self._last_rows = load.num_rows + count
        if count < 0 or load.num_rows > load.num_sequences or (self.change and not is_steady):
            return  # prompts, or a change of shape, would blur it
        plain = self.plain_seconds(load)
        expected = plain + max(self.draft_seconds(load, count)[-1], 0)
        self.correction.observe(seconds / expected, share=1 - plain / expected)
        is_fast = load.num_sequences == 1 and self.correction.drift < _STALE_DRIFT
        self._fast_steps = self._fast_steps + 1 if is_fast else 0
        if self._fast_steps == _STALE_STEPS:
            self._on_stale()


def _by_row_count(rows: list[int], seconds: list[float]) -> list[float]:
    """Beyond the measured rows, it goes on at the slope of their last third."""
    counts = np.arange(_TABLE_ROWS + 1)
    start = len(rows) * 2 // 3 - 1
    slope = max(seconds[-1] - seconds[start], 0) / max(rows[-1] - rows[start], 1)
    return (np.interp(counts, rows, seconds) + slope * np.maximum(counts - rows[-1], 0)).tolist()
