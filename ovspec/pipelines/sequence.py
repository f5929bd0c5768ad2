"""The engine's one record of a request: its text, its cache, this step's drafts, and its output."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from ovspec.backends.image_rows import NO_IMAGES
from ovspec.backends.runner import SequenceCache, SequenceInput, SequenceOutput
from ovspec.errors import InferenceError, OvspecError
from ovspec.pipelines.images import ImagePrompt
from ovspec.pipelines.results import Chunk, Result
from ovspec.pipelines.stats import StatsRecorder
from ovspec.sampling.options import DecodingOptions
from ovspec.sampling.sampler import Sampler, TokenLogprob
from ovspec.speculation.prediction import Prediction
from ovspec.speculation.tree import DraftTree
from ovspec.speculation.verify import verify
from ovspec.text.text_stream import TextStream

_NO_DRAFTS = DraftTree(root_token=0)


class Sequence:
    """Only the engine changes it, once it has been submitted."""

    def __init__(
        self,
        prompt: list[int],
        max_new_tokens: int,
        options: DecodingOptions,
        sampler: Sampler,
        text: TextStream,
        eos_ids: frozenset[int],
        prediction: Prediction | None = None,
    ) -> None:
        self.tokens = prompt  # and then what has been committed
        self.prompt_length = len(prompt)
        self.max_new_tokens = max_new_tokens
        self.options = options
        self.max_drafts = options.max_draft_tokens
        self.sampler = sampler
        self.prediction = prediction
        self.cache_scope = options.cache_scope
        self.is_prefill_only = False  # it ends once its prompt is in the cache
        self.wants_features = False  # the target's, for training. They are in `features` once it has ended
        self.wants_prompt_logprobs = False
        self.is_enough: Callable[[str], bool] | None = None  # gets each token's text, and may end the answer there
        self.is_paused = False  # its caller pulls tokens, and wants none now
        self.caller: weakref.ref[object] | None = None  # the stream or session that pulls them
        self.image_prompt: ImagePrompt | None = None  # as it was encoded, if it has images
        self.images = NO_IMAGES  # their rows, once the engine is ready for them
        self.encodings: list[Future[np.ndarray]] = []  # of those that it waits for

        self.cache: SequenceCache | None = None
        self.num_scheduled = 0  # of its uncached tokens, in this step
        self.drafts = _NO_DRAFTS  # that this step verifies
        self.proposal: DraftTree | None = None  # the caller's, for the next step

        self.chunks: deque[Chunk] = deque()
        self.stats = StatsRecorder(prediction)
        self.finish_reason: str | None = None
        self.result: Result | None = None
        self.error: OvspecError | None = None
        self.features: np.ndarray | None = None
        self.prompt_logprobs: list[TokenLogprob] = []  # from its second token on
        self.eos_logprob: TokenLogprob | None = None

        self._text = text
        self._written: list[Chunk] = []
        self._eos_ids = frozenset(options.stop_token_ids).union(() if options.ignore_eos else eos_ids)
        self._ended_on_eos = False
        self._is_torn = False  # its tokens, text and grammar are out of step, as they are while it takes a token
        self._logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self._root = len(prompt) - 1  # where this step's tree starts

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def num_remaining(self) -> int:
        return self.max_new_tokens - self.num_generated

    @property
    def num_uncached(self) -> int:
        return len(self.tokens) - (self.cache.length if self.cache else 0)

    @property
    def token_ids(self) -> list[int]:
        return self.tokens[self.prompt_length : len(self.tokens) - self._ended_on_eos]

    @property
    def is_orphaned(self) -> bool:
        return self.caller is not None and self.caller() is None

    @property
    def is_scoring(self) -> bool:
        """Whether it still needs the logits of its prompt's rows."""
        return self.wants_prompt_logprobs and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def reusable_tokens(self) -> list[int]:
        """Those whose rows may come from the prefix cache, which keeps no logits."""
        return self.tokens[: len(self.prompt_logprobs) if self.is_scoring else -1]

    def take_chunks(self) -> list[Chunk]:
        """Those that have come since the last call. Another thread may be adding more."""
        return [self.chunks.popleft() for _ in range(len(self.chunks))]

    def schedule(self, count: int) -> None:
        self.num_scheduled = count
        self.drafts = _NO_DRAFTS
        self._root = len(self.tokens) - 1

    def next_input(self) -> SequenceInput:
        assert self.cache is not None
        drafts = self.drafts
        end = self.cache.length + self.num_scheduled
        tokens = self.tokens[self.cache.length : end] + drafts.tokens[1:]
        if self.is_scoring:
            return SequenceInput(self.cache, tokens, len(tokens), wants_logits=True)
        wants_logits = self.sampler.needs_logits(self.tokens) and end == len(self.tokens)
        parents = None if drafts.is_chain else drafts.parents
        return SequenceInput(self.cache, tokens, len(drafts.tokens), wants_logits, None, parents)

    def score_prompt(self, output: SequenceOutput) -> SequenceOutput:
        """Note each row's logprob of the prompt's next token. Returns the last row, as any other prefill gives."""
        assert self.cache is not None and output.logits is not None
        start = self.cache.length - self.num_scheduled
        try:
            for row in range(len(self.prompt_logprobs), min(self.cache.length, self.prompt_length - 1)):
                _check_finite(output, row - start)
                logprob = self.sampler.logprob(output.logits[row - start], self.tokens[row + 1])
                assert logprob is not None
                self.prompt_logprobs.append(logprob)
        except Exception as error:
            self.fail(error)
        return SequenceOutput(output.top_tokens[-1:], output.top_scores[-1:], output.logits[-1:], None)

    def accept(self, output: SequenceOutput) -> None:
        """Append the target's own picks, for as long as the drafts foresaw them. A failure ends only this sequence."""
        if self.num_uncached > 0 or self.error:
            return  # more of its prompt is to come, or scoring it has failed
        if self.is_prefill_only:
            self.finish("length")
            return
        try:
            self._accept(output)
        except Exception as error:
            self.fail(error)

    def reset(self) -> None:
        """After an interrupt, it has only its tokens, and goes on from them unless it was taking one just then."""
        self.cache = None
        if self._is_torn and not self.finish_reason:
            self.fail(InferenceError("This request was interrupted in the middle of a token. Start it again."))

    def rows_to_keep(self) -> tuple[int, list[int]]:
        """The cache's rows up to this step's tree, and the accepted ones in it."""
        assert self.cache is not None
        # The newest token's row is left to the pass that needs its logits.
        final = len(self.tokens) if self.is_prefill_only and self.finish_reason else len(self.tokens) - 1
        path = self.drafts.follow(self.tokens[self._root + 1 : final])
        return min(self.cache.length, final, self._root + 1), [self._root + node for node in path]

    def finish(self, reason: str, last: Chunk | None = None) -> None:
        self._is_torn = True
        last = last or Chunk("", None)
        held = self._text.flush()
        last = replace(
            last,
            text=last.text + held.text,
            reasoning=last.reasoning + held.reasoning,
            content=last.content + held.content,
            tool_calls=last.tool_calls + held.calls,
        )
        chunks = [*self._written, last]
        if reason == "stop" and self._text.tool_calls:
            reason = "tool_calls"
        self.result = Result(
            text="".join(chunk.text for chunk in chunks),
            token_ids=self.token_ids,
            prompt_tokens=self.prompt_length,
            finish_reason=reason,
            stats=self.stats.read(),
            logprobs=self._logprobs,
            tool_calls=self._text.tool_calls,
            reasoning="".join(chunk.reasoning for chunk in chunks),
            content="".join(chunk.content for chunk in chunks),
            stop_string=self._text.stop_string,
        )
        self.chunks.append(replace(last, finish_reason=reason, result=self.result))
        self.finish_reason = reason

    def fail(self, error: Exception) -> None:
        if isinstance(error, OvspecError):
            self.error = error
        else:
            self.error = InferenceError(f"Picking a token failed with {type(error).__name__}: {error}")
            self.error.__cause__ = error
        self.finish_reason = "cancelled"

    def _accept(self, output: SequenceOutput) -> None:
        drafts = self.drafts
        self.proposal = None
        self.stats.record_pass(drafts.num_drafts, max(drafts.depths))
        for node, token in verify(drafts, lambda node: self._pick(output, node)):
            from_draft = token in drafts.children[node]
            self.stats.record_token(drafts.depths[node], bool(drafts.children[node]), from_draft)
            logprob = None if output.logits is None else self.sampler.logprob(output.logits[node], token)
            self._is_torn = True
            self._append(token, from_draft, logprob)
            self._is_torn = False
            if self.finish_reason:
                return

    def _pick(self, output: SequenceOutput, row: int) -> int:
        _check_finite(output, row)
        if output.logits is None:
            return output.top_tokens[row][0]
        return self.sampler.pick(output.logits[row], self.tokens)

    def _append(self, token: int, from_draft: bool, logprob: TokenLogprob | None) -> None:
        self.tokens.append(token)
        if token in self._eos_ids:
            self._ended_on_eos = True
            self.eos_logprob = logprob
            self.finish("stop", Chunk("", None, from_draft))
            return
        if self.sampler.guide:
            self.sampler.guide.advance(token)
        if self.prediction:
            self.prediction.advance(token)
        if logprob and self._logprobs is not None:
            self._logprobs.append(logprob)
        text, reasoning, content, calls = self._text.add(
            token, may_stop=self.num_generated > self.options.min_new_tokens
        )
        chunk = Chunk(text, token, from_draft, logprob, reasoning=reasoning, content=content, tool_calls=calls)
        if self._text.is_stopped:
            self.finish("stop", chunk)
        elif (self.is_enough and self.is_enough(text)) or self.num_remaining <= 0:
            self.finish("length", chunk)
        else:
            self._written.append(chunk)
            self.chunks.append(chunk)


def _check_finite(output: SequenceOutput, row: int) -> None:
    if not math.isfinite(output.top_scores[row][0]):
        raise InferenceError(
            "The model gave NaN or infinity. Its activations probably overflowed FP16, or its weights are "
            """damaged. Try --ov-config '{"INFERENCE_PRECISION_HINT": "f32"}' on a GPU, or use the CPU."""
        )
