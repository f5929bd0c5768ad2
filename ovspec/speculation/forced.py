"""Drafts the text that a grammar leaves no choice about."""

from ovspec.speculation.cost_model import StepCosts
from ovspec.speculation.drafter import Draft, Drafter

_PROBABILITY = 0.98  # the model may yet spell the same text with other tokens


class ForcedDrafter(Drafter):
    def expand(self, drafts: list[Draft], costs: StepCosts) -> None:
        for draft in drafts:
            if draft.sequence.sampler.guide is None:
                continue
            node = draft.tip()
            guide = draft.guide_at(node)
            assert guide is not None
            for token in guide.forced()[: draft.max_depth - draft.tree.depths[node]]:
                node = draft.tree.add_child(node, token, _PROBABILITY)
