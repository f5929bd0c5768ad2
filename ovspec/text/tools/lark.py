"""Writes a grammar in llguidance's Lark syntax. Each method returns an expression to build further ones from."""

import json
from collections.abc import Iterable
from typing import Any

from ovspec.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.schemas: dict[str, dict[str, Any]] = {}  # each is a grammar of its own, under this name
        self._rules: list[str] = []

    def text(self, text: str) -> str:
        """Exactly this text. Where the tokenizer has a token for a tag in it, it is that token."""
        pieces = self.tokenizer.split_at_added_tokens(text)
        return " ".join(quoted(piece) if isinstance(piece, str) else f"<[{piece}]>" for piece in pieces)

    def json(self, schema: dict[str, Any]) -> str:
        name = f"schema{len(self.schemas)}"
        self.schemas[name] = schema
        return f"@{name}"

    def rule(self, expression: str) -> str:
        """A name for an expression that is used twice."""
        return self._define("rule", expression)

    def terminal(self, pattern: str) -> str:
        """Only here may regular expressions be joined by & and negated by ~."""
        return self._define("TERMINAL", pattern)

    def until(self, pattern: str, end: str) -> str:
        """A match of `pattern`, and then the first `end` that comes."""
        return self._define("rule", f"{pattern} {quoted(end)}", "[lazy]")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def _define(self, prefix: str, expression: str, attributes: str = "") -> str:
        name = f"{prefix}{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name
