"""Drafts with Gemma 4's assistant, which attends only to the text that the target has read."""

import numpy as np

from ovspec.backends.runner import SequenceInput
from ovspec.speculation.draft_model import DraftState
from ovspec.speculation.drafter import Draft
from ovspec.speculation.eagle3 import Eagle3Drafter


class AssistantDrafter(Eagle3Drafter):
    """Each node of a tree takes the place of the newest token's row, with its keys, values and position."""

    name = "assistant"

    def _tree_input(self, draft: Draft, nodes: list[int]) -> SequenceInput | None:
        state = self._states[draft.sequence]
        row = draft.start - self.shift - 1
        self.runner.rewind(state.cache, row)
        state.cached_nodes = nodes
        end = row + len(nodes)
        if (len(nodes) > 1 and end > self.runner.max_tree_context) or not self.runner.reserve(state.cache, end):
            return self._tree_input(draft, nodes[:1]) if len(nodes) > 1 else None

        hidden = np.repeat(self._committed_hidden(draft.sequence, row, row + 1), len(nodes), 0)
        states = np.array([state.hidden_states[draft.tree.parents[node]] for node in nodes])
        hidden[:, : states.shape[1]] = states
        tokens = [draft.tree.tokens[node] for node in nodes]
        parents = [-1] * len(nodes) if len(nodes) > 1 else None
        return SequenceInput(state.cache, tokens, len(nodes), draft.sequence.sampler.shapes_drafts, hidden, parents)

    def _keep_accepted(self, state: DraftState, path: list[int]) -> None:
        if state.cached_nodes:  # the row that they replaced is read again
            state.num_committed -= 1
