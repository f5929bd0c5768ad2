"""Parses text that comes in pieces. A parser is a generator, which yields whenever it needs more text."""

import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from pydantic_core import from_json

from ovspec.chat.tools.notation import PYTHON_WORDS, Notation
from ovspec.chat.tools.tags import Tags
from ovspec.utils.sequences import partial_match_start

_Result = TypeVar("_Result")
Parser = Generator[None, None, _Result]
Write = Callable[[str], object]

_WORD = re.compile(r"[\w.+-]*")
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", '"': '"', "'": "'", "\\": "\\", "/": "/"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HIGH_SURROGATES = range(0xD800, 0xDC00)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaping(write: Write) -> Write:
    """Takes the pieces of a string, and writes them as they stand between JSON's quotes."""
    return lambda text: write(as_json(text)[1:-1])


class Scanner:
    """Its parsers raise `ValueError` at text that they do not expect."""

    def __init__(self, tags: Tags, text: str = "") -> None:
        self._tags = tags
        self.rest = text  # what has come and is not yet read, with a mark for each tag's token

    def peek(self) -> Parser[str]:
        while not self.rest:
            yield
        return self.rest[0]

    def skip_blanks(self) -> Parser[None]:
        while (yield from self.peek()).isspace():
            self.rest = self.rest.lstrip()

    def take(self, *texts: str) -> Parser[str | None]:
        """The first of these that comes next, if any does."""
        for text in texts:
            marked = self._tags.marked(text)
            while len(self.rest) < len(marked) and marked.startswith(self.rest):
                yield
            if self.rest.startswith(marked):
                self.rest = self.rest[len(marked) :]
                return text
        return None

    def skip(self, text: str) -> Parser[bool]:
        """Takes a text with any blanks before its words, if its first word comes next."""
        for index, word in enumerate(self._tags.words(text)):
            yield from self.skip_blanks()
            if not (yield from self.take(word)):
                if index:
                    raise ValueError(f"expected {word}")
                return False
        return True

    def expect(self, text: str) -> Parser[None]:
        if not (yield from self.skip(text)):
            raise ValueError(f"expected {text}")

    def span(self, characters: re.Pattern[str]) -> Parser[str]:
        """The longest run that matches."""
        while (match := characters.match(self.rest)) and match.end() == len(self.rest):
            yield
        if not match or not match[0]:
            raise ValueError(f"expected {characters.pattern}")
        self.rest = self.rest[match.end() :]
        return match[0]

    def stream_until(self, ends: list[str], write: Write) -> Parser[str]:
        """Writes the text before the first of these ends as it comes. Takes that end, and returns it."""
        marked = {self._tags.marked(end): end for end in ends}
        pattern = re.compile("|".join(map(re.escape, marked)))
        while not (found := pattern.search(self.rest)):
            certain = partial_match_start(self.rest, list(marked))
            write(self.rest[:certain])
            self.rest = self.rest[certain:]
            yield
        write(self.rest[: found.start()])
        self.rest = self.rest[found.end() :]
        return marked[found[0]]

    def until(self, *ends: str) -> Parser[str]:
        pieces: list[str] = []
        yield from self.stream_until(list(ends), pieces.append)
        return "".join(pieces)

    def value(self, notation: Notation, write: Write) -> Parser[None]:
        """Writes one value as JSON. Numbers keep their spelling, so that 19.90 keeps its zero."""
        brackets: list[str] = []
        while True:
            yield from self.skip_blanks()
            sign = yield from self.take("{", "[", ",", "}", "]")
            if sign is None:
                yield from self._scalar(notation, write)
            elif sign in "{[":
                brackets.append(sign)
            elif not brackets:
                raise ValueError("expected a value")
            elif sign != ",":
                brackets.pop()
            write(", " if sign == "," else sign or "")
            if not brackets:
                return
            if sign in ("{", ",") and brackets[-1] == "{":
                yield from self.skip_blanks()
                if (yield from self.peek()) != "}":
                    write(f"{as_json((yield from self.key(notation)))}: ")

    def key(self, notation: Notation, sign: str = ":", *, may_be_bare: bool = False) -> Parser[str]:
        """Takes the sign after it too."""
        yield from self.skip_blanks()
        pieces: list[str] = []
        if quote := (yield from self._opening_quote(notation)):
            yield from self._string(quote, notation, pieces.append)
            yield from self.expect(sign)
            return "".join(pieces)
        if not (may_be_bare or notation.has_bare_keys):
            raise ValueError("expected a key")
        return (yield from self.until(sign)).rstrip()

    def _scalar(self, notation: Notation, write: Write) -> Parser[None]:
        if quote := (yield from self._opening_quote(notation)):
            write('"')
            yield from self._string(quote, notation, escaping(write))
            write('"')
        else:
            word = yield from self.span(_WORD)
            write(PYTHON_WORDS.get(word, word) if notation.allows_python else word)

    def _opening_quote(self, notation: Notation) -> Parser[str | None]:
        return self.take(*notation.quotes, *filter(None, [notation.string_tag]))

    def _string(self, quote: str, notation: Notation, write: Write) -> Parser[None]:
        ends = [quote] if quote == notation.string_tag else [quote, "\\"]
        while (yield from self.stream_until(ends, write)) != quote:
            write((yield from self._escaped_character()))

    def _escaped_character(self) -> Parser[str]:
        letter = yield from self._next(1)
        if letter not in _HEX_DIGITS:
            return _ESCAPES.get(letter, f"\\{letter}")
        digits = yield from self._next(_HEX_DIGITS[letter])
        if int(digits, 16) in _HIGH_SURROGATES:
            second_half = yield from self._next(len(r"\uDC00"))
            return json.loads(f'"\\u{digits}{second_half}"')
        return chr(int(digits, 16))

    def _next(self, count: int) -> Parser[str]:
        while len(self.rest) < count:
            yield
        taken = self.rest[:count]
        self.rest = self.rest[count:]
        return taken


def read_whole(text: str, notation: Notation) -> str | None:
    """A text as JSON, if it is one value and no more."""
    scanner = Scanner(Tags(()), f"{text} ")
    pieces: list[str] = []
    try:
        for _ in scanner.value(notation, pieces.append):
            return None  # the value goes on
        from_json("".join(pieces), allow_inf_nan=False)
    except ValueError:
        return None
    return None if scanner.rest.strip() else "".join(pieces)
