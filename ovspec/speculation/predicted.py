"""Drafts from the caller's prediction of the answer."""

from ovspec.speculation.acceptance import HitRates
from ovspec.speculation.cost_model import StepCosts
from ovspec.speculation.drafter import Draft, Drafter, SequenceView
from ovspec.speculation.prediction import Place, Prediction
from ovspec.speculation.tree import ROOT

# That the next token follows the prediction too, by how many in a row have. Longer runs count as the last.
_PRIORS = (0.1, 0.3, 0.5, 0.6, 0.8, 0.85, 0.9, 0.9, 0.97)
_FIXED_MIN_PROBABILITY = 0.25  # where nothing is weighed, it still keeps back what is probably wrong


def _kind(run: int) -> int:
    return min(run, len(_PRIORS) - 1)


class PredictionDrafter(Drafter):
    def __init__(self) -> None:
        self._rates: dict[SequenceView, HitRates] = {}
        self._places: dict[Draft, Place] = {}  # at the start of this step

    def expand(self, drafts: list[Draft], costs: StepCosts) -> None:
        self._places = {}
        for draft in drafts:
            if prediction := draft.sequence.prediction:
                self._places[draft] = prediction.place
                self._extend(draft, prediction, _FIXED_MIN_PROBABILITY if costs.is_fixed else costs.min_probability)

    def learn(self, drafts: list[Draft]) -> None:
        for draft, (position, run) in self._places.items():
            assert draft.sequence.prediction is not None
            committed = draft.committed()
            expected = draft.sequence.prediction.tokens[position : position + len(committed)]
            for offset, (guess, actual) in enumerate(zip(expected, committed, strict=False)):
                self._rates[draft.sequence].record(_kind(run + offset), guess == actual)
                if guess != actual:
                    break
        self._places = {}

    def release(self, sequence: SequenceView) -> None:
        self._rates.pop(sequence, None)

    def reset(self) -> None:
        self._rates = {}
        self._places = {}

    def _extend(self, draft: Draft, prediction: Prediction, min_probability: float) -> None:
        rates = self._rates.setdefault(draft.sequence, HitRates(memory=100, prior_weight=4))
        tree = draft.tree
        node = ROOT
        position, run = prediction.place
        for offset, token in enumerate(prediction.tokens[position : position + draft.max_depth]):
            kind = _kind(run + offset)
            probability = rates.rate(kind, _PRIORS[kind])
            if tree.probabilities[node] * probability < min_probability:
                return
            if (guide := draft.guide_at(node)) and not guide.allows(token):
                return
            node = tree.add_child(node, token, probability)
