"""Drafts with an Eagle3 or MTP head: a draft model of one layer, which also reads the target's hidden states."""

import numpy as np

from ovspec.backends.loading import LoadedModels
from ovspec.speculation.draft_model import DraftState, ModelDrafter
from ovspec.speculation.drafter import SequenceView


class Eagle3Drafter(ModelDrafter):
    """Row j pairs token j+1 with the target's features at j. A node's row pairs it with its parent's state."""

    name = "eagle3"
    shift = 1
    usual_rows = 0  # one layer is quick to reshape

    def __init__(self, models: LoadedModels) -> None:
        super().__init__(models)
        self._target = models.target
        self._feature_scale = models.feature_scale

    def _committed_hidden(self, sequence: SequenceView, start: int, stop: int) -> np.ndarray:
        assert sequence.cache is not None
        features = self._target.features(sequence.cache, start, stop)
        return features if self._feature_scale == 1 else features * self._feature_scale

    def _keep_accepted(self, state: DraftState, path: list[int]) -> None:
        """Even an accepted node's row was made from a guess at the features, so it is read again."""


class MtpDrafter(Eagle3Drafter):
    """The multi-token prediction head that a Qwen3.5 checkpoint brings along.

    Its rows pair up as Eagle3's do. Only its graph differs: its one feature is what the target's LM head reads.
    """

    name = "mtp"
