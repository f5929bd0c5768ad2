"""A sequence as the drafters see it, and the chain of drafts that they build for it in one step."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ovspec.backends.runner import Slot
from ovspec.errors import InputError
from ovspec.sampling.sampler import Sampler
from ovspec.speculation.hit_rates import HitRates
from ovspec.speculation.lookup import Lookup, Match


@dataclass(eq=False)
class Track:
    tokens: list[int]  # the prompt and what has been committed
    prompt_length: int
    sampler: Sampler
    slot: Slot | None = None  # in the target's cache
    salt: int | None = None  # only tracks with the same one share a cached prefix
    draft_slot: Slot | None = None
    draft_rows: int = 0  # of that slot, those that came from committed text
    lookup: Lookup | None = None


class Chain:
    """Drafts come from the grammar where it leaves no choice, else from the likelier of model and lookup."""

    def __init__(self, track: Track, limit: int, rates: HitRates, backlog: int = 0) -> None:
        self.backlog = backlog  # tokens that the draft model must read before it can guess
        self.track, self.limit, self.start = track, limit, len(track.tokens)
        self.tokens: list[int] = []
        self.chances: list[float] = []  # that a draft and all before it are accepted
        self.guesses: list[int] = []  # the draft model's own, used or not
        self.guide = track.sampler.guide.fork() if track.sampler.guide else None
        self._rates = rates
        self._kinds: list[Hashable] = []
        self._match = track.lookup.catch_up(track.tokens, track.prompt_length) if track.lookup else Match(0, 0)

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    @property
    def is_full(self) -> bool:
        return len(self.tokens) >= self.limit

    def add_forced(self) -> bool:
        forced = self.guide.forced() if self.guide else []
        for token in forced[: self.limit - len(self.tokens)]:
            self._add(token, "forced", 0.95)
        return bool(forced)

    def hint(self) -> tuple[int, float] | None:
        hint = self.track.lookup.hint(self._match) if self.track.lookup else None
        return hint if hint and self._is_allowed(hint[0]) else None

    def add_guess(self, token: int, confidence: float) -> None:
        self.guesses.append(token)
        alone = ("alone", int(confidence * 8))
        if not (hint := self.hint()):
            self._add(token, alone, confidence)
            return
        (hinted, rival), chance = hint, self._rates.rate(alone, confidence)
        if hinted == token:
            source, chance = "both", 1 - (1 - chance) * (1 - rival)
        else:
            source, token = ("lookup first", hinted) if rival > chance else ("model first", token)
            chance = max(chance, rival) * (1 - min(chance, rival)) / (1.0001 - chance * rival)
        self._add(token, (source, int(chance * 8)), chance)

    def add_free_drafts(self, least_chance: float) -> None:
        while not self.is_full:
            if not self.add_forced():
                hint = self.hint()
                if hint is None or self.chance * hint[1] < least_chance:
                    return
                self._add(hint[0], None, hint[1])

    def guess_from(self, logits: np.ndarray) -> tuple[int, float] | None:
        try:
            return self.track.sampler.guess(logits, self.track.tokens, self.tokens, self.guide)
        except InputError:  # drafts led the grammar to a dead end, which the real text may never reach
            return None

    def learn(self) -> None:
        """Compare the drafts with what has since been committed."""
        for token, kind, actual in zip(self.tokens, self._kinds, self.track.tokens[self.start :], strict=False):
            if kind is not None:
                self._rates.record(kind, token == actual)
            if token != actual:
                return

    def _is_allowed(self, token: int) -> bool:
        try:
            return self.guide is None or bool(self.guide.allowed()[token])
        except InputError:
            return False

    def _add(self, token: int, kind: Hashable, prior: float) -> None:
        self.chances.append(self.chance * self._rates.rate(kind, prior))
        self.tokens.append(token)
        self._kinds.append(kind)
        if self.guide:
            self.guide.advance(token)
        if self.track.lookup:
            self._match = self.track.lookup.automaton.after(self._match, token)
