"""Drafts with a small language model, level by level: each pass expands the likeliest nodes of every tree."""

import logging
import math
import time
from dataclasses import dataclass, field

import numpy as np

from ovspec.backends.loading import LoadedModels
from ovspec.backends.runner import DRAFT_TOP_K, Runner, SequenceCache, SequenceInput, SequenceOutput
from ovspec.speculation.acceptance import AcceptanceModel, expected_gain
from ovspec.speculation.budget import DraftModelBudget
from ovspec.speculation.cost_model import StepCosts
from ovspec.speculation.drafter import Draft, Drafter, SequenceView
from ovspec.speculation.tree import ROOT
from ovspec.utils.sequences import common_prefix_length

log = logging.getLogger("ovspec")

_PROBE_WEIGHT = 4  # probes are rare, so each counts as this many guesses
_LEVEL_WIDTH = 5  # nodes of one tree that a pass expands
_MOST_BATCHED_ROWS = 64  # a longer catch-up runs alone, so that many together cannot make one huge pass
_LAST_ROWS = 2  # of such a catch-up, which join the others' pass

TopK = tuple[list[int], list[float]]  # tokens, best first, and the model's confidence in each


@dataclass(slots=True)
class DraftState:
    """What the drafter keeps for one sequence."""

    cache: SequenceCache
    num_committed: int  # rows that hold committed text
    # For this step's tree:
    cached_nodes: list[int] = field(default_factory=list)  # in the rows after those
    guesses: dict[int, TopK | None] = field(default_factory=dict)  # by expanded node
    hidden_states: dict[int, np.ndarray] = field(default_factory=dict)  # likewise, a head's


Level = list[tuple[Draft, list[int], SequenceInput]]  # each tree's nodes to expand, and the input that does it


class ModelDrafter(Drafter):
    """It has the target's tokenizer. If it was idle for some steps, it catches up."""

    name = "model"
    runner: Runner
    shift = 0  # row j holds token j + shift
    usual_rows = 2  # the most that a catch-up commonly has, to which its passes are padded

    def __init__(self, models: LoadedModels) -> None:
        assert models.draft is not None
        bundle = models.spec.bundle
        self.runner = models.draft
        self._vocab_size = bundle.config.vocab_size
        # A model that runs no trees still makes them, by expanding one node at a time.
        self._level_width = _LEVEL_WIDTH if models.draft_runs_trees else 1
        assert bundle.manifest.draft is not None
        self._acceptance = AcceptanceModel(bundle.manifest.draft.acceptance)
        self._budget = DraftModelBudget()
        self._states: dict[SequenceView, DraftState] = {}
        self._expanded: list[Draft] = []
        self._has_warned = False

    def expand(self, drafts: list[Draft], costs: StepCosts) -> None:
        self._expanded = self._worth_starting(drafts, costs)
        started = time.perf_counter()
        num_uncached = 0
        level: Level = []
        for draft in self._expanded:
            self._reuse_prompt(draft.sequence)
            num_uncached += self._num_uncached(draft.sequence)
            if entry := self._catch_up(draft.sequence):
                level.append((draft, [ROOT], entry))
        while level:
            outputs = self.runner.forward([entry for _, _, entry in level], self.usual_rows)
            for (draft, nodes, _), output in zip(level, outputs, strict=True):
                self._add_guesses(draft, nodes, output, costs)
            num_nodes = sum(len(nodes) for _, nodes, _ in level)
            level = self._next_level([draft for draft, _, _ in level], costs)
            now = time.perf_counter()
            self._budget.observe(num_nodes, num_uncached, now - started)
            started = now
            num_uncached = 0

    def learn(self, drafts: list[Draft]) -> None:
        weight = _PROBE_WEIGHT if self._budget.is_probing else 1
        for draft in self._expanded:
            committed = draft.committed()
            path = draft.tree.follow(committed)
            state = self._states[draft.sequence]
            for node, actual in zip([ROOT, *path], committed, strict=False):
                if guesses := state.guesses.get(node):
                    tokens, confidences = guesses
                    self._acceptance.record(node == ROOT, confidences[0], tokens[0] == actual, weight)
            self._keep_accepted(state, path)
        self._expanded = []

    def release(self, sequence: SequenceView) -> None:
        if state := self._states.pop(sequence, None):
            self.runner.commit(state.cache, min(state.num_committed, state.cache.length))
            self.runner.release(state.cache)

    def clear_prefix_cache(self) -> None:
        self.runner.clear_prefix_cache()

    def reset(self) -> None:
        self._states = {}
        self._expanded = []
        self.runner.reset()

    def _worth_starting(self, drafts: list[Draft], costs: StepCosts) -> list[Draft]:
        if costs.is_fixed:
            return [draft for draft in drafts if self._open(draft.sequence)]
        gains = [self._gain_of_starting(draft, costs) for draft in drafts]
        saving = self._budget.saving_per_token(gains, costs)
        opened = [draft for draft in drafts if saving and self._open(draft.sequence)]
        return [
            draft
            for draft in opened
            if self._budget.prefill_pays(draft.sequence, self._num_uncached(draft.sequence), saving, costs)
        ]

    def _gain_of_starting(self, draft: Draft, costs: StepCosts) -> float:
        return expected_gain(draft.tree, ROOT, self._acceptance.first_rate, costs.min_probability)

    def _open(self, sequence: SequenceView) -> bool:
        if sequence not in self._states:
            # The rows depend on the tokens that are shifted out too, and a head's on the target's images.
            salt = (sequence.cache_scope, *sequence.tokens[: self.shift], *sequence.images.keys())
            cache = self.runner.open(sequence.tokens[self.shift : -1], salt, sequence.prompt_length - self.shift + 1)
            if cache is None:
                return False
            self._states[sequence] = DraftState(cache, cache.length)
        return True

    def _reuse_prompt(self, sequence: SequenceView) -> None:
        """Since its cache was opened, another answer to the same prompt may have had that prompt read."""
        if sequence.prompt_length - self._states[sequence].num_committed > _MOST_BATCHED_ROWS:
            self.release(sequence)
            self._open(sequence)

    def _num_uncached(self, sequence: SequenceView) -> int:
        """The tokens that it has yet to read. The newest is always one, since its logits are needed."""
        state = self._states[sequence]
        return max(len(sequence.tokens) - self.shift - min(state.num_committed, state.cache.length), 1)

    def _catch_up(self, sequence: SequenceView) -> SequenceInput | None:
        """Drop the rows that no longer hold, and return the input that ends with the newest token."""
        state = self._states[sequence]
        cache = state.cache
        end = len(sequence.tokens) - self.shift
        state = DraftState(cache, end - self._num_uncached(sequence))
        self._states[sequence] = state
        self.runner.commit(cache, state.num_committed)
        if not self.runner.reserve(cache, end + self._lookahead_rows(sequence)):
            return None
        while end - cache.length > _MOST_BATCHED_ROWS:
            stop = min(end - _LAST_ROWS, cache.length + self.runner.prefill_chunk)
            self.runner.forward([self._committed_input(sequence, cache, stop)])
            state.num_committed = stop
            self.runner.commit(cache, stop)
        return self._committed_input(sequence, cache, end)

    def _committed_input(self, sequence: SequenceView, cache: SequenceCache, stop: int) -> SequenceInput:
        tokens = sequence.tokens[cache.length + self.shift : stop + self.shift]
        hidden = self._committed_hidden(sequence, cache.length, stop)
        return SequenceInput(cache, tokens, 1, sequence.sampler.shapes_drafts, hidden)

    def _add_guesses(self, draft: Draft, nodes: list[int], output: SequenceOutput, costs: StepCosts) -> None:
        state = self._states[draft.sequence]
        state.num_committed = draft.start - self.shift
        for row, node in enumerate(nodes):
            self._add_children(draft, node, output, row, costs)
        if output.state is not None:
            state.hidden_states.update(zip(nodes, output.state.copy(), strict=True))

    def _add_children(self, draft: Draft, node: int, output: SequenceOutput, row: int, costs: StepCosts) -> None:
        tokens, confidences = self._read_guesses(draft, node, output, row)
        self._states[draft.sequence].guesses[node] = (tokens, confidences) if tokens else None
        if tokens:
            count = DRAFT_TOP_K if draft.is_tree else 1
            min_conditional = costs.min_probability / draft.tree.probabilities[node]
            draft.tree.add(node, self._acceptance.calibrate(tokens[:count], confidences, min_conditional))

    def _read_guesses(self, draft: Draft, node: int, output: SequenceOutput, row: int) -> TopK:
        tokens, confidences = output.top_tokens[row], output.top_scores[row]
        if not math.isfinite(confidences[0]):
            if not self._has_warned:
                log.warning("The draft model gave NaN or infinity. Such drafts are skipped, which costs only speed.")
            self._has_warned = True
            return [], []
        if output.logits is None:
            # A model of the same family may pad its vocabulary further.
            return (tokens, confidences) if max(tokens) < self._vocab_size else ([], [])
        own = output.logits[row, : self._vocab_size]
        logits = np.full(self._vocab_size, -np.inf, np.float32)  # masks, penalties and noise go by the target's ids
        logits[slice(len(own)) if self.runner.target_ids is None else self.runner.target_ids] = own
        sequence = draft.sequence
        return sequence.sampler.guess(logits, sequence.tokens, draft.tokens_to(node), draft.guide_at(node), DRAFT_TOP_K)

    def _next_level(self, drafts: list[Draft], costs: StepCosts) -> Level:
        if self._budget.is_probing and not costs.is_fixed:
            return []
        frontiers = [self._frontier(draft, costs) for draft in drafts]
        gains = [gain for frontier in frontiers for gain in frontier.values()]
        if not gains or not (costs.is_fixed or self._budget.net_seconds(gains, costs) > 0):
            return []
        level = []
        for draft, frontier in zip(drafts, frontiers, strict=True):
            if frontier and (entry := self._tree_input(draft, list(frontier))):
                level.append((draft, list(frontier)[: entry.num_scored], entry))
        return level

    def _frontier(self, draft: Draft, costs: StepCosts) -> dict[int, float]:
        """The nodes to expand next, with the gain to expect of each."""
        tree = draft.tree
        expanded = self._states[draft.sequence].guesses
        candidates = draft.candidates()
        min_probability = costs.min_probability
        if len(candidates) == draft.max_nodes:  # a new node has to push the last one out
            last = candidates.pop()
            min_probability = max(min_probability, tree.probabilities[last]) if draft.is_tree else min_probability
        min_gain = -math.inf if costs.is_fixed else self._budget.min_gain(costs)
        frontier: dict[int, float] = {}
        for node in candidates:
            if node in expanded or not expanded.get(tree.parents[node]) or tree.depths[node] >= draft.max_depth:
                continue
            gain = expected_gain(draft.tree, node, self._acceptance.later_rate, min_probability)
            if gain >= min_gain:
                frontier[node] = gain
            if len(frontier) == self._level_width:
                break
        return frontier

    def _tree_input(self, draft: Draft, nodes: list[int]) -> SequenceInput | None:
        """A pass sees every cached row. So the cache keeps only common ancestors, and the other ones go in again."""
        tree = draft.tree
        state = self._states[draft.sequence]
        ancestries = [tree.path_to(tree.parents[node]) for node in nodes]
        num_kept = min(common_prefix_length(state.cached_nodes, ancestry) for ancestry in ancestries)
        fed = sorted({ancestor for ancestry in ancestries for ancestor in ancestry[num_kept:]}) + nodes
        self.runner.rewind(state.cache, state.num_committed + num_kept)
        del state.cached_nodes[num_kept:]
        end = state.cache.length + len(fed)
        if (len(nodes) > 1 and end > self.runner.max_tree_context) or not self.runner.reserve(state.cache, end):
            return self._tree_input(draft, nodes[:1]) if len(nodes) > 1 else None
        state.cached_nodes += fed
        rows = {node: row for row, node in enumerate(fed)}
        parents = [rows.get(tree.parents[node], -1) for node in fed] if len(nodes) > 1 else None
        hidden = np.array([state.hidden_states[tree.parents[node]] for node in fed]) if state.hidden_states else None
        tokens = [tree.tokens[node] for node in fed]
        return SequenceInput(state.cache, tokens, len(nodes), draft.sequence.sampler.shapes_drafts, hidden, parents)

    def _lookahead_rows(self, sequence: SequenceView) -> int:
        return 0

    def _committed_hidden(self, sequence: SequenceView, start: int, stop: int) -> np.ndarray | None:
        return None

    def _keep_accepted(self, state: DraftState, path: list[int]) -> None:
        state.num_committed += common_prefix_length(state.cached_nodes, path)
