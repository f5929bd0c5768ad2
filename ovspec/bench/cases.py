"""What can be raced, and ovspec's own entries. All are timed from outside, by when their tokens arrive."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from ovspec.pipelines.engine import EngineCore, TimeSplit
from ovspec.pipelines.results import Stats
from ovspec.speculation.policy import FixedLength

PLAIN = "plain"


@dataclass
class Timing:
    """One run of prompts that were all given at once. Times are seconds since then."""

    tokens: list[list[int]]
    arrivals: list[list[float]]  # of each token; empty where a peer does not stream a batch
    seconds: float
    stats: list[Stats] = field(default_factory=list)
    split: TimeSplit | None = None
    first_infer: float | None = None  # seconds inside OpenVINO or the kernels, up to the first token
    later_infer: float | None = None


class Case(Protocol):
    label: str

    def run(self, prompts: Sequence[list[int]], new_tokens: int, ignore_eos: bool) -> Timing: ...


class OvspecCase:
    _salts = itertools.count()

    def __init__(self, label: str, engine: EngineCore, policy: FixedLength | None = None) -> None:
        self.label, self.engine = label, engine
        self._policy = policy or engine._speculator.policy

    def run(self, prompts: Sequence[list[int]], new_tokens: int, ignore_eos: bool) -> Timing:
        engine = self.engine
        engine.clear_cache()
        engine._speculator.policy, engine._time = self._policy, TimeSplit()
        arrivals: list[list[float]] = [[] for _ in prompts]
        inferred, first_infer = sum(engine._infer_seconds()), None
        started = time.perf_counter()
        requests = [engine.add_request(p, max_new_tokens=new_tokens, ignore_eos=ignore_eos) for p in prompts]
        for request in requests:
            request._job.track.salt = next(self._salts)  # not even copies in one batch share their prefill
        while engine.has_pending_requests():
            engine.step()
            now = time.perf_counter() - started
            for request, times in zip(requests, arrivals, strict=True):
                times += [now] * len(request.take_chunks())
            if first_infer is None and arrivals[0]:
                first_infer = sum(engine._infer_seconds()) - inferred
        seconds = time.perf_counter() - started
        later_infer = sum(engine._infer_seconds()) - inferred - (first_infer or 0)
        stats = [request.result().stats for request in requests]
        tokens = [request._job.track.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]
        return Timing(tokens, arrivals, seconds, stats, replace(engine._time), first_infer, later_infer)

    def logit_gap(self, prompt: list[int], position: int, rival: int) -> float:
        """By how much this case's token at `position` beat `rival`."""
        gaps = []

        def watch(_tokens: Sequence[int], logits: np.ndarray) -> np.ndarray:
            gaps.append(float(logits.max() - logits[rival]))
            return logits

        self.engine.clear_cache()
        self.engine.add_request(prompt, max_new_tokens=position + 1, ignore_eos=True, logit_processors=[watch]).result()
        return gaps[-1]
