"""What a pass costs on this device: measured once, then corrected by every step."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovspec.backends.runner import Feed, Runner, Slot

_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 32, 64)
_LONG_ROWS = (1, 2, 4, 8, 9, 16)
_SHORT_CONTEXT, _LONG_CONTEXT = 16, 768
_ROUNDS, _SECONDS = 5, 2.0  # at most so many rounds, and no new round after so long
_TABLE_ROWS = 1024
_FEW_ROWS = 16
_LONGEST_PASS = 3600  # seconds


@dataclass(frozen=True)
class Calibration:
    """Seconds. The lists go with `rows` and `long_rows`."""

    rows: Sequence[int]
    passes: Sequence[float]
    long_rows: Sequence[int]
    attention: Sequence[float]  # more, for each token of context
    change: float  # more, when the row count differs from the last call's

    def __post_init__(self) -> None:
        """It may come from a damaged file."""
        for counts, seconds in ((self.rows, self.passes), (self.long_rows, self.attention)):
            is_table = len(counts) == len(seconds) > 0 and list(counts) == sorted(set(counts))
            if not (is_table and counts[0] == 1 and counts[-1] <= _TABLE_ROWS):
                raise ValueError("The row counts do not make a table.")
        in_range = all(0 <= value < _LONGEST_PASS for value in (*self.passes, *self.attention, self.change))
        if not (in_range and min(self.passes) > 0):
            raise ValueError("A time is out of range.")


def calibrate(runner: Runner, max_context: int) -> Calibration:
    """Row counts take turns, so that a busy spell falls on them all alike."""
    room = min(max_context, runner.capacity)
    most = min(room // 2, _ROWS[-1] if runner.max_sequences > 1 else runner.max_scored_rows)
    rows = [count for count in _ROWS if count <= max(most, 1)]
    long_rows = [count for count in _LONG_ROWS if count <= max(most, 1)]
    near, far = min(_SHORT_CONTEXT, room // 2), min(_LONG_CONTEXT, room - long_rows[-1])
    slot = runner.open([])
    assert slot is not None
    try:
        passes, changes = _time_rows(runner, slot, near, rows)
        long_passes, _ = _time_rows(runner, slot, far, long_rows)
    finally:
        runner.keep(slot, 0)
        runner.release(slot)
        runner.forget()
    extra = [max(long - passes[rows.index(count)], 0) for count, long in zip(long_rows, long_passes, strict=True)]
    attention = np.maximum.accumulate(extra) / max(far - near, 1)
    change = max(statistics.median(changes[:8]), 0)
    if runner.takes_any_width:  # then a wider pass that seemed quicker was noise, and would invite padding
        passes, change = np.minimum.accumulate(passes[::-1])[::-1].tolist(), 0.0
    return Calibration(rows, passes, long_rows, attention.tolist(), change)


def _time_rows(runner: Runner, slot: Slot, context: int, rows: Sequence[int]) -> tuple[list[float], list[float]]:
    def timed(count: int) -> float:
        runner.reserve(slot, context + count)
        started = time.perf_counter()
        runner.run([Feed(slot, range(count), min(count, 64))])
        elapsed = time.perf_counter() - started
        runner.keep(slot, context)
        return elapsed

    runner.reserve(slot, context)
    if context > slot.length:
        runner.fill(slot, context)
    rounds: list[list[tuple[float, float]]] = []
    started = time.perf_counter()
    while len(rounds) < 2 or (len(rounds) < _ROUNDS and time.perf_counter() - started < _SECONDS):
        rounds.append([(timed(count), timed(count)) for count in rows])
    changed, steady = _typical(np.array(rounds)).T
    return np.minimum(steady, changed).tolist(), (changed - steady).tolist()


def _typical(rounds: np.ndarray) -> np.ndarray:
    """Each figure's median, once every round has been brought to the pace of the quickest."""
    steady = rounds[..., 1:]
    paces = np.median(steady / np.median(steady, 0), 1, keepdims=True)
    scaled = np.sort(rounds * paces.min() / paces, 0)
    return scaled[(len(rounds) - 1) // 2]  # of two, the lower: a first call also builds its kernels


class Costs:
    """Times in the calibration's units. `drift` converts them to seconds now, as clocks and load move."""

    def __init__(self, calibration: Calibration, *, pads_freely: bool) -> None:
        self.change, self.pads_freely = calibration.change, pads_freely
        self.drift = 1.0
        self._passes = _by_row_count(calibration.rows, calibration.passes)
        self._attention = _by_row_count(calibration.long_rows, calibration.attention)

    def of_rows(self, rows: int) -> float:
        return self._passes[min(rows, _TABLE_ROWS)]

    def of_attention(self, rows: int, context: int) -> float:
        return self._attention[min(rows, _TABLE_ROWS)] * context

    def observe(self, rows: int, expected: float, seconds: float) -> None:
        """The machine's speed moves fast, and takes most of an error; one row count's share moves slowly."""
        error = min(max(seconds / (expected * self.drift), 0.5), 1.5)
        self.drift *= error**0.3
        self._passes[min(rows, _TABLE_ROWS)] *= error**0.02


class DraftCosts:
    """What the draft model costs, in the units of `Costs`: guessed from the target's, then timed as it runs."""

    def __init__(self, target: Costs) -> None:
        self.step = target.of_rows(1) / 12
        self._row = target.of_rows(512) / 512 / 12

    def of_backlog(self, rows: int) -> float:
        """Of reading text that it has not seen, before it can draft. A step's usual few rows are part of `step`."""
        return self._row * rows if rows > _FEW_ROWS else 0.0

    def observe(self, steps: int, backlog: int, seconds: float) -> None:
        if backlog > 4 * _FEW_ROWS:
            self._row += 0.5 * (max(seconds - steps * self.step, 0) / backlog - self._row)
        else:
            self.step += 0.1 * (min(seconds / steps, 2 * self.step) - self.step)


def _by_row_count(rows: Sequence[int], seconds: Sequence[float]) -> list[float]:
    counts = np.arange(_TABLE_ROWS + 1)
    middle = len(rows) * 2 // 3 - 1
    slope = max(seconds[-1] - seconds[middle], 0) / max(rows[-1] - rows[middle], 1)
    return (np.interp(counts, rows, seconds) + slope * np.maximum(counts - rows[-1], 0)).tolist()
