"""Bounds how much text a grammar can force in one run, without compiling it.

llguidance works a forced run out to its end, however few tokens the request wants. So a grammar in which one can be
long, such as `(ab ){60000}`, runs without forcing. That costs only its free drafts, so a loose bound will do.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ovspec.chat.tools.references import definition_of

LONGEST = 2048  # characters

_REGEX_PIECE = re.compile(r"\\[pPxu]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\]|\{\s*\d+\s*(?:,\s*\d*\s*)?\}|.", re.DOTALL)
_LARK_PIECE = re.compile(r'"(?:[^"\\\n]|\\.)*"|/(?:[^/\\\n]|\\.)+/|[{~]\s*\d+|[\w-]+|\S')
_LEAST_COUNT = re.compile(r"[{~]\s*(\d+)")
_JSON_OVERHEAD = 8  # quotes and separators around one value


def in_regex(pattern: str) -> int:
    return _longest(_REGEX_PIECE.findall(pattern), lambda piece: 1)


def in_lark(bodies: Mapping[str, str]) -> int:
    """`bodies` are the grammar's rules and terminals by name."""
    lengths: dict[str, int] = {}

    def length(piece: str) -> int:
        if piece not in bodies:
            return in_regex(piece[1:-1]) if piece.startswith("/") else len(piece)
        if piece not in lengths:
            lengths[piece] = 0  # a rule that holds itself has a choice there, or it could never end
            body = bodies[piece]
            lengths[piece] = _in_inline_schema(body) or _longest(_LARK_PIECE.findall(body), length)
        return lengths[piece]

    return length("start")


def _in_inline_schema(body: str) -> int:
    """Only a count can make a schema force much more than its own text."""
    if "%json" not in body:
        return 0
    return LONGEST + 1 if re.search(r"minItems|minLength|\$ref|\{\s*\d", body) else len(body)


def _longest(pieces: list[str], length: Callable[[str], int]) -> int:
    """A sequence adds up, a count multiplies, and of alternatives the longest counts."""
    groups = [[0]]  # for each open bracket, the length of each of its alternatives so far
    last = 0
    for piece in pieces:
        if piece in "([":
            groups.append([0])
        elif piece == "|":
            groups[-1].append(0)
        elif count := _LEAST_COUNT.match(piece):
            more = last * max(int(count[1][:12]) - 1, 0)
            groups[-1][-1] += more
            last = min(last + more, LONGEST + 1)
        else:
            is_closing = piece in ")]" and len(groups) > 1
            last = min(max(groups.pop()) if is_closing else length(piece), LONGEST + 1)
            groups[-1][-1] += last
    return sum(map(max, groups))


def in_schema(root: dict[str, Any]) -> int:
    """Of a schema with plain references."""
    by_reference: dict[str, int] = {}

    def referred(reference: str) -> int:
        if reference not in by_reference:
            by_reference[reference] = 0
            by_reference[reference] = length(definition_of(reference, root))
        return by_reference[reference]

    def lengths(schemas: Any) -> list[int]:
        return [length(schema) for schema in (schemas if isinstance(schemas, list) else [schemas])]

    def length(schema: Any) -> int:
        if not isinstance(schema, dict):
            return 0
        total = _JSON_OVERHEAD + _in_scalar(schema)
        total += referred(schema["$ref"]) if "$ref" in schema else 0
        total += max(lengths(schema.get("anyOf")) + lengths(schema.get("oneOf")), default=0)
        total += sum(lengths(schema.get("allOf")) + lengths(schema.get("prefixItems")))
        items = lengths(schema.get("items")) + lengths(schema.get("additionalItems"))
        total += sum(items) * max(_count(schema, "minItems"), 1)
        properties = _typed(schema, "properties", dict)
        required = set(map(str, _typed(schema, "required", list)))
        members = {name: len(name) + length(part) for name, part in properties.items()}
        other = max(
            [
                length(schema.get("additionalProperties")),
                *map(length, _typed(schema, "patternProperties", dict).values()),
            ]
        )
        total += sum(members.get(name, len(name) + other) for name in required)
        total += max([other, *(size for name, size in members.items() if name not in required)])
        return min(total, LONGEST + 1)

    return length(root)


def _in_scalar(schema: dict[str, Any]) -> int:
    listed = [schema["const"]] if "const" in schema else _typed(schema, "enum", list)
    longest = max((len(json.dumps(value, ensure_ascii=False)) for value in listed), default=0)
    if pattern := _typed(schema, "pattern", str):  # `^a*$` with a least length forces that many
        longest += in_regex(pattern) + _count(schema, "minLength")
    return longest


def _count(schema: dict[str, Any], keyword: str) -> int:
    count = schema.get(keyword)
    return int(min(count, LONGEST + 1)) if isinstance(count, int | float) and count > 0 else 0


def _typed(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()
