"""Keeps a pass's row count steady where changing it costs time, as on OpenVINO's CPU plugin."""


class SteadyWidth:
    """It changes the count only once another would have saved the way there and back."""

    def __init__(self, change_seconds: float) -> None:
        self.count = 0  # of drafts and padding
        self._barrier = 2 * change_seconds
        self._scores: list[float] = []  # each count's profit so far, against the best's

    def choose(self, profits: list[float], *, has_changed: bool) -> int:
        """`profits` are this step's, by count. If the pass `has_changed` anyway, the choice is free."""
        earlier = [] if has_changed else self._scores
        earlier += [-self._barrier] * (len(profits) - len(earlier))
        totals = [score + profit for score, profit in zip(earlier, profits, strict=False)]
        best = max(totals)
        if has_changed or self.count >= len(totals) or best - totals[self.count] > self._barrier:
            self.count = totals.index(best)
        self._scores = [max(total - best, -self._barrier) for total in totals]
        return self.count
