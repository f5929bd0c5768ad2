"""When a batch should not even look for drafts. Looking takes host time for every request, found or not."""

# All in passes of the target.
_INCOME = 0.003  # each step, so that it looks again now and then
_MOST_SAVINGS = 0.5
_MOST_DEBT = 16 * _INCOME
_LONGEST_LOOK = 0.05  # the rest of a longer one went to a draft model or a new prompt, which are weighed elsewhere


class Allowance:
    def __init__(self) -> None:
        self._balance = 0.0

    def lets_look(self) -> bool:
        """Ask once in each step."""
        self._balance += _INCOME
        return self._balance >= 0

    def record(self, profit: float, look: float) -> None:
        balance = self._balance + max(profit, 0) - min(look, _LONGEST_LOOK)
        self._balance = min(max(balance, -_MOST_DEBT), _MOST_SAVINGS)
