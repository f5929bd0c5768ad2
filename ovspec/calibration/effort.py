"""How much text a fit reads, and how long it will take."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ovspec.graph.model import Model
from ovspec.graph.ops import Experts
from ovspec.graph.weights import Weight
from ovspec.utils import progress

_MOST_TOKENS = 8704
_TOKENS_PER_INPUT = 6  # of the widest matrix. More would add little
_FEWEST_TOKENS = 2048  # for a large model on the fly
_MOST_WORK = 2e13  # weights times tokens, on the fly

# Float operations for each weight, as timed on whole fits.
_FLOPS_PER_TOKEN = 6.5  # to write the text, run the layers forwards and backwards, and sum the Hessians
_FLOPS_PER_INPUT = 2  # to pass each error on to the rest of its row
_FLOPS_TO_ROUND = 4000  # the time that the search for scales and the rounding take

_TIMED_SIZE = 1024
_TIMED_PRODUCTS = 5
_SECONDS_BETWEEN_LINES = 60


@dataclass(frozen=True)
class FitSettings:
    mixes_widths: bool  # whether matrices get compact grids of four, five and six bits, up to Q4_K_M's size
    is_bounded: bool  # on the fly, where somebody is waiting for an answer

    def for_size(self, weights: int) -> "FitSettings":
        """The bound does not touch a small model, whose fit is then the same on the fly as when it is asked for."""
        return replace(self, is_bounded=self.is_bounded and weights * _MOST_TOKENS > _MOST_WORK)

    def tokens(self, widest_input: int, weights: int) -> int:
        bound = max(int(_MOST_WORK / weights), _FEWEST_TOKENS) if self.is_bounded else _MOST_TOKENS
        return min(_MOST_TOKENS, _TOKENS_PER_INPUT * widest_input, bound)


def estimate_seconds(model: Model, weights: Collection[Weight], tokens: int) -> float:
    """From the speed of a matrix product on this machine."""
    shares = {weight: op.routing.top_k / op.count for op in model.ops_of(Experts) for weight in op.weights}
    flops = 0.0
    for weight in weights:
        own_tokens = tokens * shares.get(weight, 1)
        flops += weight.size * (_FLOPS_PER_TOKEN * own_tokens + _FLOPS_PER_INPUT * weight.shape[1] + _FLOPS_TO_ROUND)

    square = np.ones((_TIMED_SIZE, _TIMED_SIZE), np.float32)
    quickest = math.inf
    for _ in range(_TIMED_PRODUCTS):
        started = time.perf_counter()
        square @ square
        quickest = min(quickest, time.perf_counter() - started)
    return flops / (2 * _TIMED_SIZE**3) * quickest


def about(seconds: float) -> str:
    minutes = round(seconds / 60)
    return f"about {minutes} minutes" if minutes > 1 else "a minute or so"


class LayerClock:
    """Moves the stage's bar, and now and then says how long is left."""

    def __init__(self, done: int, total: int) -> None:
        self._done_at_start = done
        self._total = total
        self._started = self._last_line = time.monotonic()

    def finished(self, done: int) -> None:
        progress.report(done / self._total)
        now = time.monotonic()
        if now - self._last_line > _SECONDS_BETWEEN_LINES and self._done_at_start < done < self._total:
            left = (now - self._started) / (done - self._done_at_start) * (self._total - done)
            progress.log.info("Fitted %d of %d layers, with %s left.", done, self._total, about(left))
            self._last_line = now
