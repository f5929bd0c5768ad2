"""The one sampler. A pick depends on a row of logits, the text so far and keyed noise, and on nothing else.

So a draft is right exactly when it equals the pick, and a drafter can guess the pick with the same noise.
"""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ovspec.errors import InputError, OvspecError
from ovspec.sampling import noise
from ovspec.sampling.guide import Guide
from ovspec.sampling.options import DecodingOptions
from ovspec.sampling.watermark import Watermark
from ovspec.utils.top_k import top_k

_GUESS_REACH = 6.0  # a guess may miss a long shot; it only costs that draft
_MIN_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class TokenLogprob:
    """From the model's own distribution, before temperature, penalties or a grammar."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


class Sampler:
    def __init__(
        self, options: DecodingOptions, prompt_length: int, guide: Guide | None = None, eos_ids: Collection[int] = ()
    ) -> None:
        self.guide = guide
        self._options = options
        self._prompt_length = prompt_length
        self._eos_ids = list(eos_ids)
        self._seed = secrets.randbits(64) if options.seed is None else int(options.seed)
        self._biased = np.array(list(options.logit_bias), np.int64)
        self._biases = np.array(list(options.logit_bias.values()), np.float32)
        self._watermark = None
        if options.watermark_key is not None:
            repeats = options.watermark_deduplicate, options.watermark_history
            self._watermark = Watermark(options.watermark_key, options.watermark_context_width, *repeats, prompt_length)
        penalised = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        self.shapes_drafts = bool(options.temperature or penalised or options.logit_bias or guide)
        self._reads_logits = self.shapes_drafts or bool(options.logit_processors) or options.logprobs is not None

    def needs_logits(self, tokens: Sequence[int]) -> bool:
        """Otherwise the top token is the pick."""
        return self._reads_logits or self._is_too_short(tokens)

    def _is_too_short(self, tokens: Sequence[int]) -> bool:
        return len(tokens) - self._prompt_length < self._options.min_new_tokens

    def pick(self, logits: np.ndarray, tokens: Sequence[int]) -> int:
        """The token that follows `tokens`."""
        scores = self._penalise(logits.astype(np.float32), tokens)
        for processor in self._options.logit_processors:
            try:
                scores = np.array(processor(tuple(tokens), scores), np.float32)
            except (OvspecError, MemoryError):
                raise
            except Exception as error:  # the caller's code, so the caller's to mend
                raise InputError(f"A logit processor failed with {type(error).__name__}: {error}") from error
            if scores.shape != logits.shape or not scores.max() < np.inf:
                raise InputError("A logit processor must return one row of logits, with no NaN or +inf in it.")
        if self.guide:
            scores = np.where(self.guide.allowed(), scores, -np.inf)
        if self._is_too_short(tokens):
            going_on = scores.copy()
            going_on[self._eos_ids] = -np.inf
            scores = going_on if going_on.max() > -np.inf else scores  # a grammar that is complete still ends
        if scores.max() == -np.inf:
            raise InputError("No token is left to pick: the grammar, logit_bias and processors rule out every one.")
        if not self._options.temperature:
            return int(scores.argmax())
        token_ids, noisy = self._perturb(scores, tokens, len(tokens), noise.REACH)
        return int(token_ids[noisy.argmax()])

    def guess(
        self, logits: np.ndarray, tokens: Sequence[int], drafts: Sequence[int], guide: Guide | None, count: int
    ) -> tuple[list[int], list[float]]:
        """What `pick` would give if the target agreed with a drafter's `logits`, its runners-up, and their shares."""
        text = [*tokens, *drafts]
        scores = self._penalise(logits, text)
        if guide:
            try:
                scores = np.where(guide.allowed(), scores, -np.inf)
            except InputError:  # the drafts led the grammar to a dead end, which the real text may never reach
                return [], []
        peak = scores.max()
        if peak == -np.inf:
            return [], []
        if self._options.temperature:
            token_ids, scores = self._perturb(scores, text, len(tokens), _GUESS_REACH)
        else:
            token_ids = np.flatnonzero(scores >= peak - _GUESS_REACH)
            scores = scores[token_ids]
        best, probabilities = top_k(scores, count)
        return token_ids[best].tolist(), probabilities.tolist()

    def logprob(self, logits: np.ndarray, token: int) -> TokenLogprob | None:
        count = self._options.logprobs
        if count is None:
            return None
        shifted = logits - logits.max()
        shifted -= np.log(np.exp(shifted).sum())
        top = sorted(np.argpartition(-shifted, count)[:count].tolist(), key=lambda i: (-shifted[i], i)) if count else []
        return TokenLogprob(token, float(shifted[token]), tuple((i, float(shifted[i])) for i in top))

    def _penalise(self, scores: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        options = self._options
        if options.logit_bias:
            scores[self._biased] += self._biases
        start = 0 if options.penalty_window is None else max(len(tokens) - options.penalty_window, 0)
        if options.repetition_penalty != 1:
            seen = np.array(tokens[start:], np.int64)
            values, penalty = scores[seen], options.repetition_penalty
            scores[seen] = np.where(values > 0, values / penalty, values * penalty)
        start = max(start, self._prompt_length)
        if (options.presence_penalty or options.frequency_penalty) and len(tokens) > start:
            written, counts = np.unique(tokens[start:], return_counts=True)
            scores[written] -= options.presence_penalty + options.frequency_penalty * counts
        return scores

    def _perturb(
        self, scores: np.ndarray, tokens: Sequence[int], committed: int, reach: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gumbel-max: the tokens that can win, in order of id, and their scores with noise."""
        scores /= np.float32(max(self._options.temperature, _MIN_TEMPERATURE))
        peak = scores.max()
        token_ids = np.flatnonzero(scores >= max(peak - reach, self._floor(scores, peak)))
        words = self._watermark.words(tokens, committed, token_ids) if self._watermark else None
        if words is None:
            words = noise.seeded_words(self._seed, len(tokens), token_ids)
        return token_ids, scores[token_ids] + noise.gumbel(words)

    def _floor(self, scores: np.ndarray, peak: float) -> float:
        """The lowest score that min-p, top-k and top-p keep, in that order. Ties stay."""
        options = self._options
        floor = float(peak + np.log(options.min_p)) if options.min_p else -np.inf
        if 0 < options.top_k < len(scores):
            floor = max(floor, np.partition(scores, -options.top_k)[-options.top_k])
        if options.top_p < 1:
            kept = np.sort(scores[scores >= max(floor, peak - 30)])[::-1]  # the rest weigh nothing in float32
            mass = np.exp(kept - peak).cumsum(dtype=np.float64)
            floor = kept[np.searchsorted(mass, options.top_p * mass[-1])]
        return floor
