"""The Philox-Gumbel watermark: which context keys a token's noise, and the test that finds the mark again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovspec.errors import InputError
from ovspec.sampling import noise
from ovspec.utils.validation import check_fraction, check_integer, is_integer, token_list

MAX_KEY = 2**64 - 1
MAX_CONTEXT_WIDTH = 1024

Context = tuple[int, ...]


def check_key(key: object) -> None:
    # The message leaves the value out: a mistyped key is still nearly the secret.
    if not (is_integer(key) and 0 <= key <= MAX_KEY):  # type: ignore[operator]
        raise InputError("The watermark key must be a whole number from 0 to 2**64 - 1.")


def _context(tokens: Sequence[int], start: int, position: int, width: int) -> Context:
    known = tuple(tokens[max(start, position - width) : position])
    return (-1,) * (width - len(known)) + known


class Watermark:
    """Keyed noise for one answer. A repeated context would repeat its noise, and could trap the text in a loop."""

    def __init__(self, key: int, width: int, deduplicate: str, history: int, prompt_length: int) -> None:
        self._key, self._width, self._deduplicate = int(key), width, deduplicate
        self._history, self._prompt_length = history or math.inf, prompt_length
        self._start = 0 if deduplicate == "all" else prompt_length
        self._indexed = self._start
        self._last_seen: dict[Context, int] = {}

    def words(self, tokens: Sequence[int], committed: int, token_ids: np.ndarray) -> np.ndarray | None:
        """Noise for the token after `tokens`, of which all past `committed` are drafts; None where it goes unmarked."""
        context = _context(tokens, self._prompt_length, len(tokens), self._width)
        if self._deduplicate == "all" and len(tokens) - self._prompt_length < self._width:
            return None
        if self._deduplicate != "none" and self._is_repeat(context, tokens, committed):
            return None
        return noise.watermark_words(self._key, context, token_ids)

    def _is_repeat(self, context: Context, tokens: Sequence[int], committed: int) -> bool:
        for position in range(self._indexed, committed):
            self._last_seen[_context(tokens, self._start, position, self._width)] = position
        self._indexed = committed
        last = self._last_seen.get(context)
        for position in range(committed, len(tokens)):
            if _context(tokens, self._start, position, self._width) == context:
                last = position
        return last is not None and len(tokens) - last <= self._history


@dataclass(frozen=True)
class Detection:
    p_value: float
    scored_tokens: int
    is_watermarked: bool
    score: float


def detect(
    token_ids: Sequence[int],
    watermark_key: int,
    *,
    context_width: int = 4,
    deduplicate: bool = True,
    threshold: float = 0.01,
) -> Detection:
    """How likely an answer's tokens, without their prompt, are to fit the key this well by chance."""
    check_key(watermark_key)
    check_integer("context_width", context_width, 1, MAX_CONTEXT_WIDTH)
    check_fraction("threshold", threshold)
    tokens = token_list("token_ids", token_ids, 2**32 - 1)
    seen: set[Context] = set()
    score, count = 0.0, 0
    for position, token in enumerate(tokens):
        context = _context(tokens, 0, position, int(context_width))
        if deduplicate and context in seen:
            continue
        seen.add(context)
        words = noise.watermark_words(int(watermark_key), context, np.array([token]))
        score, count = score - math.log1p(-float(noise.uniform(words)[0])), count + 1
    p_value = _gamma_tail(count, score)
    return Detection(p_value, count, p_value <= threshold, score)


def _gamma_tail(count: int, total: float) -> float:
    """The chance that `count` unit exponentials sum to more than `total`."""
    if count == 0:
        return 1.0
    terms = [j * math.log(total) - math.lgamma(j + 1) for j in range(count)]
    return min(1.0, math.exp(np.logaddexp.reduce(terms) - total))
