"""Keeps a pass's row count steady where changing it costs time, as on OpenVINO's CPU plugin."""

_MEMORY = 24  # steps
_PULL = 1.01  # of a change, so that a step with no preference goes back to the usual count


class SteadyWidth:
    """It keeps to the count that has lately been best, unless a step's own drafts pay for the way out and back."""

    def __init__(self, change_seconds: float) -> None:
        self.count = 0  # of drafts and padding, in the last pass
        self.usual = 0
        self._change = change_seconds
        self._regrets: list[float] = []  # by count: how much less it has lately gained than each step's best

    @property
    def widest(self) -> int:
        """The counts up to this one need their profits, even if they would only be padding."""
        return len(self._regrets) - 1

    def restart(self, scale: float) -> None:
        """The batch has changed in size by this factor, and so has the pass."""
        self.count = self.usual = round(self.usual * scale)
        self._regrets = [0.0] * (self.usual + 1) if self._change else []

    def choose(self, profits: list[float]) -> int:
        best = max(profits)
        if not self._change:
            self.count = profits.index(best)
            return self.count
        self._learn(profits, best)

        def after_changes(count: int) -> float:
            return profits[count] - self._change * ((count != self.count) + _PULL * (count != self.usual))

        self.count = max(range(len(profits)), key=after_changes)
        return self.count

    def _learn(self, profits: list[float], best: float) -> None:
        # A count that is new has so far been no better than the widest.
        earlier = self._regrets + [max(self._regrets[-1:], default=0.0)] * (len(profits) - len(self._regrets))
        # No usual count can miss the best by more than the way there and back.
        regrets = [min(best - profit, 2 * self._change) for profit in profits]
        self._regrets = [old + (new - old) / _MEMORY for old, new in zip(earlier, regrets, strict=False)]
        least = min(self._regrets)
        if self.usual >= len(profits) or self._regrets[self.usual] - least > self._change / _MEMORY:
            self.usual = self._regrets.index(least)
