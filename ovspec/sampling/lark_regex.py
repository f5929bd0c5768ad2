"""A Lark grammar as one regular expression.

A custom tool's input is a string inside a call, which each tool format quotes and escapes in its own way. All of them
can hold a string to a pattern, and none to a grammar. A rule that begins or ends with itself becomes a loop. Any other
recursion is unrolled some levels deep, so every match is in the grammar.
"""

import json
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

MAX_NESTING = 8  # of a rule within itself
MAX_CHARACTERS = 64_000  # of a grammar, and of its pattern

_TOKEN = re.compile(
    r"""[ \t\r]+ | (?://|\#)[^\n]*
    | (?P<token> "(?:[^"\\\n]|\\.)*"i? | /(?:[^/\\\n]|\\.)+/[imsux]*
    | \{[\d, ]+\} | %?\w+(?:-\w+)* | \.\. | -> | \n | . )
    """,
    re.VERBOSE,
)
_NAME = re.compile(r"\w[\w-]*")
_ESCAPE = re.compile(r"\\.")  # taken in pairs, so that an x after an escaped backslash stays an x
_SIGN = "[+-]?"
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_EXPONENT = f"[eE]{_SIGN}[0-9]+"
_FLOAT = f"(?:{_DECIMAL})(?:{_EXPONENT})?|[0-9]+{_EXPONENT}"
# What `%import common` has.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": f"{_SIGN}[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"{_SIGN}(?:{_FLOAT})",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"{_SIGN}(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:\\.|[^\\"])*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


@dataclass(frozen=True)
class _Pattern:
    text: str


@dataclass(frozen=True)
class _Group:
    choices: list[list["_Item"]]
    repeats: str = ""  # as a regular expression writes it


_Item = str | _Pattern | _Group  # text is the name of a rule or a terminal


class _TooLargeError(ValueError):
    pass


def lark_to_regex(grammar: str) -> str:
    """Raises `ValueError`, with a message that goes on from "The grammar cannot be used:"."""
    try:
        parsed = _Parser(grammar)
        unrolled = _Unrolling(parsed, {})
        for _ in range(MAX_NESTING):
            try:
                deeper = _Unrolling(parsed, unrolled.patterns)
            except _TooLargeError:
                break
            if deeper.patterns == unrolled.patterns:
                break
            unrolled = deeper
    except RecursionError:
        raise ValueError("it is nested too deeply. Flatten it.") from None
    if unrolled.start is None:
        raise ValueError("no text fits it.")
    return unrolled.start


class _Parser:
    def __init__(self, grammar: str) -> None:
        self.rules: dict[str, _Group] = {}
        self.ignored: list[_Item] = []
        self._tokens: deque[str] = deque()
        for match in _TOKEN.finditer(f"{grammar}\n"):
            while match["token"] == "|" and self._tokens and self._tokens[-1] == "\n":  # the rule goes on
                self._tokens.pop()
            if match["token"]:
                self._tokens.append(match["token"])
        while self._tokens:
            if not self._skip("\n"):
                self._statement()
                self._expect("\n")

    def _statement(self) -> None:
        if self._skip("%import"):
            self._import()
        elif self._skip("%ignore"):
            self.ignored.append(self._choices())
        else:
            self._skip("?", "!")  # these, a priority and an alias only shape Lark's tree
            name = self._name()
            if self._skip("."):
                self._name()
            self._expect(":")
            self.rules[name] = _without_loops(name, self._choices())

    def _import(self) -> None:
        self._expect("common")
        if self._skip("."):
            name = self._name()
            self._define_common(name, self._name() if self._skip("->") else name)
            return
        self._expect("(")
        while not self._skip(")"):
            name = self._name()
            self._define_common(name, name)
            self._skip(",")

    def _define_common(self, name: str, alias: str) -> None:
        if name not in _COMMON:
            raise ValueError(f"common has no {name:.40}.")
        self.rules[alias] = _Group([[_Pattern(_COMMON[name])]])

    def _choices(self) -> _Group:
        choices: list[list[_Item]] = [[]]
        while self._tokens[0] not in ("\n", ")", "]"):
            if self._skip("|"):
                choices.append([])
            elif self._skip("->"):
                self._name()
            else:
                choices[-1].append(self._repeated(self._atom()))
        return _Group(choices)

    def _atom(self) -> _Item:
        if opening := self._skip("(", "["):
            group = self._choices()
            self._expect(")" if opening == "(" else "]")
            return group if opening == "(" else _Group(group.choices, "?")
        if len(self._tokens[0]) > 1 and self._tokens[0].startswith("/"):
            body, _, flags = self._tokens.popleft()[1:].rpartition("/")
            return _Pattern(f"(?{flags}:{body})" if flags else body)
        if not self._tokens[0].startswith('"'):
            return self._name()
        first = self._literal()
        return _Pattern(f"[{first}-{self._literal()}]" if self._skip("..") else first)

    def _literal(self) -> str:
        token = self._tokens[0]
        as_json = _ESCAPE.sub(lambda match: r"\u00" if match[0] == r"\x" else match[0], token.removesuffix("i"))
        try:
            text = json.loads(as_json, strict=False)
        except ValueError:
            text = None
        if not isinstance(text, str):
            raise self._unexpected()
        self._tokens.popleft()
        escaped = re.sub(r"[^\w \x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02x}", text)
        return f"(?i:{escaped})" if token.endswith("i") else escaped

    def _repeated(self, item: _Item) -> _Item:
        repeats = self._skip("?", "*", "+")
        if self._skip("~"):
            least = self._name()
            repeats = f"{{{least},{self._name() if self._skip('..') else least}}}"
        elif self._tokens[0].endswith("}"):
            repeats = self._tokens.popleft().replace(" ", "").replace("{,", "{0,")
        return _Group([[item]], repeats) if repeats else item

    def _name(self) -> str:
        if not _NAME.fullmatch(self._tokens[0]):
            raise self._unexpected()
        return self._tokens.popleft()

    def _skip(self, *tokens: str) -> str:
        return self._tokens.popleft() if self._tokens[0] in tokens else ""

    def _expect(self, token: str) -> None:
        if not self._skip(token):
            raise self._unexpected()

    def _unexpected(self) -> ValueError:
        return ValueError(
            f"{self._tokens[0][:40]!r} is not expected. Use rules, terminals, %import common and %ignore."
        )


def _without_loops(name: str, body: _Group) -> _Group:
    """`a: a x | y a | z` is `a: y* z x*`."""
    tails = [choice[1:] for choice in body.choices if choice[:1] == [name]]
    others = [choice for choice in body.choices if choice[:1] != [name]]
    heads = [choice[:-1] for choice in others if choice[-1:] == [name]]
    cores = [choice for choice in others if choice[-1:] != [name]]
    return _Group([[_Group(heads, "*"), _Group(cores), _Group(tails, "*")]]) if heads or tails else body


class _Unrolling:
    """Each rule's pattern, or None if no text fits. Where a rule holds itself, its pattern in `shallower` stands in."""

    def __init__(self, grammar: _Parser, shallower: dict[str, str | None]) -> None:
        self.patterns: dict[str, str | None] = {}
        self._rules = grammar.rules
        self._shallower = shallower
        self._padding = ""  # what is ignored has none inside it
        self._padding = self._in_terminal(_Group([[item] for item in grammar.ignored], "*")) or ""
        start = self._named("start")
        self.start = None if start is None else start + self._padding

    def _named(self, name: str) -> str | None:
        if name not in self._rules:
            raise ValueError(f"it does not define {name:.40}.")
        if name not in self.patterns:
            self.patterns[name] = self._shallower.get(name)
            self.patterns[name] = (self._in_terminal if name.isupper() else self._in_rule)(self._rules[name])
        return self.patterns[name]

    def _in_terminal(self, item: _Item) -> str | None:
        if isinstance(item, _Group):
            return _joined(item, self._in_terminal)
        return self._named(item) if isinstance(item, str) else f"(?:{item.text})"

    def _in_rule(self, item: _Item) -> str | None:
        """Here, what is ignored may come before each terminal."""
        if isinstance(item, _Group):
            return _joined(item, self._in_rule)
        pattern = self._in_terminal(item)
        is_rule = isinstance(item, str) and not item.isupper()
        return pattern if is_rule or pattern is None else self._padding + pattern


def _joined(group: _Group, pattern_of: Callable[[_Item], str | None]) -> str | None:
    choices = []
    size = 0
    for choice in group.choices:
        parts = []
        for item in choice:
            parts.append(pattern_of(item))
            size += len(parts[-1] or "")
            if size > MAX_CHARACTERS:
                raise _TooLargeError(f"written out, it has more than {MAX_CHARACTERS} characters. Simplify it.")
        if None not in parts:
            choices.append("".join(part or "" for part in parts))
    if not choices:
        return "" if group.repeats.startswith(("?", "*", "{0")) else None
    return choices[0] if len(choices) == 1 and not group.repeats else f"(?:{'|'.join(choices)}){group.repeats}"
