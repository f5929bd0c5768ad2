"""Follows an answer through the text that it is expected to resemble, and finds the place again after an edit."""

from bisect import bisect_left
from collections import defaultdict, deque
from typing import NamedTuple

_SURE_RUN = 4  # tokens in a row, after which a match is no accident
_NGRAMS = (_SURE_RUN, 2, 1)
_BACKWARD_WEIGHT = 4  # an edit skips text far more often than it goes back


class Place(NamedTuple):
    position: int  # of the predicted token that should come next
    run: int  # tokens before it that the answer has matched


class PredictedText:
    """A request's choices share it."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.positions: dict[tuple[int, ...], list[int]] = defaultdict(list)  # that follow each n-gram
        for size in _NGRAMS:
            for end in range(size, len(tokens) + 1):
                self.positions[tuple(tokens[end - size : end])].append(end)


class Prediction:
    def __init__(self, text: PredictedText) -> None:
        self.tokens = text.tokens
        self.place = Place(0, 0)
        self._last_sure = 0  # position
        self._recent: deque[int] = deque(maxlen=_SURE_RUN)
        self._used: set[int] = set()
        self._positions = text.positions

    @property
    def num_accepted(self) -> int:
        """Its tokens that the answer has used."""
        return len(self._used)

    def next_token(self, place: Place) -> int | None:
        return self.tokens[place.position] if place.position < len(self.tokens) else None

    def advance(self, token: int) -> None:
        self._recent.append(token)
        position, run = self.place
        self.place = Place(position + 1, run + 1 if token == self.next_token(self.place) else 0)
        if self.place.run < _SURE_RUN:
            self.place = self._longer_match() or self.place
        position, run = self.place
        if run >= _SURE_RUN or run == position == len(self._recent):  # or it has matched from the very start
            self._last_sure = position
            self._used.update(range(position - min(run, _SURE_RUN), position))

    def _longer_match(self) -> Place | None:
        recent = tuple(self._recent)
        for size in _NGRAMS:
            if self.place.run < size <= len(recent) and (positions := self._positions.get(recent[-size:])):
                after = bisect_left(positions, self._last_sure + 1)
                return Place(min(positions[max(after - 1, 0) : after + 1], key=self._distance), size)
        return None

    def _distance(self, position: int) -> int:
        ahead = position - self._last_sure
        return ahead if ahead > 0 else _BACKWARD_WEIGHT * (1 - ahead)
