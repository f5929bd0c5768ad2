"""How often each kind of guess has lately been right."""

from collections.abc import Hashable


class HitRates:
    def __init__(self, memory: int, prior_weight: float) -> None:
        self._decay, self._prior_weight = 1 - 1 / memory, prior_weight
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def record(self, kind: Hashable, hit: float, weight: float = 1) -> None:
        hits, tries = self._counts.get(kind, (0.0, 0.0))
        decay = self._decay**weight
        self._counts[kind] = hits * decay + hit * weight, tries * decay + weight

    def rate(self, kind: Hashable, prior: float) -> float:
        hits, tries = self._counts.get(kind, (0.0, 0.0))
        return (hits + prior * self._prior_weight) / (tries + self._prior_weight)
