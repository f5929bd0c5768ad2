"""What a pass of the target costs on this device now: the measured profile, corrected by every step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ovspec.speculation.profiling import PassProfile

_TABLE_ROWS = 1024
# A profile was measured on a busy machine if this many steps in a row take less than this share of its time.
_STALE_STEPS = 16
_STALE_SCALE = 0.7

# Standard deviations, of logarithms.
_TIMING_NOISE = 0.08
_PASS_SCALE_AT_FIRST = 0.3
_PASS_SCALE_EACH_STEP = 0.03  # clocks and load move quickly
_DRAFT_SCALE_AT_FIRST = 0.5
_DRAFT_SCALE_EACH_STEP = 0.006

_LARGEST_ERROR = 0.5  # of a logarithm. Beyond it a pass was interrupted, and says little
_DRAFT_SCALE_LIMIT = 32  # as a factor, either way
_OPTIMISM = 0.1


class BatchShape(NamedTuple):
    """A pass before its drafts."""

    num_sequences: int
    num_rows: int
    context: int  # of all its sequences together


class StepCosts(NamedTuple):
    """What a drafter weighs its work against in this step."""

    token_seconds: float  # the time that one more accepted token saves
    min_probability: float  # at which a draft just pays for its row
    pass_seconds: float  # a pass of the target without drafts
    prefill_row_seconds: float  # one row of a prompt, for the target
    is_fixed: bool = False  # the user chose the number of drafts, so nothing is weighed


class CostModel:
    def __init__(self, profile: PassProfile, on_stale: Callable[[], None] = lambda: None) -> None:
        """`on_stale` is called once the profile turns out to have been measured on a busy machine."""
        self.reshape_seconds = profile.reshape
        self._profile = profile
        self._seconds_by_rows = _interpolate(profile.rows, profile.passes)
        self._on_stale = on_stale
        self._correction = _Correction()
        self._num_fast_steps = 0
        self._last_num_rows = 0

    def plain_seconds(self, shape: BatchShape) -> float:
        """A pass with no drafts."""
        rows = self._seconds_by_rows[min(shape.num_rows, _TABLE_ROWS)]
        attention = self._profile.attention * shape.context
        return self._correction.pass_scale * (rows + attention)

    def extra_seconds(self, shape: BatchShape, max_drafts: int) -> list[float]:
        """What each number of drafts adds to that, from none to `max_drafts`, as far as the table reaches."""
        passes = self._seconds_by_rows[min(shape.num_rows, _TABLE_ROWS) : shape.num_rows + max_drafts + 1]
        attention = self._profile.row_attention * shape.context / shape.num_sequences
        scale = self._correction.pass_scale * self._correction.draft_scale
        return [scale * (seconds - passes[0] + count * attention) for count, seconds in enumerate(passes)]

    def prefill_row_seconds(self) -> float:
        return self._correction.pass_scale * self._seconds_by_rows[_TABLE_ROWS] / _TABLE_ROWS

    def observe(self, shape: BatchShape, num_drafts: int, seconds: float) -> None:
        """A pass with `num_drafts` more rows than `shape`, padding included, took this long."""
        num_rows = shape.num_rows + num_drafts
        was_reshaped = self.reshape_seconds and num_rows != self._last_num_rows
        self._last_num_rows = num_rows
        has_prefill = shape.num_rows > shape.num_sequences
        if num_drafts < 0 or has_prefill or was_reshaped:
            return  # its time says little about the drafts'
        plain = self.plain_seconds(shape)
        expected = plain + max(self.extra_seconds(shape, num_drafts)[-1], 0)
        self._correction.observe(seconds / expected, draft_share=1 - plain / expected)

        is_fast = shape.num_sequences == 1 and self._correction.pass_scale < _STALE_SCALE
        self._num_fast_steps = self._num_fast_steps + 1 if is_fast else 0
        if self._num_fast_steps == _STALE_STEPS:
            self._on_stale()

    def explore(self) -> None:
        """Drafts that seem too costly are never tried, and so never timed. While unsure, make them seem cheaper."""
        self._correction.scale_drafts(-_OPTIMISM * self._correction.draft_variance)


class _Correction:
    """A Kalman filter over two factors on the profile: one on every pass, and one more on what drafts add.

    Passes of different widths tell the two apart, and the variances say when they have not.
    """

    def __init__(self) -> None:
        self.pass_scale = 1.0
        self.draft_scale = 1.0
        self.pass_variance = _PASS_SCALE_AT_FIRST**2
        self.draft_variance = _DRAFT_SCALE_AT_FIRST**2
        self.covariance = 0.0

    def observe(self, ratio: float, draft_share: float) -> None:
        """A pass took `ratio` times as long as expected, and its drafts were expected to take this share of it."""
        self.pass_variance += _PASS_SCALE_EACH_STEP**2
        self.draft_variance = min(self.draft_variance + _DRAFT_SCALE_EACH_STEP**2, _DRAFT_SCALE_AT_FIRST**2)
        # The covariance of each factor with the error.
        with_pass = self.pass_variance + draft_share * self.covariance
        with_draft = self.covariance + draft_share * self.draft_variance
        error_variance = with_pass + draft_share * with_draft + _TIMING_NOISE**2

        error = math.log(ratio)
        clipped = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        self.pass_scale *= math.exp(clipped * with_pass / error_variance)
        self.scale_drafts(clipped * with_draft / error_variance)
        if clipped == error:
            self.pass_variance -= with_pass * with_pass / error_variance
            self.draft_variance -= with_draft * with_draft / error_variance
            self.covariance -= with_pass * with_draft / error_variance

    def scale_drafts(self, logarithm: float) -> None:
        scale = self.draft_scale * math.exp(logarithm)
        self.draft_scale = min(max(scale, 1 / _DRAFT_SCALE_LIMIT), _DRAFT_SCALE_LIMIT)


def _interpolate(rows: list[int], seconds: list[float]) -> list[float]:
    """For every row count. Beyond the measured ones, it goes on at the slope of their last third."""
    counts = np.arange(_TABLE_ROWS + 1)
    start = len(rows) * 2 // 3 - 1
    slope = max(seconds[-1] - seconds[start], 0) / max(rows[-1] - rows[start], 1)
    return (np.interp(counts, rows, seconds) + slope * np.maximum(counts - rows[-1], 0)).tolist()
