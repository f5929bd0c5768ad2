"""When a batch should not even look for drafts. Looking takes host time for every request, found or not."""

_SHARE = 0.004  # of the time, spent on looks that find nothing
_LONGEST = 16  # steps
_SAVINGS = 0.25  # of a step, the most that earlier finds can pay towards later looks


class Rest:
    def __init__(self) -> None:
        self._balance = 0.0  # seconds
        self._batch_size = 0

    def is_due(self, batch_size: int) -> bool:
        """A lone request's look is quick, and a batch of another size has other prices."""
        return self._balance < 0 and 1 < batch_size == self._batch_size

    def note_look(self, batch_size: int, net_seconds: float) -> None:
        """`net_seconds` is what its drafts should save, less the time that it took."""
        self._batch_size = batch_size
        self._balance = net_seconds + (max(self._balance, 0) if net_seconds > 0 else self._balance)

    def note_step(self, seconds: float) -> None:
        allowance = _SHARE * seconds
        self._balance = min(max(self._balance, -_LONGEST * allowance) + allowance, _SAVINGS * seconds)
