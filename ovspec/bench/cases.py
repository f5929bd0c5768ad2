"""What a benchmark compares, and ovspec's own cases. All are timed from outside, by when their tokens arrive."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from ovspec.pipelines.engine import EngineCore, TimeSplit
from ovspec.pipelines.stats import Stats
from ovspec.speculation.budget import FixedBudget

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
    def __init__(self, label: str, engine: EngineCore, budget: FixedBudget | None = None) -> None:
        """Cases that differ only in their `budget` share an engine."""
        self.label = label
        self.engine = engine
        self._budget = budget or engine.speculator.budget

    def run(self, prompts: Sequence[list[int]], new_tokens: int, ignore_eos: bool) -> Timing:
        engine = self.engine
        engine.clear_prefix_cache()
        engine.speculator.budget = self._budget
        engine.time_split = TimeSplit()
        arrivals: list[list[float]] = [[] for _ in prompts]
        inferred_before = sum(engine.infer_seconds())
        first_infer = None
        started = time.perf_counter()
        sequences = [  # salted, so that not even copies in one batch share their prefill
            engine.add(prompt, max_new_tokens=new_tokens, ignore_eos=ignore_eos, cache_salt=str(index))
            for index, prompt in enumerate(prompts)
        ]
        while engine.has_work:
            engine.step()
            now = time.perf_counter() - started
            for sequence, times in zip(sequences, arrivals, strict=True):
                times += [now] * len(sequence.take_chunks())
            if first_infer is None and arrivals[0]:
                first_infer = sum(engine.infer_seconds()) - inferred_before
        seconds = time.perf_counter() - started
        later_infer = sum(engine.infer_seconds()) - inferred_before - (first_infer or 0)
        stats = [engine.result(sequence).stats for sequence in sequences]
        tokens = [sequence.tokens[sequence.prompt_length :] for sequence in sequences]
        return Timing(tokens, arrivals, seconds, stats, replace(engine.time_split), first_infer, later_infer)

    def logit_gap(self, prompt: list[int], position: int, rival: int) -> float:
        """By how much this case's token at `position` beat `rival`."""
        gaps = []

        def watch(_tokens: Sequence[int], logits: np.ndarray) -> np.ndarray:
            gaps.append(float(logits.max() - logits[rival]))
            return logits

        engine = self.engine
        engine.clear_prefix_cache()
        engine.result(engine.add(prompt, max_new_tokens=position + 1, ignore_eos=True, logit_processors=[watch]))
        return gaps[-1]
