"""Times a runner's passes by their rows and context, once for each model and device."""

import contextlib
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from ovspec.backends.runner import Runner, SequenceCache, SequenceInput
from ovspec.utils import progress
from ovspec.utils.files import write_json

_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 32, 64)
_LONG_CONTEXT_ROWS = (1, 2, 4, 8, 16)
_SHORT_CONTEXT = 16
_LONG_CONTEXT = 768
_FEWEST_ROUNDS = 2
_MOST_ROUNDS = 5
_MOST_SECONDS = 2.0  # after which no further round starts
_USUAL_WIDTHS = 8  # the row counts over which the cost of a change is averaged
_LONGEST_PASS = 3600  # seconds

_Seconds = Annotated[float, Field(ge=0, lt=_LONGEST_PASS)]


class PassProfile(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    rows: list[Annotated[int, Field(le=_ROWS[-1])]]
    passes: list[Annotated[_Seconds, Field(gt=0)]]  # with those rows, at a short context
    attention: _Seconds  # more, for each token of a sequence's context
    row_attention: _Seconds  # more again, for each of its rows after the first
    reshape: _Seconds  # more, when the row count differs from the last pass's

    @model_validator(mode="after")
    def _check_table(self) -> "PassProfile":
        if not (len(self.rows) == len(self.passes) and self.rows[:1] == [1] and self.rows == sorted(set(self.rows))):
            raise ValueError("The row counts do not make a table.")
        return self


def read_or_measure(file: Path, runner: Runner, max_context: int) -> PassProfile:
    with contextlib.suppress(OSError, ValueError):  # a missing or damaged one is measured again
        return PassProfile.model_validate_json(file.read_bytes())
    with progress.stage("Timing this device, once, to choose the number of drafts"):
        profile = measure(runner, max_context)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, profile.model_dump())
    return profile


def measure(runner: Runner, max_context: int) -> PassProfile:
    room = min(max_context, runner.capacity)
    most = _ROWS[-1] if runner.max_sequences > 1 else runner.max_scored_rows
    most = 1 if runner.has_static_rows else max(min(room // 2, most), 1)
    rows = [count for count in _ROWS if count <= most]
    long_rows = [count for count in _LONG_CONTEXT_ROWS if count <= most]
    near = min(_SHORT_CONTEXT, room // 2)
    far = near if runner.has_static_rows else min(_LONG_CONTEXT, room - long_rows[-1])
    cache = runner.open([], prompt_length=near)
    assert cache is not None
    try:
        passes, reshapes = _time_rows(runner, cache, near, rows)
        long_passes, _ = _time_rows(runner, cache, far, long_rows)
    finally:
        runner.rewind(cache, 0)
        runner.release(cache)
        runner.clear_prefix_cache()
    attention = (long_passes - passes[[rows.index(count) for count in long_rows]]) / max(far - near, 1)
    slope, intercept = np.polyfit(np.array(long_rows) - 1, attention, 1) if len(long_rows) > 1 else (0, 0)
    reshape = statistics.median(reshapes[:_USUAL_WIDTHS])
    if runner.takes_any_width:  # then a wider pass that seemed quicker was noise
        passes = np.minimum.accumulate(passes[::-1])[::-1]
        reshape = 0
    return PassProfile(
        rows=rows,
        passes=passes.tolist(),
        attention=max(intercept, 0),
        row_attention=max(slope, 0),
        reshape=max(reshape, 0),
    )


def _time_rows(
    runner: Runner, cache: SequenceCache, context: int, rows: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Each row count's pass, and what changing to it adds. They take turns, so that a busy spell falls on all alike."""

    def timed(count: int) -> float:
        runner.reserve(cache, context + count)
        started = time.perf_counter()
        runner.forward([SequenceInput(cache, list(range(count)), count)])
        elapsed = time.perf_counter() - started
        runner.rewind(cache, context)
        return elapsed

    def changed_and_repeated(count: int) -> tuple[float, float]:
        changed = timed(count)
        return changed, changed if runner.takes_any_width else timed(count)

    runner.reserve(cache, context)
    if context > cache.length:
        runner.fill(cache, context)
    rounds: list[list[tuple[float, float]]] = []
    deadline = time.perf_counter() + _MOST_SECONDS
    while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < deadline else _FEWEST_ROUNDS):
        rounds.append([changed_and_repeated(count) for count in rows])
    reshaped, steady = typical(np.array(rounds)).T
    return np.minimum(steady, reshaped), reshaped - steady


def typical(rounds: np.ndarray) -> np.ndarray:
    """Each figure's median, once every round has been brought to the pace of the quickest."""
    steady = rounds[..., 1:]
    paces = np.median(steady / np.median(steady, 0), 1, keepdims=True)
    scaled = np.sort(rounds * paces.min() / paces, 0)
    return scaled[(len(rounds) - 1) // 2]  # of two, the lower: a first call also builds its kernels
