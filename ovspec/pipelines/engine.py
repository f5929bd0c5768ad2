"""The one loop: schedule, draft, verify, commit. Plain decoding is zero drafts; prefill is many uncached tokens."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ovspec.backends.runner import Feed, Rows
from ovspec.bundles.bundle import Bundle
from ovspec.errors import InferenceError, InputError
from ovspec.pipelines.loading import Loaded
from ovspec.pipelines.options import RunOptions
from ovspec.pipelines.prompts import Prompt, encode_prompt
from ovspec.pipelines.request import Job, Request
from ovspec.pipelines.results import Chunk
from ovspec.pipelines.scheduler import Scheduler, Work
from ovspec.sampling.options import DecodingOptions
from ovspec.sampling.sampler import Sampler
from ovspec.speculation.chain import Track
from ovspec.text.text_stream import TextStream
from ovspec.utils.validation import token_list

if TYPE_CHECKING:
    from ovspec.sampling.grammar import Grammars

DEFAULT_NEW_TOKENS = 512


@dataclass
class TimeSplit:
    """Seconds, summed over the steps that had no prefill in them."""

    draft: float = 0.0
    verify: float = 0.0
    total: float = 0.0


class EngineCore:
    def __init__(self, bundle: Bundle, loaded: Loaded) -> None:
        self.tokenizer = bundle.tokenizer
        self.model_path = bundle.target.parent if bundle.manifest else bundle.target
        self.vocab_size = bundle.config.vocab_size
        self.max_context = loaded.max_context
        self.max_draft_tokens_per_step = loaded.max_drafts
        self.description = loaded.description
        self._bundle, self._runner, self._speculator = bundle, loaded.runner, loaded.speculator
        self._scheduler = Scheduler(loaded.runner, loaded.speculator.release)
        self._time = TimeSplit()
        self._on_features: Callable[[Job, np.ndarray], None] | None = None
        self._lock = threading.RLock()
        self._is_stepping = False
        self._lock_depth = 0
        self._abandoned: deque[Job] = deque()

    def add_request(self, prompt: Prompt, **options: Any) -> Request:
        """Queue a prompt (text, messages or token ids) with its decoding options. Bad ones are refused here."""
        return self._submit(self._prepare(prompt, self._parse(options), DEFAULT_NEW_TOKENS))

    def has_pending_requests(self) -> bool:
        return self._scheduler.has_work

    def step(self) -> None:
        """One pass of the target for every request that has room. If it raises, it can be called again."""
        with self._between_steps():
            self._is_stepping = True
            try:
                self._step()
            finally:
                self._is_stepping = False

    @property
    def blocks_in_use(self) -> int:
        """Blocks of the target's and the draft's paged caches that requests hold."""
        model = self._speculator.model
        return self._runner.used_blocks + (model.runner.used_blocks if model else 0)

    def clear_cache(self) -> None:
        """Forget the prefixes that finished requests left behind."""
        with self._between_steps():
            self._runner.forget()
            if self._speculator.model:
                self._speculator.model.runner.forget()

    def _step(self) -> None:
        started, inferred = time.perf_counter(), self._infer_seconds()
        plan, spare = self._scheduler.plan()
        if not plan:
            return
        least_rows = self._draft(plan)
        if not self._scheduler.fit_drafts(plan, spare):
            least_rows = 0  # padding would only take the place of the drafts that were shed
        drafted = time.perf_counter()
        try:
            outputs = self._runner.run([_feed(work) for work in plan], least_rows)
            for work, rows in zip(plan, outputs, strict=True):
                self._commit(work, rows)
        finally:  # even after Ctrl-C, no slot may keep a row that its text lacks
            for work in plan:
                self._settle(work)
        self._speculator.observe(max(sum(work.rows for work in plan), least_rows), time.perf_counter() - drafted)
        if all(work.count == 1 for work in plan):
            verify, draft = (now - before for now, before in zip(self._infer_seconds(), inferred, strict=True))
            self._time.verify += verify
            self._time.draft += draft
            self._time.total += time.perf_counter() - started

    def _draft(self, plan: list[Work]) -> int:
        """Give the work its drafts. Returns the row count that the pass should be padded to."""
        drafting: list[Work] = []
        wanted: list[tuple[Track, int]] = []
        for work in plan:
            job = work.job
            limit = min(self.max_draft_tokens_per_step, job.limit - job.written - 1)
            if job.written and work.count == job.uncached:
                if job.proposal is not None:
                    work.drafts = job.proposal[:limit]
                elif work.count == 1:
                    drafting.append(work)
                    wanted.append((job.track, limit))
        other_rows = sum(work.rows for work in plan) - len(wanted)
        proposals, least_rows = self._speculator.propose(wanted, len(plan), other_rows)
        for work, drafts in zip(drafting, proposals, strict=True):
            work.drafts = drafts
        return least_rows

    def _commit(self, work: Work, rows: Rows) -> None:
        job = work.job
        if job.uncached > 0:
            return  # more of its prompt is to come
        try:
            if job.only_reads:
                job.finish("length")
            else:
                job.accept(work.drafts, rows)
        except Exception as error:  # one bad request, or its caller's processor, fails alone
            job.fail(error)
        except BaseException:
            job.fail(InferenceError("This request was interrupted in the middle of a token. Start it again."))
            raise

    def _settle(self, work: Work) -> None:
        job = work.job
        self._runner.keep(work.slot, min(work.slot.length, job.final_rows))
        if job.finish_reason:
            if self._on_features and not job.error:
                self._on_features(job, self._runner.features(work.slot, 0, work.slot.length))
            self._scheduler.remove(job)
            if isinstance(job.error, InferenceError):
                self._runner.forget()  # its cached rows may hold NaN

    def _infer_seconds(self) -> tuple[float, float]:
        model = self._speculator.model
        return self._runner.infer_seconds, model.runner.infer_seconds if model else 0.0

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        with self._lock:
            if self._is_stepping:
                raise InputError("The engine cannot be changed from inside its own step, as from a logit processor.")
            self._lock_depth += 1
            try:
                yield
            finally:
                while self._lock_depth == 1 and self._abandoned:
                    self._cancel(self._abandoned.popleft())
                self._lock_depth -= 1

    def _cancel(self, job: Job) -> None:
        if not job.finish_reason:
            job.finish("cancelled")
            self._scheduler.remove(job)

    def _abandon(self, job: Job) -> None:
        """Cancel a job as soon as that is safe. Finalisers call this, so it may come in the middle of anything."""
        self._abandoned.append(job)
        if self._lock.acquire(blocking=False):
            try:
                if self._lock_depth == 0:
                    with self._between_steps():
                        pass
            finally:
                self._lock.release()

    def _parse(self, options: dict[str, Any]) -> DecodingOptions:
        RunOptions.refuse_any(options, "is set on loading. Give it to Pipeline(...) or Engine(...).")
        return DecodingOptions.parse(options, self._bundle.generation_config)

    def _prepare(self, prompt: Prompt, options: DecodingOptions, default_limit: int) -> Job:
        """Everything that can refuse a request. It changes nothing, so it needs no lock."""
        tokens = encode_prompt(prompt, options, self.tokenizer, self.vocab_size, self.max_context)
        token_list("logit_bias", list(options.logit_bias), self.vocab_size)
        capacity = self._runner.capacity
        room = min(self.max_context - len(tokens), capacity + 1 - len(tokens))
        limit = min(options.max_new_tokens or min(default_limit, room), self.max_context - len(tokens))
        if not 0 < limit <= room:
            raise InputError(
                f"This request needs room for {len(tokens) + max(limit, 1)} tokens, and the KV cache holds {capacity}. "
                "Shorten the prompt or max_new_tokens, or raise cache_tokens."
            )
        guide = self._grammars.start(options, tokens) if options.is_guided else None
        track = Track(tokens, len(tokens), Sampler(options, len(tokens), guide))
        is_complete = guide.is_complete if guide else None
        text = TextStream(self.tokenizer, options.stop, tokens, continues_prompt=options.raw, is_complete=is_complete)
        return Job(track, options, limit, text, self.tokenizer.eos_ids)

    def _submit(self, job: Job) -> Request:
        with self._between_steps():
            job.is_paused = False
            if not job.finish_reason:  # another thread's step may just have ended it
                self._scheduler.add(job)
        return Request(self, job)

    def _next_chunk(self, job: Job) -> Chunk:
        """Step for a caller who pulls tokens. In between the job is paused, so that no other waits for it."""
        try:
            while not job.chunks and not job.error:
                self._submit(job)
                self.step()
        finally:
            with self._lock:  # another thread's step must see one state from its start to its end
                job.is_paused = True
        if job.error and not job.chunks:
            raise job.error
        return job.chunks.popleft()

    @cached_property
    def _grammars(self) -> "Grammars":
        from ovspec.sampling.grammar import Grammars

        return Grammars(self.tokenizer, self.vocab_size)


def _feed(work: Work) -> Feed:
    track, start = work.job.track, work.slot.length
    tokens = track.tokens
    fed = tokens[start : start + work.count] + work.drafts
    wants_logits = track.sampler.needs_logits and start + work.count == len(tokens)
    return Feed(work.slot, fed, len(work.drafts) + 1, wants_logits, is_prompt=start + 1 < track.prompt_length)
