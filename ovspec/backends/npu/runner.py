"""The static-shape runner.

The plugin compiles two graphs. A prefill restarts the cache and takes many tokens; any other call takes
a few, and its first position sets the cache's length, which is how a rollback happens.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from ovspec.backends.call import Call
from ovspec.backends.npu.sizes import StaticSizes
from ovspec.backends.runner import SequenceInput
from ovspec.backends.single import RowBuffer, SingleSequenceRunner, additive_tree_mask

# Before 2026.5 the plugin overwrites only as much of its mask as it is given, so rows that were rolled back stay
# visible unless they get explicit zeros. Later releases clear them, and refuse a mask that is longer than the text.
_KEEPS_STALE_MASK = tuple(map(int, ov.get_version().split(".")[:2])) < (2026, 5)

_ACCEPTED_ROWS_STATE = "npuw_eagle3_sampling_result"
_GUESSED_CALLS_PER_CHUNK = 4  # what a chunk of a prefill costs, until both have been timed


@dataclass(frozen=True)
class _AcceptedPath:
    """The rows of the last call that stay. The plugin packs them at the start of the next call."""

    call_rows: range
    kept_rows: list[int]


class NpuRunner(SingleSequenceRunner):
    has_static_rows = True
    takes_any_width = True

    def __init__(self, call: Call, max_context: int, sizes: StaticSizes) -> None:
        super().__init__(call, max_context)
        self.max_scored_rows = sizes.rows
        self.prefill_chunk = max_context + 2  # the plugin chunks it, and a second prefill would restart the cache
        self._sizes = sizes
        self._head_inputs = RowBuffer()  # in case a prefill has to start over
        self._longest_mask = 0  # since the last prefill
        self._prefill_end = 0  # if the last call was a prefill
        self._last_call_rows = range(0)
        self._accepted: _AcceptedPath | None = None
        self._seconds_per_chunk: float | None = None
        self._seconds_per_call: float | None = None

    def reset(self) -> None:
        super().reset()
        self._prefill_end = 0

    def _append(self, entry: SequenceInput) -> None:
        start = entry.cache.length
        if entry.hidden is not None:
            self._head_inputs.write(start, entry.hidden)
        if entry.parents:
            self._extend(entry.tokens, entry.positions(), additive_tree_mask(entry))
            return
        tokens = entry.cache.tokens + entry.tokens
        if start == 0 or self._restart_is_cheaper(start, len(tokens)):
            start = self._prefill(tokens, entry.num_scored)
        while start < len(tokens):
            # The odd rows go first, so that the last call holds every scored row.
            stop = start + ((len(tokens) - start) % self._sizes.rows or self._sizes.rows)
            self._extend(tokens[start:stop], range(start, stop))
            start = stop

    def _cut(self, length: int) -> None:
        """The next call's first position does it."""

    def _keep_only(self, rows: Sequence[int], start: int) -> None:
        call_rows = self._last_call_rows
        self._accepted = _AcceptedPath(call_rows, [*range(call_rows.start, start), *rows])

    def _restart_is_cheaper(self, start: int, stop: int) -> bool:
        sizes = self._sizes
        if stop - start <= sizes.rows:
            return False
        calls_saved = (min(stop, sizes.prompt) - start) / sizes.rows
        chunks = math.ceil(min(stop, sizes.prompt) / sizes.chunk)
        if self._seconds_per_chunk is None or self._seconds_per_call is None:
            return calls_saved > _GUESSED_CALLS_PER_CHUNK * chunks
        return calls_saved * self._seconds_per_call > chunks * self._seconds_per_chunk

    def _prefill(self, tokens: list[int], num_scored: int) -> int:
        """Restart the cache with as many of `tokens` as can go at once, and return how many that was."""
        count = len(tokens)
        last_chunk = (count - 1) % self._sizes.chunk + 1
        if count > self._sizes.prompt or last_chunk < num_scored:  # logits come from the last chunk alone
            count = min(self._sizes.prompt, count - num_scored)
        if count < 2:  # the plugin takes a single token for an ordinary call
            self._extend(tokens[:1], range(1))
            return 1
        self._accepted = None
        self._prefill_end = 0
        self._longest_mask = max(self._longest_mask, count)  # in case the call is cut short
        started = time.perf_counter()
        self._infer(tokens[:count], range(count), np.ones(count, np.int64), self._hidden(0, count))
        self._seconds_per_chunk = (time.perf_counter() - started) / math.ceil(count / self._sizes.chunk)
        self._longest_mask = count
        self._prefill_end = count
        return count

    def _extend(self, tokens: list[int], positions: Sequence[int], tree_mask: np.ndarray | None = None) -> None:
        start = positions[0]
        self._settle_prefill(start)
        self._longest_mask = max(self._longest_mask, start) if _KEEPS_STALE_MASK else start
        mask = np.ones(self._longest_mask + len(tokens), np.int64)
        mask[start : self._longest_mask] = 0
        self._report_accepted_path(start)
        self._last_call_rows = range(start, start + len(tokens))
        started = time.perf_counter()
        try:
            self._infer(tokens, positions, mask, self._hidden(start, start + len(tokens)), tree_mask)
        except BaseException:
            self._call.request.reset_state()  # a path that the plugin never read would outlive even a prefill
            raise
        self._seconds_per_call = time.perf_counter() - started

    def _settle_prefill(self, start: int) -> None:
        """The call after a prefill takes over its cache, and cannot also roll it back. So a spare call goes first."""
        end, self._prefill_end = self._prefill_end, 0
        if start < end:
            self._infer([0], [end], np.ones(end + 1, np.int64), self._hidden(0, 1))

    def _report_accepted_path(self, start: int) -> None:
        """Only now, since the cache may have been cut back, or restarted, since the path was accepted."""
        accepted, self._accepted = self._accepted, None
        if accepted is None or start <= accepted.call_rows.start:
            return
        kept = accepted.kept_rows[: start - accepted.call_rows.start]
        flags = [row in kept for row in accepted.call_rows]
        state = next(state for state in self._call.request.query_state() if state.name == _ACCEPTED_ROWS_STATE)
        state.state = ov.Tensor(np.array([len(flags), len(kept), *flags], np.int64))

    def _hidden(self, start: int, stop: int) -> np.ndarray | None:
        return self._head_inputs.data[start:stop] if self._call.is_head else None
