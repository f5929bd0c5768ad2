"""Acceptance on known greedy text, counted as the engine would count it."""

from collections.abc import Sequence
from dataclasses import dataclass

POOR_TOKENS_PER_PASS = 1.15  # with three drafts; below this a draft gains nothing


@dataclass(frozen=True)
class Acceptance:
    by_depth: list[float]  # of the drafts whose predecessors were all accepted
    tokens_per_pass: float


class Tally:
    def __init__(self, depth: int) -> None:
        self._tried, self._accepted, self._passes = [0] * depth, [0] * depth, 0

    def walk(self, drafts: Sequence[Sequence[int]], tokens: Sequence[int], answer_start: int) -> None:
        """`drafts[s][j]` is the head's step s from row j. Each pass starts where the last one's drafts failed."""
        known = answer_start + 1
        while known < len(tokens):
            self._passes, row = self._passes + 1, known - 2
            for step in range(min(len(self._tried), len(tokens) - known)):
                self._tried[step] += 1
                if drafts[step][row] != tokens[known]:
                    break
                self._accepted[step] += 1
                known += 1
            known += 1

    def result(self) -> Acceptance:
        by_depth = [hits / max(count, 1) for hits, count in zip(self._accepted, self._tried, strict=True)]
        return Acceptance(by_depth, 1 + sum(self._accepted) / max(self._passes, 1))
