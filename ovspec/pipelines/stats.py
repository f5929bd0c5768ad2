"""How fast an answer came, and how many of its drafts were accepted."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ovspec.speculation.prediction import Prediction


@dataclass(frozen=True)
class Stats:
    target_passes: int  # without prefill
    drafted: int
    accepted: int
    tokens_per_pass: float
    ttft_ms: float
    decode_tokens_per_s: float
    cached_prompt_tokens: int
    tried_by_depth: tuple[int, ...]  # passes that had a draft after the accepted ones of lesser depth
    accepted_by_depth: tuple[int, ...]
    accepted_prediction_tokens: int = 0  # of the caller's prediction, those that the answer has used
    rejected_prediction_tokens: int = 0


class StatsRecorder:
    def __init__(self, prediction: Prediction | None) -> None:
        self._prediction = prediction
        self._added_at = self._first_at = self._last_at = time.perf_counter()
        self._num_cached: int | None = None
        self._num_tokens = self._num_passes = self._num_drafted = 0
        self._tried: list[int] = []
        self._accepted: list[int] = []

    def record_start(self, num_cached: int) -> None:
        if self._num_cached is None:  # and not again after a preemption
            self._num_cached = num_cached

    def record_pass(self, num_drafts: int, depth: int) -> None:
        self._last_at = time.perf_counter()
        if not self._num_tokens:
            self._first_at = self._last_at
            return
        self._num_passes += 1
        self._num_drafted += num_drafts
        while len(self._tried) < depth:
            self._tried.append(0)
            self._accepted.append(0)

    def record_token(self, depth: int, had_drafts: bool, from_draft: bool) -> None:
        self._num_tokens += 1
        if had_drafts:
            self._tried[depth] += 1
            self._accepted[depth] += from_draft

    def read(self) -> Stats:
        num_decoded = max(self._num_tokens - 1, 0)
        seconds = self._last_at - self._first_at
        num_used = self._prediction.num_accepted if self._prediction else 0
        return Stats(
            target_passes=self._num_passes,
            drafted=self._num_drafted,
            accepted=sum(self._accepted),
            tokens_per_pass=num_decoded / self._num_passes if self._num_passes else 1.0,
            ttft_ms=1000 * (self._first_at - self._added_at),
            decode_tokens_per_s=num_decoded / seconds if seconds else 0.0,
            cached_prompt_tokens=self._num_cached or 0,
            tried_by_depth=tuple(self._tried),
            accepted_by_depth=tuple(self._accepted),
            accepted_prediction_tokens=num_used,
            rejected_prediction_tokens=len(self._prediction.tokens) - num_used if self._prediction else 0,
        )


def pooled_tokens_per_pass(stats: Sequence[Stats]) -> float:
    passes = sum(s.target_passes for s in stats)
    return sum(s.tokens_per_pass * s.target_passes for s in stats) / passes if passes else 1.0


def pooled_acceptance(stats: Sequence[Stats]) -> list[float]:
    """By depth, as far as any draft was tried."""
    tried = map(sum, itertools.zip_longest(*(s.tried_by_depth for s in stats), fillvalue=0))
    accepted = map(sum, itertools.zip_longest(*(s.accepted_by_depth for s in stats), fillvalue=0))
    return [hits / count for hits, count in zip(accepted, tried, strict=True) if count]
