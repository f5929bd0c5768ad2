"""A format's tags, such as `<tool_call>`. Where one has a token, the same letters in other tokens are just text."""

import re
from collections.abc import Callable, Sequence

_FIRST_MARK = 0xD800  # lone surrogates, which no decoded text has


class Tags:
    def __init__(self, texts: Sequence[str], token_id: Callable[[str], int | None] = lambda text: None) -> None:
        self.tokens = {text: token for text in texts if (token := token_id(text)) is not None}
        self.texts = {token: text for text, token in self.tokens.items()}
        self._marks = {text: chr(_FIRST_MARK + index) for index, text in enumerate(self.tokens)}
        self._pattern = re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """The tags in a text, and what stands between them."""
        return [piece for piece in self._pattern.split(text) if piece]

    def words(self, text: str) -> list[str]:
        """The tags and other pieces of a text, around each of which a model may put blanks or none."""
        return [word for piece in self.split(text) for word in piece.split()]

    def replace(self, text: str, change: Callable[[str], str]) -> str:
        return self._pattern.sub(lambda match: change(match[0]), text)

    def marked(self, text: str) -> str:
        """As a reader sees it, with one character that no text has for each tag's token."""
        return self.replace(text, lambda tag: self._marks.get(tag, tag))
