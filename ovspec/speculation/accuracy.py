"""How often a draft model has lately been right, and so how far its confidence can be trusted."""

from ovspec.speculation.hit_rates import HitRates

_BANDS = 4  # of confidence, each with a correction of its own
_MOST_TOTAL = 0.99
_MEMORY = 48  # guesses
_LEAST_ACCURACY = 0.005


class Accuracy:
    def __init__(self, acceptance: float) -> None:
        """`acceptance` is how often its first guess was right when it was converted."""
        self.first = self.later = max(acceptance, _LEAST_ACCURACY)  # of the top guess after the root, and below it
        self._corrections = HitRates(memory=100, prior_weight=3)  # hits, over the hits that the confidence promised

    def calibrate(self, tokens: list[int], confidences: list[float], least: float) -> dict[int, float]:
        """Of guesses that come best first, those whose probability reaches `least`."""
        correction = self._corrections.rate(int(confidences[0] * _BANDS), 1.0)
        guesses = {}
        room = _MOST_TOTAL
        for token, confidence in zip(tokens, confidences, strict=False):
            probability = min(confidence * correction, room)
            if probability < least:
                break
            guesses[token] = probability
            room -= probability
            correction = min(correction, 1.0)  # what the top guess gains, its rivals do not
        return guesses

    def record(self, is_first: bool, confidence: float, is_right: bool, weight: int) -> None:
        self._corrections.record(int(confidence * _BANDS), is_right, confidence)
        outcome = max(is_right, _LEAST_ACCURACY)
        if is_first:
            self.first += weight * (outcome - self.first) / _MEMORY
            self.later += (self.first - self.later) / _MEMORY / 4  # so that it recovers while it is not tried
        else:
            self.later += (outcome - self.later) / _MEMORY
