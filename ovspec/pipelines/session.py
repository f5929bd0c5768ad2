"""Token-by-token stepping. The engine runs ahead by whole passes, and the session hands the tokens out singly."""

import secrets
import threading
import weakref
from collections.abc import Sequence

from ovspec.errors import InputError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.request import Job, Request
from ovspec.pipelines.results import Stats, Step
from ovspec.sampling.options import DecodingOptions
from ovspec.utils.validation import token_list


class Session:
    """Each `prefill` starts a new answer after everything so far, under the same decoding options."""

    def __init__(self, engine: EngineCore, options: DecodingOptions) -> None:
        if options.system is not None or options.template_switches:
            raise InputError("A session takes token ids as they are. Apply the template with `pipe.encode(...)`.")
        self._engine = engine
        self._options = options.replace(seed=secrets.randbits(63)) if options.seed is None else options
        self._tokens: list[int] = []
        self._job: Job | None = None
        self._finish_reason: str | None = None
        self._on_drop: weakref.finalize | None = None  # frees the job's cache if the session is dropped
        self._stop = threading.Event()
        engine._prepare([0], options.replace(max_new_tokens=1), 1)  # a bad grammar is refused now

    @property
    def token_ids(self) -> list[int]:
        """All that was prefilled or handed out."""
        return list(self._tokens)

    @property
    def position(self) -> int:
        return len(self._tokens)

    @property
    def stats(self) -> Stats | None:
        """Of the current answer, tokens that wait to be handed out included."""
        return self._job.stats() if self._job else None

    def prefill(self, token_ids: Sequence[int]) -> None:
        """Append tokens and run the model over them."""
        engine = self._engine
        added = token_list("prefill's argument", token_ids, engine.vocab_size)
        if not added:
            raise InputError("There is nothing to prefill. Give at least one token id.")
        job = engine._prepare(self._tokens + added, self._options, engine.max_context)
        self._stop.clear()  # before the long part, so that a stop during it counts
        # The last token waits for `decode_one`, whose pass needs its logits. The cache keeps the others.
        if before_last := job.track.tokens[:-1]:
            self._read(before_last)
        self._drop_job()
        self._tokens, self._job, self._finish_reason = list(job.track.tokens), job, None
        self._on_drop = weakref.finalize(self, engine._abandon, job)

    def _read(self, tokens: list[int]) -> None:
        """If it is stopped halfway, the next pass that needs the rest reads it."""
        reading = self._engine._prepare(tokens, DecodingOptions(), 1)
        reading.only_reads = True
        request = self._engine._submit(reading)
        try:
            while not (request.is_finished or self._stop.is_set()):
                self._engine.step()
        finally:
            request.cancel()
        request.result()

    def decode_one(self) -> Step:
        job = self._job
        if job is None:
            raise InputError("The session is empty. Call prefill before decode_one.")
        if self._stop.is_set() and not self._finish_reason:
            self._drop_job()
            self._finish_reason = "cancelled"
        if self._finish_reason:
            return Step(None, "", True, finish_reason=self._finish_reason)
        chunk = self._engine._next_chunk(job)
        token = job.track.tokens[len(self._tokens)]
        self._tokens.append(token)
        self._finish_reason = reason = chunk.finish_reason
        return Step(token, chunk.text, bool(reason), chunk.token_id is None, reason, chunk.from_draft, chunk.logprob)

    def stop(self) -> None:
        """Make the next step the last. Any thread may call it, even in a prefill. `prefill` or `reset` undoes it."""
        self._stop.set()

    def reset(self) -> None:
        self._drop_job()
        self._tokens, self._job, self._finish_reason = [], None, None
        self._stop.clear()

    def _drop_job(self) -> None:
        if self._job:
            Request(self._engine, self._job).cancel()
        if self._on_drop:
            self._on_drop.detach()
