"""Tells gpt-oss's reasoning from its answer. It writes messages, each with a header that names its channel."""

import re

from ovspec.text.tokenizer import Tokenizer

_RECIPIENT = re.compile(r"to=functions\.(\S+)")


class Channels:
    """It does for these models what `Reasoning` does for those with tags."""

    is_inline = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.recipient: str | None = None
        self._special_tokens = tokenizer.special_tokens
        self._header: str | None = ""  # None in a message's body
        self._is_thinking = False

    @property
    def is_answering(self) -> bool:
        return self._header is None and not self._is_thinking

    def split(self, token: int, text: str) -> tuple[str, str]:
        tag = self._special_tokens.get(token)
        if self._header is None and tag == "<|end|>":
            self._header = ""
        elif self._header is None:
            return (text, "") if self._is_thinking else ("", text)
        elif tag == "<|message|>":
            addressed = _RECIPIENT.search(self._header)
            self.recipient = addressed[1] if addressed else None
            self._is_thinking = "analysis" in self._header.split() and not addressed
            self._header = None
        else:
            self._header += " " if tag else text
        return "", ""
