"""The static-shape runner, for the NPU plugin's LLM path.

The plugin compiles two graphs. A prefill restarts the cache and takes many tokens; any other call takes
a few, and its first position sets the cache's length, which is how a rollback happens.
"""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov

from ovspec.backends.call import Call
from ovspec.backends.kernels.memory import round_up
from ovspec.backends.runner import Feed
from ovspec.backends.single import RowBuffer, SingleSequenceRunner

# Before 2026.5 the plugin overwrites only as much of its mask as it is given, so rows that were rolled back stay
# visible unless they get explicit zeros. Later releases clear them, and refuse a mask that is longer than the text.
_KEEPS_STALE_MASK = tuple(map(int, ov.get_version().split(".")[:2])) < (2026, 5)


@dataclass(frozen=True)
class StaticSizes:
    prompt: int  # the most that one prefill takes
    response: int
    chunk: int
    rows: int  # the most that any other call takes

    @classmethod
    def plan(cls, max_context: int, max_drafts: int) -> "StaticSizes":
        """Up to three quarters of the context for the prefill, in the multiples that the plugin rounds to."""
        rows = 1 if max_drafts == 0 else round_up(max_drafts + 1, 8)
        chunk = min(256, max(64, 1 << (max(max_context // 4, 1).bit_length() - 1)))
        prompt = max(chunk, max_context * 3 // 4 // chunk * chunk)
        return cls(prompt, round_up(max(max_context + rows - prompt, 1), 64), chunk, rows)

    def properties(self, *, has_hidden_output: bool, is_draft: bool, emulated: bool) -> dict[str, Any]:
        is_head = is_draft and has_hidden_output
        chosen: dict[str, Any] = {
            "NPU_USE_NPUW": "YES",
            "NPUW_LLM": "YES",
            "NPUW_LLM_BATCH_DIM": 0,
            "NPUW_LLM_SEQ_LEN_DIM": 2,
            "NPUW_LLM_MAX_PROMPT_LEN": self.prompt,
            "NPUW_LLM_MIN_RESPONSE_LEN": self.response,
            "NPUW_LLM_PREFILL_CHUNK_SIZE": self.chunk,
            "NPUW_LLM_MAX_GENERATION_TOKEN_LEN": self.rows,
            # With several cache sizes, a call that crosses from one to the next throws, or gives wrong logits.
            "NPUW_LLM_GENERATE_PYRAMID": "NO",
        }
        if self.rows > 1 or has_hidden_output:
            chosen["NPUW_SLICE_OUT"] = "NO"
        if has_hidden_output:
            chosen["NPUW_EAGLE"] = "YES"
        if emulated or is_head:
            chosen["NPUW_ONLINE_PIPELINE"] = "NONE"  # one layer has no repeats to partition by
            chosen["NPUW_F16IC"] = "NO"  # with FP16 between subgraphs, a prefill mismatches a type
        if is_head:  # OpenVINO 2026.5's default splits the head's attention wrongly
            chosen["NPUW_LLM_PREFILL_ATTENTION_HINT"] = "STATIC"
        if emulated:
            # The plugin's rewrite of int4 matmuls is for the NPU's compiler, and can crash the CPU's.
            chosen |= {"NPUW_DEVICES": "CPU", "NPUW_DQ": "NO"}
        return chosen


class NpuRunner(SingleSequenceRunner):
    def __init__(self, call: Call, max_context: int, sizes: StaticSizes) -> None:
        super().__init__(call, max_context)
        self.max_scored_rows = sizes.rows
        self.prefill_chunk = max_context + 2  # the plugin chunks it, and a second prefill would restart the cache
        self._sizes = sizes
        self._inputs = RowBuffer()  # a head's, in case a prefill has to start over
        self._high_water = 0  # the longest mask since the last prefill
        self._seconds_per_chunk: float | None = None
        self._seconds_per_call: float | None = None

    def _append(self, feed: Feed) -> None:
        start, tokens = feed.slot.length, feed.slot.tokens + list(feed.tokens)
        if feed.hidden is not None:
            self._inputs.write(start, feed.hidden)
        if start == 0 or self._restart_is_cheaper(start, len(tokens)):
            start = self._prefill(tokens, feed.scored)
        while start < len(tokens):
            # The odd rows go first, so that the last call holds every scored row.
            stop = start + ((len(tokens) - start) % self._sizes.rows or self._sizes.rows)
            self._extend(tokens, start, stop)
            start = stop

    def _restart_is_cheaper(self, start: int, stop: int) -> bool:
        sizes = self._sizes
        if stop - start <= sizes.rows:
            return False
        calls_saved = (min(stop, sizes.prompt) - start) / sizes.rows
        chunks = -(-min(stop, sizes.prompt) // sizes.chunk)
        if self._seconds_per_chunk is None or self._seconds_per_call is None:
            return calls_saved > 4 * chunks
        return calls_saved * self._seconds_per_call > chunks * self._seconds_per_chunk

    def _prefill(self, tokens: list[int], scored: int) -> int:
        """Restart the cache with as many of `tokens` as can go at once, and return how many that was."""
        count = len(tokens)
        last_chunk = (count - 1) % self._sizes.chunk + 1
        if count > self._sizes.prompt or last_chunk < scored:  # logits come from the last chunk alone
            count = min(self._sizes.prompt, count - scored)
        if count < 2:  # the plugin takes a single token for an ordinary call
            self._extend(tokens, 0, 1)
            return 1
        started = time.perf_counter()
        self._infer(0, tokens[:count], np.ones(count, np.int64), self._hidden(0, count))
        self._seconds_per_chunk = (time.perf_counter() - started) / -(-count // self._sizes.chunk)
        self._high_water = count
        return count

    def _extend(self, tokens: list[int], start: int, stop: int) -> None:
        self._high_water = max(self._high_water, start) if _KEEPS_STALE_MASK else start
        mask = np.zeros(self._high_water + stop - start, np.int64)
        mask[:start] = mask[self._high_water :] = 1
        started = time.perf_counter()
        self._infer(start, tokens[start:stop], mask, self._hidden(start, stop))
        self._seconds_per_call = time.perf_counter() - started

    def _hidden(self, start: int, stop: int) -> np.ndarray | None:
        return self._inputs.data[start:stop] if self._call.is_head else None

    def _cut(self, length: int) -> None:
        """The next call's first position does it."""
