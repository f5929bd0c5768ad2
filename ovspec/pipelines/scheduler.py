"""Decides who runs in a step, within one token budget and the room in the cache. No tensors here."""

from collections import OrderedDict
from collections.abc import Callable

from ovspec.backends.runner import Runner
from ovspec.errors import InferenceError
from ovspec.pipelines.sequence import Sequence

_ROWS_KEPT_FOR_DRAFTS = 4  # for each other sequence, while a prompt is read


class Scheduler:
    def __init__(self, runner: Runner, on_release: Callable[[Sequence], None]) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.token_budget = runner.prefill_chunk
        self._runner = runner
        self._on_release = on_release

    @property
    def has_work(self) -> bool:
        return bool(self.waiting) or any(not sequence.is_paused for sequence in self.running)

    def add(self, sequence: Sequence) -> None:
        if sequence.cache is None:
            self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        if sequence.cache is not None:
            self.running.remove(sequence)
            self._on_release(sequence)
            self._runner.release(sequence.cache)
            sequence.cache = None

    def schedule(self) -> list[Sequence]:
        """This step's batch, each with its number of tokens and no drafts yet."""
        if not self.has_work:
            return []
        if self._reserve_or_preempt():
            self._admit()
        active = [sequence for sequence in self.running if not sequence.is_paused]
        spare = self.token_budget - len(active)
        spare -= min(_ROWS_KEPT_FOR_DRAFTS * (len(active) - 1), spare // 2)
        batch = []
        for sequence in active:
            assert sequence.cache is not None
            if count := self._runner.next_chunk(sequence.cache, min(sequence.num_uncached, 1 + max(spare, 0))):
                sequence.schedule(count)
                batch.append(sequence)
                spare -= count - 1
        return batch

    def fit_drafts(self, batch: list[Sequence]) -> bool:
        """Shed the drafts that the budget or the cache has no room for, before any request. Returns whether all fit."""
        spare = self.token_budget - sum(sequence.num_scheduled for sequence in batch)
        all_fit = True
        for sequence in batch:
            assert sequence.cache is not None
            count = min(sequence.drafts.num_drafts, max(spare, 0))
            while count and not self._runner.reserve(sequence.cache, len(sequence.tokens) + count):
                count -= 1
            if count < sequence.drafts.num_drafts:
                sequence.drafts = sequence.drafts.top(count)
                all_fit = False
            spare -= count
        return all_fit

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
            self.remove(newest)
            self.waiting[newest] = None
            self.waiting.move_to_end(newest, last=False)
        return all_had_room or not self.running

    def _reserve_text(self, sequence: Sequence) -> bool:
        assert sequence.cache is not None
        return self._runner.reserve(sequence.cache, len(sequence.tokens))

    def _admit(self) -> None:
        # Prompts that would not start in this step wait, and so can reuse the prefix of those that do.
        while self.waiting and self._num_due() < self.token_budget:
            sequence = next(iter(self.waiting))
            if self._start(sequence) or self._evict_paused():
                continue
            if self.running:
                return  # they will make room
            del self.waiting[sequence]
            message = "There is no memory left for the KV cache. Close other programs, or shorten the text."
            sequence.fail(InferenceError(message))

    def _num_due(self) -> int:
        return sum(sequence.num_uncached for sequence in self.running if not sequence.is_paused)

    def _start(self, sequence: Sequence) -> bool:
        runner = self._runner
        if len(self.running) >= runner.max_sequences:
            return False
        cache = runner.open(sequence.tokens[:-1], sequence.salt, sequence.prompt_length)
        if cache is None:
            return False
        if not runner.reserve(cache, len(sequence.tokens)):
            runner.release(cache)
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        sequence.cache = cache
        sequence.stats.record_start(cache.length)
        return True
