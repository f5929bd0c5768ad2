"""From paired runs to the figures that say whether speculation pays."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovspec.bench.benchmark import Difference, Run
from ovspec.bench.cases import PLAIN
from ovspec.pipelines.stats import Stats, pooled_acceptance, pooled_tokens_per_pass
from ovspec.utils.intervals import interval

Pairs = Sequence[tuple[Run, Run]]

_NOISE = 0.02  # a difference that is not worth a change of setting
_EVEN = 0.05  # the widest range, either way, that counts as no difference


@dataclass(frozen=True)
class Summary:
    setting: str
    concurrency: int
    runs: int
    tokens_per_s: float  # decode speed for one request; for several, all their tokens over the whole time
    speed_up: float
    speed_up_interval: tuple[float, float] | None  # 95%, or None with too few pairs to tell
    speed_up_by_category: dict[str, float]
    tokens_per_pass: float | None
    tokens_per_pass_by_category: dict[str, float]
    acceptance_by_depth: list[float]  # of the drafts at that depth whose predecessors were accepted
    time_split: dict[str, float]
    first_token_ms: dict[str, float]
    inter_token_ms: dict[str, float]
    identical_runs: int
    first_difference: Difference | None

    @property
    def is_peer(self) -> bool:
        return self.tokens_per_pass is None

    @property
    def verdict(self) -> str:
        if self.speed_up_interval is None:
            return "unsure"
        low, high = self.speed_up_interval
        if low > 1 and self.speed_up > 1 + _NOISE:
            return "gain"
        if high < 1 and self.speed_up < 1 - _NOISE:
            return "loss"
        return "even" if 1 - _EVEN < low <= high < 1 + _EVEN else "unsure"


def measured(runs: Sequence[Run]) -> list[Run]:
    """Without the warm-up iteration, unless that is all there is."""
    return [run for run in runs if run.iteration > 0] or list(runs)


def summarise(runs: Sequence[Run], baseline: str = PLAIN) -> list[Summary]:
    plain = {(run.iteration, run.batch): run for run in runs if run.label == baseline}
    pairs = defaultdict(list)
    for run in measured(runs):
        pairs[len(run.prompts), run.label].append((run, plain[run.iteration, run.batch]))
    return [_summary(label, size, paired) for (size, label), paired in pairs.items()]


def recommend(summaries: Sequence[Summary]) -> dict[int, Summary | None]:
    """For each concurrency: our fastest setting, or `auto` if it is nearly as fast. None if the runs cannot tell."""
    chosen: dict[int, Summary | None] = {}
    for size, group in itertools.groupby(summaries, lambda summary: summary.concurrency):
        plain, *others = sorted((s for s in group if not s.is_peer), key=lambda s: s.setting != PLAIN)
        if gains := [s for s in others if s.verdict == "gain"]:
            chosen[size] = max(gains, key=lambda s: s.speed_up * (1 + _NOISE * (s.setting == "auto")))
        else:
            chosen[size] = None if any(s.verdict == "unsure" for s in others) else plain
    return chosen


def work(run: Run) -> tuple[float, float]:
    """Tokens, and the seconds that they took."""
    timing = run.timing
    if len(run.prompts) == 1 and len(times := timing.arrivals[0]) > 1:
        return len(times) - 1, times[-1] - times[0]
    return (0, 0) if len(run.prompts) == 1 else (sum(map(len, timing.tokens)), timing.seconds)


def _ratio(totals: np.ndarray) -> np.ndarray:
    tokens, seconds, plain_tokens, plain_seconds = totals.T
    return np.divide(
        tokens * plain_seconds, seconds * plain_tokens, out=np.ones_like(tokens), where=seconds * plain_tokens > 0
    )


def _totals(pairs: Pairs) -> np.ndarray:
    return np.array([[*work(run), *work(plain)] for run, plain in pairs], float)


def _interval(totals: np.ndarray) -> tuple[float, float] | None:
    logarithms = interval(totals[(totals > 0).all(1)], lambda sums: np.log(_ratio(sums)))
    return logarithms and (math.exp(logarithms[0]), math.exp(logarithms[1]))


def _stats(pairs: Pairs) -> list[Stats]:
    return [stats for run, _ in pairs for stats in run.timing.stats]


def _summary(label: str, size: int, pairs: Pairs) -> Summary:
    runs, totals = [run for run, _ in pairs], _totals(pairs)
    by_category = defaultdict(list)
    for pair in pairs:
        if len(categories := {prompt.category for prompt in pair[0].prompts}) == 1 and None not in categories:
            by_category[str(categories.pop())].append(pair)
    is_ours = bool(runs[0].timing.stats)
    arrivals = [times for run in runs for times in run.timing.arrivals if times]
    return Summary(
        setting=label,
        concurrency=size,
        runs=len(runs),
        tokens_per_s=float(totals[:, 0].sum() / max(totals[:, 1].sum(), 1e-9)),
        speed_up=float(_ratio(totals.sum(0, keepdims=True))[0]),
        speed_up_interval=_interval(totals),
        speed_up_by_category={
            name: float(_ratio(_totals(p).sum(0, keepdims=True))[0]) for name, p in by_category.items()
        },
        tokens_per_pass=pooled_tokens_per_pass(_stats(pairs)) if is_ours else None,
        tokens_per_pass_by_category={n: pooled_tokens_per_pass(_stats(p)) for n, p in by_category.items() if is_ours},
        acceptance_by_depth=pooled_acceptance(_stats(pairs)),
        time_split=_time_split(runs),
        first_token_ms=_percentiles([times[0] for times in arrivals]),
        inter_token_ms=_percentiles([gap for times in arrivals for gap in np.diff(times)]),
        identical_runs=sum(run.timing.tokens == plain.timing.tokens for run, plain in pairs),
        first_difference=next((run.difference for run in runs if run.difference), None),
    )


def _time_split(runs: Sequence[Run]) -> dict[str, float]:
    splits = [run.timing.split for run in runs if run.timing.split]
    if not (total := sum(split.total for split in splits)):
        return {}
    draft, verify = sum(split.draft for split in splits) / total, sum(split.verify for split in splits) / total
    return {"draft": draft, "verify": verify, "host": 1 - draft - verify}


def _percentiles(seconds: Sequence[float]) -> dict[str, float]:
    if not seconds:
        return {}
    shares = {f"p{share}": 1000 * float(np.percentile(seconds, share)) for share in (50, 90, 99)}
    return {"mean": 1000 * float(np.mean(seconds))} | shares
