"""How often each kind of guess has lately been right."""

from collections.abc import Hashable


class HitRates:
    """Weighted means that forget. Each starts at its caller's prior, which counts as `prior_weight` guesses."""

    def __init__(self, memory: int, prior_weight: float) -> None:
        self._decay = 1 - 1 / memory
        self._prior_weight = prior_weight
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def record(self, kind: Hashable, hits: float, tries: float = 1) -> None:
        old_hits, old_tries = self._counts.get(kind, (0.0, 0.0))
        decay = self._decay**tries
        self._counts[kind] = old_hits * decay + hits, old_tries * decay + tries

    def rate(self, kind: Hashable, prior: float) -> float:
        hits, tries = self._counts.get(kind, (0.0, 0.0))
        return (hits + prior * self._prior_weight) / (tries + self._prior_weight)
