"""Tells a thinking model's reasoning from its answer, token by token."""

from collections.abc import Sequence

from ovspec.text.tokenizer import THINK_END, THINK_START, Tokenizer


class Reasoning:
    is_inline = True  # an answer's `text` has the reasoning too, between its tags
    recipient = None

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._start = tokenizer.token_id(THINK_START)
        self._end = tokenizer.token_id(THINK_END)
        self._is_thinking = self._end is not None and tokenizer.opens_thought(prompt)
        self._has_answer = False
        self._follows_tag = False

    @property
    def is_answering(self) -> bool:
        return not (self._is_thinking or self._follows_tag)

    def split(self, token: int | None, text: str) -> tuple[str, str]:
        """A token's text as reasoning and as answer. The tags, and the line breaks after them, are neither."""
        if token is not None and token == self._start and not (self._has_answer or self._is_thinking):
            self._is_thinking = self._follows_tag = True
            return "", ""
        if token is not None and token == self._end and self._is_thinking:
            self._is_thinking = False
            self._follows_tag = True
            return text.replace(THINK_END, ""), ""
        if self._follows_tag:
            text = text.lstrip("\n")
            self._follows_tag = not text
        if self._is_thinking:
            return text, ""
        self._has_answer |= bool(text.strip())
        return "", text
