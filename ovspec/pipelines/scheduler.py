"""Decides who runs in a step, within one token budget and the room in the cache. No tensors here.

Of the rows that are left for prompts, the oldest prompt is sure of half, so that none starves.
The rest go to the shortest first, so that a short prompt does not wait for a long one.
A prompt takes no room while its images are encoded, and others pass it.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from concurrent import futures

from ovspec.backends.runner import Runner
from ovspec.errors import InferenceError
from ovspec.pipelines.sequence import Sequence

_ROWS_KEPT_FOR_DRAFTS = 4  # for each other sequence, during a prefill
_OLDEST_PROMPTS_SHARE = 0.5
_IDLE_SECONDS = 0.02
_MOST_ENCODING = 8  # prompts that wait with their images, whose rows take memory once they are encoded


class Scheduler:
    def __init__(self, runner: Runner, on_release: Callable[[Sequence], None]) -> None:
        self.running: list[Sequence] = []  # in the order that they were admitted
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.token_budget = runner.prefill_chunk
        self.runner = runner
        self._on_release = on_release
        self._arrivals: dict[Sequence, int] = {}  # of all that run or wait. `reset` trusts nothing else
        self._numbers = itertools.count()

    @property
    def has_work(self) -> bool:
        return bool(self.waiting) or any(not sequence.is_paused for sequence in self.running)

    def add(self, sequence: Sequence) -> None:
        if sequence not in self._arrivals:
            self._arrivals[sequence] = next(self._numbers)
            self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self._release(sequence)
        self._arrivals.pop(sequence, None)
        sequence.images.release()
        sequence.encodings = []

    def move_to(self, runner: Runner, on_release: Callable[[Sequence], None]) -> None:
        """Every sequence is read again, by this runner."""
        self.runner = runner
        self._on_release = on_release
        self.token_budget = runner.prefill_chunk
        self.reset()

    def wait_for_images(self) -> None:
        """For a step that has nothing else to do. It is short, so that a new request is soon seen."""
        encodings = (encoding for sequence in self.waiting for encoding in sequence.encodings)
        futures.wait([one for one in encodings if not one.done()], _IDLE_SECONDS, futures.FIRST_COMPLETED)

    def reset(self) -> None:
        """From any state, put every sequence back in the queue. The runner's caches must be reset too."""
        for sequence in self._arrivals:
            sequence.reset()
        self._arrivals = {
            sequence: number
            for sequence, number in self._arrivals.items()
            if not (sequence.finish_reason or sequence.is_paused)
        }
        self.running = []
        self.waiting = OrderedDict.fromkeys(self._arrivals)

    def schedule(self) -> list[Sequence]:
        """This step's batch, each with its number of tokens and no drafts yet."""
        if not self.has_work:
            return []
        if self._reserve_or_preempt():
            self._admit()
        active = self._active()
        spare = self.token_budget - len(active)  # beyond one row each
        spare -= min(_ROWS_KEPT_FOR_DRAFTS * (len(active) - 1), spare // 2)
        oldest = self._oldest_prefill(active)
        kept = self._guaranteed_rows(oldest, spare)
        for sequence in sorted(active, key=lambda sequence: sequence.num_uncached):
            assert sequence.cache is not None
            if sequence is oldest:
                kept = 0
            offered = 1 + max(spare - kept, 0)
            if sequence.is_scoring:  # each row then gets logits, as many as the vocabulary has tokens
                offered = min(offered, self.runner.max_scored_rows)
            count = self.runner.next_chunk(sequence.cache, min(sequence.num_uncached, offered))
            if sequence.images:
                count = self._around_images(sequence, count, may_exceed=sequence is oldest)
            sequence.schedule(count)
            spare -= max(sequence.num_scheduled - 1, 0)
        return [sequence for sequence in active if sequence.num_scheduled]

    def fit_drafts(self, batch: list[Sequence]) -> bool:
        """Shed the drafts that the budget or the cache has no room for, before any request. Returns whether all fit."""
        spare = self.token_budget - sum(sequence.num_scheduled for sequence in batch)
        all_fit = True
        for sequence in batch:
            assert sequence.cache is not None
            count = min(sequence.drafts.num_drafts, max(spare, 0))
            while count and not self.runner.reserve(sequence.cache, len(sequence.tokens) + count):
                count -= 1
            if count < sequence.drafts.num_drafts:
                sequence.drafts = sequence.drafts.top(count)
                all_fit = False
            spare -= count
        return all_fit

    def _around_images(self, sequence: Sequence, count: int, *, may_exceed: bool) -> int:
        """An image whose rows see each other goes whole. Only the oldest prompt may break the budget for that."""
        assert sequence.cache is not None
        start = sequence.cache.length
        whole = sequence.images.end_of_chunk(start, start + count) - start
        return whole if whole <= count or may_exceed else 0

    def _release(self, sequence: Sequence) -> None:
        if sequence.cache is not None:
            self.running.remove(sequence)
            self._on_release(sequence)
            self.runner.release(sequence.cache)
            sequence.cache = None

    def _evict_paused(self) -> bool:
        """Their sessions and streams add them again when they go on."""
        paused = [sequence for sequence in self.running if sequence.is_paused]
        for sequence in paused:
            self.remove(sequence)
        return bool(paused)

    def _reserve_or_preempt(self) -> bool:
        """Give every running sequence room for its text, at the expense of the newest. Returns whether all had it."""
        all_had_room = True
        while not all(self._reserve_text(sequence) for sequence in self.running):
            if self._evict_paused():
                continue
            all_had_room = False
            newest = self.running[-1]
            self._release(newest)
            self.waiting[newest] = None
            self.waiting.move_to_end(newest, last=False)
        return all_had_room or not self.running

    def _reserve_text(self, sequence: Sequence) -> bool:
        assert sequence.cache is not None
        return self.runner.reserve(sequence.cache, len(sequence.tokens))

    def _active(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not sequence.is_paused]

    def _oldest_prefill(self, active: list[Sequence]) -> Sequence | None:
        """Of the sequences that have more than their newest token to read."""
        prefilling = (sequence for sequence in active if sequence.num_uncached > 1)
        return min(prefilling, key=self._arrivals.__getitem__, default=None)

    def _guaranteed_rows(self, oldest: Sequence | None, spare: int) -> int:
        return min(oldest.num_uncached - 1, int(spare * _OLDEST_PROMPTS_SHARE)) if oldest else 0

    def _admit(self) -> None:
        """A prompt takes room in the cache only once it would get rows. None passes one that waits for room."""
        num_encoding = sum(bool(sequence.encodings) for sequence in self.waiting)
        for sequence in list(self.waiting):
            if len(self._active()) >= self.token_budget:
                return
            if sequence.images and not sequence.encodings:
                num_encoding += 1
                if num_encoding > _MOST_ENCODING:
                    continue
            if self._awaits_images(sequence) or self._awaits_shared_prefix(sequence):
                continue
            if self._try_to_start(sequence) or (self._evict_paused() and self._try_to_start(sequence)):
                continue
            if self.running:
                return  # they will make room
            message = "There is no memory left for the KV cache. Close other programs, or shorten the text."
            sequence.fail(InferenceError(message))
            self.remove(sequence)

    def _awaits_images(self, waiting: Sequence) -> bool:
        """One that could not be encoded ends its request."""
        for encoding in waiting.encodings:
            if not encoding.done():
                return True
            if isinstance(error := encoding.exception(), Exception):
                waiting.fail(error)
                self.remove(waiting)
                return True
        return False

    def _awaits_shared_prefix(self, waiting: Sequence) -> bool:
        """Whether another is about to cache a block of its prompt, so that it gains by waiting."""
        if waiting.is_scoring:
            return False
        for other in self._active():
            assert other.cache is not None
            size = self.runner.block_size
            end = (other.cache.length // size + 1) * size
            could_share = other.cache_scope == waiting.cache_scope and end < len(waiting.tokens)
            could_share = could_share and end <= other.images.shared_length(waiting.images)
            if could_share and end <= other.prompt_length and other.tokens[:end] == waiting.tokens[:end]:
                return True
        return False

    def _would_get_rows(self, waiting: Sequence, num_uncached: int) -> bool:
        active = self._active()
        oldest = self._oldest_prefill(active)
        if oldest is None or self._arrivals[waiting] < self._arrivals[oldest]:
            return True
        taken = sum(other.num_uncached for other in active if other.num_uncached <= num_uncached)
        if oldest.num_uncached > num_uncached:
            taken += self._guaranteed_rows(oldest, self.token_budget)
        return taken < self.token_budget

    def _try_to_start(self, sequence: Sequence) -> bool:
        """Start it if it would get rows. Returns False if there is no room for it."""
        runner = self.runner
        if len(self.running) >= runner.max_sequences:
            return False
        cache = runner.open(sequence.reusable_tokens, sequence.cache_scope, sequence.prompt_length, sequence.images)
        if cache is None:
            return False
        sequence.encodings = sequence.images.request_from(cache.length)
        is_encoded = all(encoding.done() and not encoding.exception() for encoding in sequence.encodings)
        is_due = is_encoded and self._would_get_rows(sequence, len(sequence.tokens) - cache.length)
        if not (is_due and runner.reserve(cache, len(sequence.tokens))):
            runner.release(cache)
            return not is_due
        del self.waiting[sequence]
        self.running.append(sequence)
        sequence.cache = cache
        sequence.stats.record_start(cache.length)
        return True
