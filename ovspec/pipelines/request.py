"""One prompt on its way through the engine."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ovspec.backends.runner import Rows
from ovspec.errors import InferenceError, InputError, OvspecError
from ovspec.pipelines.results import Chunk, Result, Stats
from ovspec.sampling.options import DecodingOptions
from ovspec.sampling.sampler import TokenLogprob
from ovspec.speculation.chain import Track
from ovspec.text.text_stream import TextStream
from ovspec.utils.validation import token_list

if TYPE_CHECKING:
    from ovspec.pipelines.engine import EngineCore


class Job:
    """A request's state, which only the engine changes."""

    def __init__(
        self, track: Track, options: DecodingOptions, limit: int, text: TextStream, eos: frozenset[int]
    ) -> None:
        self.track, self.limit = track, limit
        self.proposal: list[int] | None = None
        self.is_paused = False
        self.only_reads = False  # it ends once its prompt is in the cache
        self.finish_reason: str | None = None
        self.error: OvspecError | None = None
        self.ended_on_eos = False
        self.chunks: deque[Chunk] = deque()
        self.cached_prompt_tokens: int | None = None
        self.result: Result | None = None
        self._text, self._eos_ids = text, frozenset() if options.ignore_eos else eos
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self._passes = self._drafted = 0
        self._tried: list[int] = []
        self._accepted: list[int] = []
        self._added_at = self._first_at = self._last_at = time.perf_counter()

    @property
    def written(self) -> int:
        return len(self.track.tokens) - self.track.prompt_length

    @property
    def uncached(self) -> int:
        return len(self.track.tokens) - (self.track.slot.length if self.track.slot else 0)

    @property
    def final_rows(self) -> int:
        """How many rows its slot may keep. The newest token's is left to the pass that needs its logits."""
        return len(self.track.tokens) - (not (self.only_reads and self.finish_reason))

    @property
    def token_ids(self) -> list[int]:
        return self.track.tokens[self.track.prompt_length : len(self.track.tokens) - self.ended_on_eos]

    def accept(self, drafts: Sequence[int], rows: Rows) -> None:
        """Commit the target's own picks, one at a time, for as long as the drafts foresaw them."""
        self._last_at, self.proposal = time.perf_counter(), None
        if self.written:
            self._count_pass(len(drafts))
        else:
            self._first_at = self._last_at
        sampler = self.track.sampler
        for depth in range(len(drafts) + 1):
            if not math.isfinite(rows.scores[depth]):
                raise InferenceError(
                    "The model gave NaN or infinity. Its activations probably overflowed FP16, or its weights are "
                    """damaged. Try --ov-config '{"INFERENCE_PRECISION_HINT": "f32"}' on a GPU, or use the CPU."""
                )
            token, logprob = rows.best[depth], None
            if rows.logits is not None:
                token = sampler.pick(rows.logits[depth], self.track.tokens)
                logprob = sampler.logprob(rows.logits[depth], token)
            foreseen = depth < len(drafts) and drafts[depth] == token
            if depth < len(drafts):
                self._tried[depth] += 1
                self._accepted[depth] += foreseen
            self._commit(token, foreseen, logprob)
            if self.finish_reason or not foreseen:
                return

    def _count_pass(self, drafts: int) -> None:
        self._passes += 1
        self._drafted += drafts
        for counts in (self._tried, self._accepted):
            counts += [0] * (drafts - len(counts))

    def _commit(self, token: int, from_draft: bool, logprob: TokenLogprob | None) -> None:
        self.track.tokens.append(token)
        if token in self._eos_ids:
            self.ended_on_eos = True
            self.finish("stop", Chunk("", None, from_draft))
            return
        if self.track.sampler.guide:
            self.track.sampler.guide.advance(token)
        if logprob and self._logprobs is not None:
            self._logprobs.append(logprob)
        chunk = Chunk(self._text.add(token), token, from_draft, logprob)
        if self._text.is_stopped or self.written >= self.limit:
            self.finish("stop" if self._text.is_stopped else "length", chunk)
        else:
            self._pieces.append(chunk.text)
            self.chunks.append(chunk)

    def finish(self, reason: str, last: Chunk | None = None) -> None:
        last = last or Chunk("", None)
        self._pieces.append(last.text + self._text.flush())
        text = "".join(self._pieces)
        self.result = Result(text, self.token_ids, self.track.prompt_length, reason, self.stats(), self._logprobs)
        self.chunks.append(Chunk(self._pieces[-1], last.token_id, last.from_draft, last.logprob, reason, self.result))
        self.finish_reason, self.track.lookup = reason, None

    def fail(self, error: Exception) -> None:
        if not isinstance(error, OvspecError):
            cause, error = error, InferenceError(f"Picking a token failed with {type(error).__name__}: {error}")
            error.__cause__ = cause
        self.error, self.finish_reason = error, "cancelled"

    def stats(self) -> Stats:
        decoded, seconds = max(self.written - 1, 0), self._last_at - self._first_at
        return Stats(
            target_passes=self._passes,
            drafted=self._drafted,
            accepted=sum(self._accepted),
            tokens_per_pass=decoded / self._passes if self._passes else 1.0,
            ttft_ms=1000 * (self._first_at - self._added_at),
            decode_tokens_per_s=decoded / seconds if seconds else 0.0,
            cached_prompt_tokens=self.cached_prompt_tokens or 0,
            tried_by_depth=tuple(self._tried),
            accepted_by_depth=tuple(self._accepted),
        )


class Request:
    """The caller's handle on a request, from `Engine.add_request`."""

    def __init__(self, engine: "EngineCore", job: Job) -> None:
        self._engine, self._job = engine, job

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._job.track.tokens[: self._job.track.prompt_length]

    @property
    def token_ids(self) -> list[int]:
        """The answer so far."""
        return self._job.token_ids

    @property
    def is_decoding(self) -> bool:
        """Whether it has its first token and is not finished, so that it can take drafts."""
        return self._job.written > 0 and not self.is_finished

    @property
    def is_finished(self) -> bool:
        return self._job.finish_reason is not None

    @property
    def error(self) -> OvspecError | None:
        """Why this request failed, if it did. `result` raises it."""
        return self._job.error

    def set_draft_tokens(self, token_ids: Sequence[int]) -> None:
        """Propose what follows `token_ids` of this request, in place of the drafter's next step. `[]` withdraws it."""
        engine = self._engine
        drafts = token_list("The proposal", token_ids, engine.vocab_size)
        if len(drafts) > engine.max_draft_tokens_per_step:
            raise InputError(
                f"{len(drafts)} drafts are too many: max_draft_tokens_per_step is {engine.max_draft_tokens_per_step}."
            )
        with engine._between_steps():
            if not self.is_decoding:
                raise InputError("Only a request that is decoding takes drafts. Check request.is_decoding first.")
            self._job.proposal = drafts or None

    def take_chunks(self) -> list[Chunk]:
        """The chunks that have come since the last call."""
        chunks = self._job.chunks
        return [chunks.popleft() for _ in range(len(chunks))]

    def cancel(self) -> None:
        """End it now and free its cache. What it has written stays in `result`."""
        with self._engine._between_steps():
            self._engine._cancel(self._job)

    def result(self) -> Result:
        """The finished answer. If there is none yet, this steps the engine until there is."""
        while not self.is_finished:
            self._engine.step()
        if self._job.error:
            raise self._job.error
        assert self._job.result is not None
        return self._job.result
