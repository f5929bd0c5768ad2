"""Learns two factors on a cost table from the passes that run: one on every pass, and one on what drafts add."""

import math

# Standard deviations, of logarithms.
_TIMING_NOISE = 0.08
_DRIFT_AT_FIRST = 0.3
_DRIFT_EACH_STEP = 0.03  # clocks and load move quickly
_SLOPE_AT_FIRST = 0.5
_SLOPE_EACH_STEP = 0.006

_LARGEST_ERROR = 0.5  # beyond it a pass was interrupted, and says little
_OPTIMISM = 0.1
_SLOPE_LIMIT = 32  # as a factor, either way


class Correction:
    """A Kalman filter. Passes of different widths tell the two factors apart, and it knows when they have not."""

    def __init__(self) -> None:
        self.drift = 1.0
        self.slope = 1.0
        self._drift_variance = _DRIFT_AT_FIRST**2
        self._slope_variance = _SLOPE_AT_FIRST**2
        self._covariance = 0.0

    def observe(self, ratio: float, share: float) -> None:
        """A pass took `ratio` times as long as expected, and its drafts were expected to take `share` of it."""
        self._drift_variance += _DRIFT_EACH_STEP**2
        self._slope_variance = min(self._slope_variance + _SLOPE_EACH_STEP**2, _SLOPE_AT_FIRST**2)
        # How each factor varies with the error, and how much the error varies.
        of_drift = self._drift_variance + share * self._covariance
        of_slope = self._covariance + share * self._slope_variance
        total = of_drift + share * of_slope + _TIMING_NOISE**2

        error = math.log(ratio)
        clipped = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        self.drift *= math.exp(clipped * of_drift / total)
        self._scale_slope(clipped * of_slope / total)
        if clipped == error:
            self._drift_variance -= of_drift * of_drift / total
            self._slope_variance -= of_slope * of_slope / total
            self._covariance -= of_drift * of_slope / total

    def doubt(self) -> None:
        """Rows that look too dear are never tried, and so never corrected. While unsure, make them look cheaper."""
        self._scale_slope(-_OPTIMISM * self._slope_variance)

    def _scale_slope(self, logarithm: float) -> None:
        self.slope = min(max(self.slope * math.exp(logarithm), 1 / _SLOPE_LIMIT), _SLOPE_LIMIT)
