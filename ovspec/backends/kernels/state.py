"""What a model's recurrent layers keep for one sequence. native/abi.h explains it, at `Recurrence`."""

import ctypes
from collections.abc import Sequence

import numpy as np

from ovspec.backends.kernels import abi
from ovspec.backends.kernels.memory import aligned_zeros
from ovspec.backends.kernels.plan import StateLayer

# Enough for a draft model's catch-up and its tree. Rows that are never written take no memory.
LOG_ROWS = 96


class RecurrentState:
    def __init__(self, size: StateLayer, length: int = 0, start: np.ndarray | None = None) -> None:
        """`start` is a copy of `values` from when they had read `length` rows."""
        self.values = aligned_zeros((size.state,), np.float32)
        self.log = aligned_zeros((LOG_ROWS, size.log), np.float32)
        self.length = length  # the rows that `values` have read
        self.num_committed = length  # and those that they may read, since they will not be dropped
        if start is not None:
            self.values[:] = start

    def move_rows(self, rows: Sequence[int], start: int) -> None:
        for place, row in enumerate(rows, start):
            if row != place:
                self.log[place - self.length] = self.log[row - self.length]

    def struct(self, first_row: int, row_count: int, num_cached: int, settled: int) -> ctypes.Structure:
        addresses = self.values.ctypes.data, self.log.ctypes.data
        return abi.Recurrence(*addresses, self.log.shape[1], first_row, row_count, num_cached, self.length, settled)
