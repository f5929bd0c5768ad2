"""Tells a thinking model's reasoning from its answer, token by token."""

from collections.abc import Sequence

from ovspec.chat.thoughts import Phase
from ovspec.text.tokenizer import Tokenizer
from ovspec.utils.sequences import common_prefix_length


class Reasoning:
    is_inline = True  # an answer's `text` has the reasoning too, between its markers
    recipient = None

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._markers = tokenizer.thought_markers
        self._is_thinking = tokenizer.phase_after(prompt) is Phase.THINKING
        self._has_answer = False
        self._follows_marker = tokenizer.breaks_line_after(prompt)
        self._label = ""  # what is still to come of the start marker

    @property
    def is_answering(self) -> bool:
        return not (self._is_thinking or self._follows_marker)

    def split(self, token: int, text: str) -> tuple[str, str]:
        """A token's text as reasoning and as answer. The markers, and the line breaks after them, are neither."""
        markers = self._markers
        if markers and token == markers.start and not (self._has_answer or self._is_thinking):
            self._is_thinking = self._follows_marker = True
            self._label = markers.label
            return "", ""
        if markers and token == markers.end and self._is_thinking:
            self._is_thinking = False
            self._follows_marker = True
            self._label = ""
            return text.removesuffix(markers.end_text), ""
        if not text:  # a special token, such as a call's tag, or a part of a character
            self._follows_marker = False
        if self._label:
            shared = text[: common_prefix_length(self._label, text)]
            text = text.removeprefix(shared)
            self._label = "" if text else self._label.removeprefix(shared)
        if self._follows_marker:
            text = text.lstrip("\n")
            self._follows_marker = not text
        if self._is_thinking:
            return text, ""
        self._has_answer |= bool(text.strip())
        return "", text
