"""The paged runner for a hybrid model, whose recurrent layers have a state in place of keys and values.

A state cannot be rolled back. So a pass writes the state after each scored row to a slot of its own, and
accepting drafts is choosing one.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate

from ovspec.backends.base import ModelSpec
from ovspec.backends.call import Call
from ovspec.backends.checkpoints import MOST_CHECKPOINTS, Checkpoints
from ovspec.backends.image_rows import NO_IMAGES, ImageRows
from ovspec.backends.paged.cache import STATE_TABLES, Tables
from ovspec.backends.paged.runner import PagedRunner
from ovspec.backends.runner import SequenceCache, SequenceInput, SequenceOutput
from ovspec.errors import InferenceError

_ZEROS = 0  # the slot with the state before any token. It is never written
_SCRATCH = 1  # where states go that nothing will read
_MEMORY_SHARE = 1 / 4  # of what is free


class RecurrentPagedRunner(PagedRunner):
    def __init__(self, call: Call, spec: ModelSpec) -> None:
        super().__init__(call, spec)
        self._keeps_bits = False  # that would split a sequence's rows, and here each needs the one before
        self._min_subsequences = 0
        self._states = Tables(call, spec.device, STATE_TABLES)
        self._num_slots = 0
        self._most_saved = spec.max_drafts + 1  # in one pass, for one sequence
        self._slots: dict[SequenceCache, dict[int, int]] = {}  # by the number of tokens that the state has read
        self._checkpoints: Checkpoints[int] = Checkpoints(self.block_size)
        affordable = int(self._states.free_bytes() * _MEMORY_SHARE) // self._states.block_bytes - MOST_CHECKPOINTS
        self.max_sequences = max(min(self.max_sequences, affordable // (self._most_saved + 1)), 1)

    def open(
        self, tokens: Sequence[int], salt: Hashable = None, prompt_length: int = 0, images: ImageRows = NO_IMAGES
    ) -> SequenceCache:
        cache = super().open(tokens, salt, prompt_length, images)
        length, slot = self._checkpoints.find(cache, cache.length)
        super().rewind(cache, length)
        self._slots[cache] = {length: slot or _ZEROS}
        return cache

    def next_chunk(self, cache: SequenceCache, count: int) -> int:
        return self._checkpoints.next_chunk(cache, count)

    def forward(self, inputs: Sequence[SequenceInput], pad_to: int = 0) -> list[SequenceOutput]:
        saved = self._take_slots(inputs)
        self._put_state_inputs(inputs, saved, pad_to)
        outputs = super().forward(inputs, pad_to)
        for entry, slots in zip(inputs, saved, strict=True):
            self._slots[entry.cache].update(enumerate(slots, entry.cache.length - len(slots) + 1))
        return outputs

    def rewind(self, cache: SequenceCache, length: int) -> None:
        """To the nearest state at or before `length`, and so perhaps further than asked."""
        kept = {known: slot for known, slot in self._slots[cache].items() if known <= length} or {0: _ZEROS}
        self._slots[cache] = kept
        del cache.prefix_ids[max(kept) // self.pool.block_size :]
        super().rewind(cache, max(kept))

    def release(self, cache: SequenceCache) -> None:
        super().release(cache)
        self._slots.pop(cache, None)
        self._checkpoints.release(cache)

    def clear_prefix_cache(self) -> None:
        super().clear_prefix_cache()
        self._checkpoints.clear()

    def reset(self) -> None:
        super().reset()
        self._num_slots = 0
        self._slots.clear()
        self._checkpoints.clear()

    def fill(self, cache: SequenceCache, length: int) -> None:
        super().fill(cache, length)
        self._slots[cache] = {length: _ZEROS}

    def _publish(self, cache: SequenceCache) -> None:
        super()._publish(cache)
        slots = self._slots[cache]
        for length, slot in slots.items():
            if self._checkpoints.lacks(cache, length):
                self._checkpoints.keep(cache, length, slot)
        self._slots[cache] = {cache.length: slots[cache.length]}

    def _take_slots(self, inputs: Sequence[SequenceInput]) -> list[list[int]]:
        """For each input, unused ones for its last rows. No slot is overwritten, so a failed pass spoils none."""
        in_use = {_ZEROS, _SCRATCH, *self._checkpoints.states()}
        in_use.update(slot for slots in self._slots.values() for slot in slots.values())
        counts = [min(entry.num_scored, self._most_saved) for entry in inputs]
        needed = len(in_use) + sum(counts)
        if needed > self._num_slots:
            try:
                self._states.grow(needed)
            except (MemoryError, RuntimeError):
                raise InferenceError(
                    "There is no memory left for the model's states. Lower --max-batch-size."
                ) from None
            self._num_slots = needed
        free = (slot for slot in range(self._num_slots) if slot not in in_use)
        return [[next(free) for _ in range(count)] for count in counts]

    def _put_state_inputs(self, inputs: Sequence[SequenceInput], saved: list[list[int]], pad_to: int) -> None:
        """Each sequence lists the slot to read, and then those to write: one at its end, or one after every row."""
        tables = []
        for entry, slots in zip(inputs, saved, strict=True):
            unsaved = [_SCRATCH] * (len(entry.tokens) - len(slots)) if len(slots) > 1 else []
            tables.append([self._slots[entry.cache][entry.cache.length], *unsaved, *slots])
        num_padding = max(pad_to - sum(len(entry.tokens) for entry in inputs), 0)
        tables += [[_ZEROS, _SCRATCH]] * num_padding
        put = self._call.put
        put("la.block_indices", [slot for table in tables for slot in table])
        put("la.block_indices_begins", list(accumulate(map(len, tables), initial=0)))
        put("la.past_lens", [entry.cache.length for entry in inputs] + [0] * num_padding)
        put("la.cache_interval", [int(len(table) > 2) for table in tables])
