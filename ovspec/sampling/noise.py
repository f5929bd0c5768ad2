"""Gumbel noise as a pure function of a key and a token id, so that there is no random state to roll back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# 24-bit noise lies between -2.82 and 16.64, so a token further than this below the top cannot win.
REACH = 19.5

_WORD, _LONG = 0xFFFFFFFF, 0xFFFFFFFFFFFFFFFF
_GOLDEN = 0x9E3779B97F4A7C15
_CONTEXT_DOMAIN, _TOKEN_DOMAIN = 0x574D4358, 0x574D544B
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_SCALAR_LIMIT = 6  # for this few counters, Python's integers beat NumPy's call overhead


def uniform(words: np.ndarray) -> np.ndarray:
    return (((words >> 8) + 1) / (2**24 + 1)).astype(np.float32)


def gumbel(words: np.ndarray) -> np.ndarray:
    return -np.log(-np.log(uniform(words)))


def seeded_words(seed: int, position: int, token_ids: np.ndarray) -> np.ndarray:
    """32 random bits for each token: SplitMix64, on a stream of its own for each seed and position."""
    stream = _mix((_mix(seed & _LONG) + (position + 1) * _GOLDEN) & _LONG)
    return _mix(token_ids.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(stream)) >> 32


def _mix(value: Any) -> Any:
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _LONG
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _LONG
    return value ^ (value >> 31)


def philox(counter: Sequence[int], key: tuple[int, int]) -> tuple[int, int, int, int]:
    """Philox4x32-10."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        first, second = _MULTIPLIERS[0] * c0, _MULTIPLIERS[1] * c2
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second & _WORD, (first >> 32) ^ c3 ^ k1, first & _WORD
        k0, k1 = (k0 + _KEY_STEPS[0]) & _WORD, (k1 + _KEY_STEPS[1]) & _WORD
    return c0, c1, c2, c3


def _philox_many(first_words: np.ndarray, other_words: Sequence[int], key: tuple[int, int]) -> np.ndarray:
    """`philox` for many counters that differ in their first word, in place and with both halves in each call."""
    words = np.empty((4, len(first_words)), np.uint64)
    words[0], words[1:] = first_words, np.array(other_words, np.uint64)[:, None]
    even, odd, products = words[0::2], words[1::2], np.empty((2, len(first_words)), np.uint64)
    multipliers = np.array(_MULTIPLIERS, np.uint64)[::-1, None]
    keys = ((np.array(key, np.int64) + np.arange(10)[:, None] * np.array(_KEY_STEPS)) & _WORD).astype(np.uint64)[
        :, :, None
    ]
    for round_key in keys:
        np.multiply(even[::-1], multipliers, out=products)
        np.right_shift(products, 32, out=even)
        even ^= odd
        even ^= round_key
        np.bitwise_and(products, _WORD, out=odd)
    return words


def watermark_words(key: int, context: Sequence[int], token_ids: np.ndarray) -> np.ndarray:
    """vLLM's `philox4x32-10-v1`: 32 bits for each token after `context`, in which -1 is padding."""
    low, high = key & _WORD, key >> 32
    state = (_CONTEXT_DOMAIN, len(context), 0, 0)
    for offset in range(0, len(context), 4):
        block = [context[offset + i] & _WORD if offset + i < len(context) else _WORD - i for i in range(4)]
        state = philox([word ^ lane for word, lane in zip(state, block, strict=True)], (low ^ offset, high))
    token_key = (low ^ state[3], high ^ _TOKEN_DOMAIN)
    if len(token_ids) <= _SCALAR_LIMIT:
        words = [philox((token >> 2, *state[:3]), token_key)[token & 3] for token in token_ids.tolist()]
        return np.array(words, np.uint64)
    # Four neighbouring tokens share a counter. Where most are wanted, each is computed once.
    counters, rows = token_ids >> 2, np.arange(len(token_ids))
    if len(token_ids) > (count := int(counters.max()) + 1):
        counters, rows = np.arange(count), counters
    return _philox_many(counters, state[:3], token_key)[token_ids & 3, rows]
