"""How likely a draft is to be accepted, going by how often such drafts have lately been right."""

from collections.abc import Hashable

from ovspec.speculation.tree import DraftTree

_CONFIDENCE_BINS = 4  # each with a correction of its own
_MAX_TOTAL_PROBABILITY = 0.99  # of one node's children
_MIN_RATE = 0.005
_RATE_MEMORY = 48  # guesses
_RECOVERY_SLOWDOWN = 4


class HitRates:
    """Weighted means that forget, one for each kind of guess. A caller's prior counts as `prior_weight` guesses."""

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


class AcceptanceModel:
    """A draft model's acceptance rates, and how far its confidence can be trusted."""

    def __init__(self, acceptance: float) -> None:
        """`acceptance` is how often its first guess was right when it was converted."""
        self.first_rate = max(acceptance, _MIN_RATE)  # of the top guess after the root
        self.later_rate = self.first_rate  # of the top guess after any other node
        self._corrections = HitRates(memory=100, prior_weight=3)  # hits, over the hits that the confidence promised

    def calibrate(self, tokens: list[int], confidences: list[float], min_probability: float) -> dict[int, float]:
        """The probability of each guess, for those that reach `min_probability`. The guesses come best first."""
        correction = self._corrections.rate(int(confidences[0] * _CONFIDENCE_BINS), 1.0)
        guesses = {}
        room = _MAX_TOTAL_PROBABILITY
        for token, confidence in zip(tokens, confidences, strict=False):
            probability = min(confidence * correction, room)
            if probability < min_probability:
                break
            guesses[token] = probability
            room -= probability
            correction = min(correction, 1.0)  # what the top guess gains, its rivals do not
        return guesses

    def record(self, is_first: bool, confidence: float, is_right: bool, weight: int) -> None:
        self._corrections.record(int(confidence * _CONFIDENCE_BINS), is_right, confidence)
        outcome = max(is_right, _MIN_RATE)
        if is_first:
            self.first_rate += weight * (outcome - self.first_rate) / _RATE_MEMORY
            # The later rate follows it, so that it recovers while no deeper guess is tried.
            self.later_rate += (self.first_rate - self.later_rate) / _RATE_MEMORY / _RECOVERY_SLOWDOWN
        else:
            self.later_rate += (outcome - self.later_rate) / _RATE_MEMORY


def expected_gain(tree: DraftTree, node: int, rate: float, min_probability: float) -> float:
    """The tokens to expect from a model's guesses after `node`, beyond its children's and the cost of their rows."""
    return expected_excess(tree.probabilities[node], rate, min_probability) * (1 - tree.children_probability(node))


def expected_excess(probability: float, rate: float, min_probability: float) -> float:
    """Only guesses above the minimum are verified. This is their mean excess, if confidence has a beta distribution.

    `probability` is that of the node before them, and `rate` is how often a top guess is right.
    """
    if probability <= min_probability:
        return 0.0
    return probability * rate * (1 - min_probability / probability) ** (1 / rate)
