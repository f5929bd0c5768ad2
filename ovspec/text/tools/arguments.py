"""Finds where a call's arguments end, while they stream."""

from typing import Protocol


class ArgumentsReader(Protocol):
    def add(self, text: str) -> tuple[str, str | None]:
        """The JSON that this text adds. Once the arguments have ended, also the text that follows them."""


class JsonReader:
    """The grammar has made sure that it is JSON, so it is enough to count brackets outside strings."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._is_escaped = False

    def add(self, text: str) -> tuple[str, str | None]:
        for end, character in enumerate(text, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._is_escaped = character == "\\"
                self._in_string = character != '"'
            elif character == '"':
                self._in_string = True
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
                if not self._depth:
                    return text[:end], text[end:]
        return text, None
