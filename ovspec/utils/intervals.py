"""95% intervals, by the jackknife and Student's t. Resampling would give far too narrow ones for a few samples."""

from collections.abc import Callable

import numpy as np

_FEWEST_SAMPLES = 3
# Student's t at 97.5%, by degrees of freedom.
_T_QUANTILES = {2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 15: 2.13, 30: 2.04, 120: 1.98}


def interval(sums: np.ndarray, figure: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float] | None:
    """`sums` has a row for each sample. `figure` gives a number for each row of totals. None with too few samples."""
    count = len(sums)
    if count < _FEWEST_SAMPLES:
        return None
    error = figure(sums.sum(0) - sums).std() * np.sqrt(count - 1)
    margin = error * np.interp(count - 1, list(_T_QUANTILES), list(_T_QUANTILES.values()))
    middle = figure(sums.sum(0, keepdims=True))[0]
    return float(middle - margin), float(middle + margin)
