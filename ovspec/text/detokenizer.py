"""Tokens to text as they come, holding back half characters."""

from collections.abc import Sequence
from functools import partial

from ovspec.text.codec import REPLACEMENT
from ovspec.text.tokenizer import Tokenizer

_MAX_HELD_TOKENS = 8  # a character has four bytes at most, so beyond this the bytes are just invalid
_CONTEXT_TOKENS = 4


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = (), *, skip_special_tokens: bool = True) -> None:
        """`context` is what the text continues: some tokenizers drop the space before a text's first word."""
        self._decode = partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._window = list(context[-_CONTEXT_TOKENS:])
        self._lead = len(self._window)
        self._shown = len(self._decode(self._window).rstrip(REPLACEMENT))

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        self._window.append(token)
        decoded = self._decode(self._window)
        complete = decoded.rstrip(REPLACEMENT)
        if complete != decoded and len(self._window) - self._lead > _MAX_HELD_TOKENS and len(complete) <= self._shown:
            complete = decoded[:-1]
        new = complete[self._shown :]
        self._shown += len(new)
        if complete == decoded and new:
            del self._window[: self._lead]
            self._lead = len(self._window)
            self._shown = len(self._decode(self._window))
        return new
