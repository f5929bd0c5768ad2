"""Tokens to text as they come, holding back half characters."""

import codecs
from collections.abc import Sequence
from functools import partial

from ovspec.text.codec import REPLACEMENT
from ovspec.text.tokenizer import Tokenizer

_MAX_HELD_TOKENS = 8  # a character has four bytes at most, so beyond this the bytes are just invalid
_CONTEXT_TOKENS = 4  # enough to hold the start of the last character


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = (), *, skip_special_tokens: bool = True) -> None:
        """`context` is what the text continues: some tokenizers drop the space before a text's first word."""
        self._decode = partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        context = context[-_CONTEXT_TOKENS:]
        # A plain word stands in for the context, which may be cut inside a character. A byte-fallback
        # decoder would then turn every byte that follows into U+FFFD too.
        word = tokenizer.encode("a", add_special_tokens=False) if context and self._decode(context) else []
        self._window = [*word, *_unfinished_character(tokenizer, context)]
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


def _unfinished_character(tokenizer: Tokenizer, context: Sequence[int]) -> Sequence[int]:
    """The tokens of a character that the context begins and does not end. A prompt of token ids can do that."""
    for start in reversed(range(len(context))):
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        text = decoder.decode(b"".join(map(tokenizer.token_bytes, context[start:])))
        pending, _ = decoder.getstate()
        if pending:
            return context[start:]
        if text:
            break
    return ()
