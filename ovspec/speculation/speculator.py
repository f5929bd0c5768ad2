"""Turns the drafters that a model has, and a policy, into one step's drafts."""

import time
from collections.abc import Sequence

from ovspec.speculation.chain import Chain, Track
from ovspec.speculation.hit_rates import HitRates
from ovspec.speculation.lookup import Lookup
from ovspec.speculation.model import ModelDrafter
from ovspec.speculation.policy import Policy


class Speculator:
    def __init__(self, model: ModelDrafter | None, uses_lookup: bool, policy: Policy) -> None:
        self.model, self.policy = model, policy
        self._uses_lookup = uses_lookup
        self._chain_rates = HitRates(memory=200, prior_weight=6)
        self._lookup_rates = HitRates(memory=200, prior_weight=6)
        self._chains: list[Chain] = []
        self._look_seconds = 0.0

    def propose(
        self, wanted: Sequence[tuple[Track, int]], batch_size: int, other_rows: int
    ) -> tuple[list[list[int]], int]:
        """The drafts for each track, within its limit, and the row count to pad the pass to."""
        self._chains, looking_since = [], time.perf_counter()
        length = self.policy.max_length(batch_size, other_rows)
        if length == 0 or not wanted:
            return [[] for _ in wanted], 0
        chains = []
        for track, limit in wanted:
            if self._uses_lookup and track.lookup is None:
                track.lookup = Lookup(self._lookup_rates)
            backlog = self.model.backlog(track) if self.model else 0
            chains.append(Chain(track, min(limit, length or limit), self._chain_rates, backlog))
        guessing = [
            chain for chain in self.policy.begin(chains, other_rows) if not (chain.add_forced() or chain.is_full)
        ]
        started = time.perf_counter()
        if self.model and guessing:
            self.model.extend(guessing, self.policy.deepen)
        draft_seconds = time.perf_counter() - started
        for chain in chains:
            chain.add_free_drafts(self.policy.least_chance)
        self._chains = chains
        lengths, least_rows = self.policy.choose(chains, draft_seconds)
        self._look_seconds = time.perf_counter() - looking_since - draft_seconds
        return [chain.tokens[:length] for chain, length in zip(chains, lengths, strict=True)], least_rows

    def observe(self, rows: int, seconds: float) -> None:
        """Learn from the step that has just committed."""
        for chain in self._chains:
            chain.learn()
        self.policy.observe(self._chains, rows, seconds, self._look_seconds)
        self._chains = []

    def release(self, track: Track) -> None:
        if self.model:
            self.model.release(track)
