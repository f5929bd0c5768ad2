"""Drafts with a small language model, level by level: each pass expands the likeliest nodes of every tree."""

import logging
import math
import time
from dataclasses import dataclass, field

import numpy as np

from ovspec.backends.loading import LoadedModels
from ovspec.backends.runner import DRAFT_TOP_K, Runner, SequenceCache, SequenceInput, SequenceOutput
from ovspec.speculation.accuracy import Accuracy
from ovspec.speculation.drafter import Draft, Drafter, Prices, Text
from ovspec.speculation.payback import Payback, expected_gain
from ovspec.speculation.tree import ROOT
from ovspec.utils.sequences import common_prefix_length

log = logging.getLogger("ovspec")

_DEFAULT_ACCEPTANCE = 0.5
_PROBE_WEIGHT = 4  # probes are rare, so each counts as this many guesses
_LEVEL_WIDTH = 5  # nodes of one tree that a pass expands
_MOST_BATCHED_ROWS = 64  # a longer catch-up runs alone, so that many together cannot make one huge pass
_LAST_ROWS = 2  # of such a catch-up, which join the others' pass

Guesses = tuple[list[int], list[float]]  # tokens, best first, and the model's confidence in each


@dataclass(slots=True)
class Reader:
    """The draft model's place in one sequence."""

    cache: SequenceCache
    num_final: int  # rows that hold committed text
    # For this step's tree:
    cached_nodes: list[int] = field(default_factory=list)  # in the rows after those
    guesses: dict[int, Guesses | None] = field(default_factory=dict)  # by expanded node
    states: dict[int, np.ndarray] = field(default_factory=dict)  # likewise, a head's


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
        self._accuracy = Accuracy(bundle.draft_info.get("acceptance", _DEFAULT_ACCEPTANCE))
        self._payback = Payback()
        self._readers: dict[Text, Reader] = {}
        self._expanded: list[Draft] = []
        self._has_warned = False

    def expand(self, drafts: list[Draft], prices: Prices) -> None:
        self._expanded = self._worth_starting(drafts, prices)
        started = time.perf_counter()
        backlog = 0
        level: Level = []
        for draft in self._expanded:
            self._reuse_prompt(draft.text)
            backlog += self._backlog(draft.text)
            if entry := self._catch_up(draft.text):
                level.append((draft, [ROOT], entry))
        while level:
            outputs = self.runner.forward([entry for _, _, entry in level], self.usual_rows)
            for (draft, nodes, _), output in zip(level, outputs, strict=True):
                self._add_guesses(draft, nodes, output, prices)
            num_nodes = sum(len(nodes) for _, nodes, _ in level)
            level = self._next_level([draft for draft, _, _ in level], prices)
            now = time.perf_counter()
            self._payback.record_pass(num_nodes, backlog, now - started)
            started = now
            backlog = 0

    def learn(self, drafts: list[Draft]) -> None:
        weight = _PROBE_WEIGHT if self._payback.is_probing else 1
        for draft in self._expanded:
            committed = draft.committed()
            path = draft.tree.follow(committed)
            reader = self._readers[draft.text]
            for node, actual in zip([ROOT, *path], committed, strict=False):
                if guesses := reader.guesses.get(node):
                    tokens, confidences = guesses
                    self._accuracy.record(node == ROOT, confidences[0], tokens[0] == actual, weight)
            self._keep_accepted(reader, path)
        self._expanded = []

    def release(self, text: Text) -> None:
        if reader := self._readers.pop(text, None):
            self.runner.commit(reader.cache, min(reader.num_final, reader.cache.length))
            self.runner.release(reader.cache)

    def clear_prefix_cache(self) -> None:
        self.runner.clear_prefix_cache()

    def reset(self) -> None:
        self._readers = {}
        self._expanded = []
        self.runner.reset()

    def _worth_starting(self, drafts: list[Draft], prices: Prices) -> list[Draft]:
        if prices.is_fixed:
            return [draft for draft in drafts if self._open(draft.text)]
        payback = self._payback
        gains = [self._gain_of_starting(draft, prices) for draft in drafts]
        saving = payback.saving(gains, prices)
        opened = [draft for draft in drafts if saving and self._open(draft.text)]
        return [draft for draft in opened if payback.repays(draft, self._backlog(draft.text), saving, prices)]

    def _gain_of_starting(self, draft: Draft, prices: Prices) -> float:
        return expected_gain(draft, ROOT, self._accuracy.first, prices.floor)

    def _open(self, text: Text) -> bool:
        if text not in self._readers:
            # The rows depend on the tokens that are shifted out too.
            salt = (text.cache_scope, *text.tokens[: self.shift])
            cache = self.runner.open(text.tokens[self.shift : -1], salt, text.prompt_length - self.shift + 1)
            if cache is None:
                return False
            self._readers[text] = Reader(cache, cache.length)
        return True

    def _reuse_prompt(self, text: Text) -> None:
        """Since its cache was opened, another answer to the same prompt may have had that prompt read."""
        if text.prompt_length - self._readers[text].num_final > _MOST_BATCHED_ROWS:
            self.release(text)
            self._open(text)

    def _backlog(self, text: Text) -> int:
        """The tokens that it has yet to read. The newest is always one, since its logits are needed."""
        reader = self._readers[text]
        return max(len(text.tokens) - self.shift - min(reader.num_final, reader.cache.length), 1)

    def _catch_up(self, text: Text) -> SequenceInput | None:
        """Drop the rows that no longer hold, and return the input that ends with the newest token."""
        reader = self._readers[text]
        cache = reader.cache
        end = len(text.tokens) - self.shift
        self._readers[text] = reader = Reader(cache, end - self._backlog(text))
        self.runner.commit(cache, reader.num_final)
        if not self.runner.reserve(cache, end + self._lookahead_rows(text)):
            return None
        while end - cache.length > _MOST_BATCHED_ROWS:
            stop = min(end - _LAST_ROWS, cache.length + self.runner.prefill_chunk)
            self.runner.forward([self._text_input(text, cache, stop)])
            reader.num_final = stop
            self.runner.commit(cache, stop)
        return self._text_input(text, cache, end)

    def _text_input(self, text: Text, cache: SequenceCache, stop: int) -> SequenceInput:
        tokens = text.tokens[cache.length + self.shift : stop + self.shift]
        return SequenceInput(cache, tokens, 1, text.sampler.shapes_drafts, self._text_hidden(text, cache.length, stop))

    def _add_guesses(self, draft: Draft, nodes: list[int], output: SequenceOutput, prices: Prices) -> None:
        reader = self._readers[draft.text]
        reader.num_final = draft.start - self.shift
        for row, node in enumerate(nodes):
            self._add_children(draft, node, output, row, prices)
        if output.state is not None:
            reader.states.update(zip(nodes, output.state.copy(), strict=True))

    def _add_children(self, draft: Draft, node: int, output: SequenceOutput, row: int, prices: Prices) -> None:
        tokens, confidences = self._read_guesses(draft, node, output, row)
        self._readers[draft.text].guesses[node] = (tokens, confidences) if tokens else None
        if tokens:
            count = DRAFT_TOP_K if draft.is_tree else 1
            least = prices.floor / draft.tree.probabilities[node]
            draft.tree.add(node, self._accuracy.calibrate(tokens[:count], confidences, least))

    def _read_guesses(self, draft: Draft, node: int, output: SequenceOutput, row: int) -> Guesses:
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
        text = draft.text
        return text.sampler.guess(logits, text.tokens, draft.tokens_to(node), draft.guide_at(node), DRAFT_TOP_K)

    def _next_level(self, drafts: list[Draft], prices: Prices) -> Level:
        if self._payback.is_probing and not prices.is_fixed:
            return []
        frontiers = [self._frontier(draft, prices) for draft in drafts]
        gains = [gain for frontier in frontiers for gain in frontier.values()]
        if not gains or not (prices.is_fixed or self._payback.net_seconds(gains, prices) > 0):
            return []
        level = []
        for draft, frontier in zip(drafts, frontiers, strict=True):
            if frontier and (entry := self._tree_input(draft, list(frontier))):
                level.append((draft, list(frontier)[: entry.num_scored], entry))
        return level

    def _frontier(self, draft: Draft, prices: Prices) -> dict[int, float]:
        """The nodes to expand next, with the gain to expect of each."""
        tree = draft.tree
        expanded = self._readers[draft.text].guesses
        candidates = draft.candidates()
        floor = prices.floor
        if len(candidates) == draft.max_nodes:  # a new node has to push the last one out
            last = candidates.pop()
            floor = max(floor, tree.probabilities[last]) if draft.is_tree else floor
        row_price = -math.inf if prices.is_fixed else self._payback.row_price(prices)
        frontier: dict[int, float] = {}
        for node in candidates:
            if node in expanded or not expanded.get(tree.parents[node]) or tree.depths[node] >= draft.max_depth:
                continue
            gain = expected_gain(draft, node, self._accuracy.later, floor)
            if gain >= row_price:
                frontier[node] = gain
            if len(frontier) == self._level_width:
                break
        return frontier

    def _tree_input(self, draft: Draft, nodes: list[int]) -> SequenceInput | None:
        """A pass sees every cached row. So the cache keeps only common ancestors, and the other ones go in again."""
        tree = draft.tree
        reader = self._readers[draft.text]
        ancestries = [tree.path_to(tree.parents[node]) for node in nodes]
        num_kept = min(common_prefix_length(reader.cached_nodes, ancestry) for ancestry in ancestries)
        fed = sorted({ancestor for ancestry in ancestries for ancestor in ancestry[num_kept:]}) + nodes
        self.runner.rewind(reader.cache, reader.num_final + num_kept)
        del reader.cached_nodes[num_kept:]
        end = reader.cache.length + len(fed)
        if (len(nodes) > 1 and end > self.runner.max_tree_context) or not self.runner.reserve(reader.cache, end):
            return self._tree_input(draft, nodes[:1]) if len(nodes) > 1 else None
        reader.cached_nodes += fed
        rows = {node: row for row, node in enumerate(fed)}
        parents = [rows.get(tree.parents[node], -1) for node in fed] if len(nodes) > 1 else None
        hidden = np.array([reader.states[tree.parents[node]] for node in fed]) if reader.states else None
        tokens = [tree.tokens[node] for node in fed]
        return SequenceInput(reader.cache, tokens, len(nodes), draft.text.sampler.shapes_drafts, hidden, parents)

    def _lookahead_rows(self, text: Text) -> int:
        return 0

    def _text_hidden(self, text: Text, start: int, stop: int) -> np.ndarray | None:
        return None

    def _keep_accepted(self, reader: Reader, path: list[int]) -> None:
        reader.num_final += common_prefix_length(reader.cached_nodes, path)
