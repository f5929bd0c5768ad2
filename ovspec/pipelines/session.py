"""Token-by-token stepping. The engine runs ahead by whole passes, and the session hands the tokens out singly."""

import secrets
import threading
import weakref
from collections import abc

from ovspec.errors import InputError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.images import images_of, with_images
from ovspec.pipelines.results import Step
from ovspec.pipelines.sequence import Sequence
from ovspec.pipelines.stats import Stats
from ovspec.sampling.options import DecodingOptions
from ovspec.utils.validation import token_list

_CANCELLED = Step(None, "", True, finish_reason="cancelled")


class Session:
    """Each `prefill` starts a new answer after everything so far, under the same decoding options."""

    def __init__(self, engine: EngineCore, options: DecodingOptions) -> None:
        if options.needs_template:
            raise InputError("A session takes token ids as they are. Apply the template with `pipe.encode(...)`.")
        self._open_engine: EngineCore | None = engine
        self._options = options.replace(seed=secrets.randbits(63)) if options.seed is None else options
        self._tokens: list[int] = []
        self._sequence: Sequence | None = None
        self._on_drop: weakref.finalize | None = None  # frees the sequence's cache if the session is dropped
        self._stop = threading.Event()
        engine.processor.prepare([0], options.replace(max_new_tokens=1), 1)  # a bad grammar is refused now

    @property
    def _engine(self) -> EngineCore:
        if self._open_engine is None:
            raise InputError("This session has been closed. Start another with pipe.session().")
        return self._open_engine

    @property
    def token_ids(self) -> list[int]:
        """All that was prefilled or handed out."""
        return with_images(self._tokens, images_of(self._sequence and self._sequence.image_prompt))

    @property
    def position(self) -> int:
        return len(self._tokens)

    @property
    def stats(self) -> Stats | None:
        """Of the current answer, tokens that wait to be handed out included."""
        return self._sequence.stats.read() if self._sequence else None

    def prefill(self, token_ids: abc.Sequence[int]) -> None:
        """Append tokens and run the model over them."""
        engine = self._engine
        new_images = [image.moved_by(len(self._tokens)) for image in images_of(token_ids)]
        vocab_size = engine.bundle.config.vocab_size
        added = list(token_ids) if new_images else token_list("prefill's argument", token_ids, vocab_size)
        if not added:
            raise InputError("There is nothing to prefill. Give at least one token id.")
        tokens = self._tokens + added
        images = [*images_of(self._sequence and self._sequence.image_prompt), *new_images]
        sequence = engine.processor.prepare(with_images(tokens, images), self._options, engine.max_context)
        self._stop.clear()  # before the long part, so that a stop during it counts
        # The last token waits for `decode_one`, whose pass needs its logits. The cache keeps the others.
        if before_last := tokens[:-1]:
            self._read(with_images(before_last, images))
        sequence.caller = weakref.ref(self)
        self._drop_sequence()
        # In one statement, so that Ctrl-C cannot part them.
        self._tokens, self._sequence = tokens, sequence
        self._on_drop = weakref.finalize(self, engine.abandon, sequence)

    def _read(self, tokens: list[int]) -> None:
        """If it is stopped halfway, the next pass that needs the rest reads it."""
        prefill = self._engine.processor.prepare(tokens, DecodingOptions(cache_salt=self._options.cache_salt), 1)
        prefill.is_prefill_only = True
        try:
            self._engine.submit(prefill)
            while not (prefill.finish_reason or self._stop.is_set()):
                self._engine.step()
        finally:
            self._engine.cancel(prefill)
        self._engine.result(prefill)

    def decode_one(self) -> Step:
        engine = self._engine
        sequence = self._sequence
        if sequence is None:
            raise InputError("The session is empty. Call prefill before decode_one.")
        # Chunks are read by position and stay where they are, so that Ctrl-C cannot lose one.
        index = len(self._tokens) - sequence.prompt_length
        if index and (reason := sequence.chunks[index - 1].finish_reason):
            return Step(None, "", True, finish_reason=reason)
        if self._stop.is_set():
            self._drop_sequence()
            return _CANCELLED
        engine.pull(sequence, index + 1)
        if index == sequence.num_generated:  # as when the model has been closed
            return _CANCELLED
        chunk = sequence.chunks[index]
        token = sequence.tokens[len(self._tokens)]
        reason = chunk.finish_reason
        step = Step(token, chunk.text, bool(reason), chunk.token_id is None, reason, chunk.from_draft, chunk.logprob)
        self._tokens.append(token)
        return step

    def stop(self) -> None:
        """Make the next step the last. Any thread may call it, even in a prefill. `prefill` or `reset` undoes it."""
        self._stop.set()

    def reset(self) -> None:
        self._drop_sequence()
        self._sequence = None
        self._tokens = []
        self._stop.clear()

    def close(self) -> None:
        """Free its cache, and let go of the model. The pipeline stays open for as long as it is referred to."""
        self.reset()
        self._open_engine = None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drop_sequence(self) -> None:
        if self._sequence:
            self._engine.cancel(self._sequence)
        if self._on_drop:
            self._on_drop.detach()
