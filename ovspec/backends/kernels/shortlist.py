"""The part of a large vocabulary that a draft scores. Its LM head would otherwise be most of its pass.

Merges are numbered by frequency, so that part is the low ids, with single characters and the text's own tokens.
"""

import string
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from weakref import WeakKeyDictionary

import numpy as np

from ovspec.backends.runner import SequenceCache
from ovspec.text.tokenizer import Tokenizer

FREQUENT_TOKENS = 32_768
LARGE_VOCABULARY = 3 * FREQUENT_TOKENS  # below which too little is saved
_MOST_RARE_SHARE = 0.25  # of a text's tokens. Beyond it the text is in another language, and gets them all


@dataclass
class _Seen:
    has_tile: np.ndarray
    num_tokens: int = 0
    num_rare: int = 0


class Shortlist:
    def __init__(self, vocab_size: int, tile: int, tokenizer: Tokenizer) -> None:
        """It goes by whole tiles of the LM head."""
        self._tile = tile
        self._common = np.zeros(vocab_size // tile + 1, bool)  # the last stands for those past the whole tiles
        self._common[: FREQUENT_TOKENS // tile] = True
        characters = [tokenizer.encode(character)[-1:] for character in string.printable]
        self._common[self._tiles_of([*tokenizer.eos_ids, *(token for ids in characters for token in ids)])] = True
        self._seen: WeakKeyDictionary[SequenceCache, _Seen] = WeakKeyDictionary()

    def tiles(self, texts: Iterable[tuple[SequenceCache, list[int]]]) -> np.ndarray | None:
        """For each cache with its new tokens. None if the whole vocabulary is needed."""
        seen = [self._read(cache, tokens) for cache, tokens in texts]
        if any(text.num_rare > _MOST_RARE_SHARE * text.num_tokens for text in seen):
            return None
        return np.flatnonzero(np.logical_or.reduce([text.has_tile for text in seen])[:-1])

    def token_ids(self, tiles: np.ndarray) -> np.ndarray:
        return (tiles[:, None] * self._tile + np.arange(self._tile)).ravel()

    def _read(self, cache: SequenceCache, new_tokens: list[int]) -> _Seen:
        if cache not in self._seen:
            self._seen[cache] = _Seen(self._common.copy())
            new_tokens = cache.tokens + new_tokens
        seen = self._seen[cache]
        tiles = self._tiles_of([token for token, _ in groupby(new_tokens)])  # an image's run counts once
        seen.has_tile[tiles] = True
        seen.num_tokens += len(tiles)
        seen.num_rare += int(np.count_nonzero(~self._common[tiles]))
        return seen

    def _tiles_of(self, tokens: list[int]) -> np.ndarray:
        return np.minimum(np.array(tokens, int) // self._tile, len(self._common) - 1)
