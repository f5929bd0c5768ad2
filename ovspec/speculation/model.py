"""Drafters that run a model: a small language model, or an Eagle3 head. All chains advance in one batch."""

import logging
import math
from collections.abc import Callable, Sequence

import numpy as np

from ovspec.backends.runner import Feed, Rows, Runner, Slot
from ovspec.speculation.chain import Chain, Track

log = logging.getLogger("ovspec")

_MOST_BATCHED_ROWS = 64

Deepen = Callable[[Sequence[Chain]], Sequence[Chain]]
Project = Callable[[np.ndarray], np.ndarray]


class ModelDrafter:
    """A small model with the target's tokenizer. If it was skipped for some steps, it catches up."""

    _shift = 0  # row j holds token j + _shift
    _usual_rows = 2  # the most that a catch-up commonly has

    def __init__(self, runner: Runner, vocab_size: int, target_ids: np.ndarray | None = None) -> None:
        self.runner = runner
        self._vocab_size, self._target_ids = vocab_size, target_ids
        self._has_warned = False

    def backlog(self, track: Track) -> int:
        """How many tokens it has yet to read. This opens the track's slot, so that a cached prefix counts as read."""
        end = len(track.tokens) - self._shift
        if track.draft_slot is None:
            salt = (track.salt, *track.tokens[: self._shift])  # the rows depend on the tokens that are shifted out too
            track.draft_slot, track.draft_rows = self.runner.open(track.tokens[self._shift : -1], salt), end
        return end - (self._sound_rows(track, track.draft_slot) if track.draft_slot else 0)

    def extend(self, chains: Sequence[Chain], deepen: Deepen) -> None:
        """Add one draft to each chain, and go on with those that `deepen` returns."""
        feeds = {chain: feed for chain in chains if (feed := self._catch_up(chain.track))}
        while feeds:
            outputs = self.runner.run(list(feeds.values()), self._usual_rows if self.runner.pads_freely else 0)
            states = {}
            for chain, rows in zip(feeds, outputs, strict=True):
                chain.track.draft_rows = chain.start - self._shift
                if guess := self._guess(chain, rows):
                    chain.add_guess(*guess)
                    if not chain.add_forced() and not chain.is_full:
                        states[chain] = rows.state
            feeds = {
                chain: Feed(feed.slot, chain.tokens[-1:], 1, feed.wants_logits, states[chain])
                for chain in deepen(list(states))
                if self.runner.reserve((feed := feeds[chain]).slot, feed.slot.length + 1)
            }

    def release(self, track: Track) -> None:
        if slot := track.draft_slot:
            self.runner.keep(slot, min(track.draft_rows, slot.length))
            self.runner.release(slot)
            track.draft_slot = None

    def _catch_up(self, track: Track) -> Feed | None:
        """Drop the rows that no longer hold, and return the feed that ends with the newest token."""
        runner, shift = self.runner, self._shift
        end = len(track.tokens) - shift
        if (slot := track.draft_slot) is None:
            return None
        track.draft_rows = end - max(self.backlog(track), 1)
        runner.keep(slot, track.draft_rows)
        if not runner.reserve(slot, end):
            return None
        while True:
            start, stop = slot.length, min(end, slot.length + runner.prefill_chunk)
            if stop == end and stop - start > _MOST_BATCHED_ROWS:
                stop -= 2  # a long catch-up runs alone, so that many together cannot make one huge pass
            tokens, hidden = track.tokens[start + shift : stop + shift], self._features(track, start, stop)
            feed = Feed(slot, tokens, 1, track.sampler.shapes_drafts, hidden, start + shift < track.prompt_length)
            if stop == end:
                return feed
            runner.run([feed])
            track.draft_rows = stop

    def _sound_rows(self, track: Track, slot: Slot) -> int:
        """Those of the text, and of the drafts that were accepted since."""
        rows, end = min(track.draft_rows, slot.length), min(slot.length, len(track.tokens))
        while rows < end and slot.tokens[rows] == track.tokens[rows]:
            rows += 1
        return rows

    def _features(self, track: Track, start: int, stop: int) -> np.ndarray | None:
        return None

    def _guess(self, chain: Chain, rows: Rows) -> tuple[int, float] | None:
        if not math.isfinite(rows.scores[0]):
            if not self._has_warned:
                log.warning("The draft model gave NaN or infinity. Such drafts are skipped, which costs only speed.")
            self._has_warned = True
            return None
        if rows.logits is None:
            return (rows.best[0], rows.scores[0]) if rows.best[0] < self._vocab_size else None
        # Masks, penalties and noise all go by the target's ids.
        logits, own = np.full(self._vocab_size, -np.inf, np.float32), rows.logits[0, : self._vocab_size]
        logits[slice(len(own)) if self._target_ids is None else self._target_ids] = own
        return chain.guess_from(logits)


class Eagle3Drafter(ModelDrafter):
    """Row j pairs token j+1 with the target's features at j; beyond the text, with the head's own state."""

    _shift = 1
    _usual_rows = 0  # one layer is quick to reshape

    def __init__(
        self,
        runner: Runner,
        vocab_size: int,
        target_ids: np.ndarray | None,
        target: Runner,
        project: Project | None = None,
    ) -> None:
        """`project` turns the target's features into the head's input, unless its graph has done all of that."""
        super().__init__(runner, vocab_size, target_ids)
        self._target = target
        self._project = project

    def _sound_rows(self, track: Track, slot: Slot) -> int:
        """Even an accepted draft's row was made from a guess at the features."""
        return min(track.draft_rows, slot.length)

    def _features(self, track: Track, start: int, stop: int) -> np.ndarray | None:
        assert track.slot is not None
        features = self._target.features(track.slot, start, stop)
        return self._project(features) if self._project else features
