"""The grammar of the values that fit a tool's schema. llguidance's own has only JSON, with keys in one order."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ovspec.chat.tools import patterns
from ovspec.chat.tools.lark import Lark
from ovspec.chat.tools.notation import BARE_KEY, PYTHON_WORDS, Notation
from ovspec.chat.tools.patterns import ANY_NUMBER, ANY_TEXT, one_of, quoted, regex
from ovspec.chat.tools.schema import Branch, ToolSchema, is_free, member_names, property_of, type_of

# The formats that llguidance enforces. To JSON Schema, a format is a remark.
STRING_FORMATS = frozenset("date-time time date duration email hostname ipv4 ipv6 uuid uri".split())  # noqa: SIM905

_MOST_SCHEMAS = 20_000  # `allOf` in a schema that holds itself can give new ones for ever
_HEX = "[0-9a-fA-F]"
_WHOLE_CHARACTER = f"([0-9a-cA-CefEF]{_HEX}|[dD][0-7]){_HEX}{{2}}"
_SURROGATE_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_JSON_ESCAPE = rf'\\(["\\/bfnrt]|u({_WHOLE_CHARACTER}|{_SURROGATE_PAIR}))'
_PYTHON_ESCAPE = rf"\\('|x{_HEX}{{2}}|U000[1-9a-fA-F]{_HEX}{{4}})"
_STRAY_BACKSLASH = r"""\\[^"'\\/bfnrtuxU]"""  # Python keeps both characters, as in '\d'
_ESCAPED_ASCII = r"/(?s:.*)\\(u00[2-7]|x[2-7]|\/)(?s:.*)/"
_TINY_NUMBER = r"/[1-9](\.[0-9]+)?[eE]-0?[1-9][0-9]?/"  # between 0 and 1


class Values:
    def __init__(self, lark: Lark, schema: ToolSchema, notation: Notation) -> None:
        self.lark = lark
        self.schema = schema
        self._notation = notation
        self._rules: dict[str, str] = {}
        self._undefined: list[tuple[str, Any]] = []
        self._is_defining = False
        self.comma = punctuation(lark, notation.comma)

    def of(self, schema: Any) -> str:
        """The rule for a part of the tool's schema. Parts wait their turn, since one may hold itself."""
        if len(self._rules) > _MOST_SCHEMAS and schema is not True:
            self.schema.give_up("allOf")
            return self.of(True)
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = self.lark.new_name()
            self._undefined.append((self._rules[key], schema))
        if not self._is_defining:
            self._is_defining = True
            while self._undefined:
                name, part = self._undefined.pop()
                self.lark.define(name, self.of_branches(self.branches(part)))
            self._is_defining = False
        return self._rules[key]

    def branches(self, schema: Any) -> list[Branch]:
        """Never none, since the model must be able to write something."""
        if not (found := self.schema.branches(schema)):
            self.schema.give_up("required")
        return found or self.schema.branches(True)

    def of_branches(self, branches: Iterable[Branch]) -> str:
        return one_of(map(self._branch, branches))

    def _branch(self, branch: Branch) -> str:
        kind = branch["type"]
        if kind == "string":
            return self._string(branch)
        if kind not in ("array", "object"):
            pattern = self.scalar_pattern(branch)
            return self.lark.terminal(pattern) if pattern else self._bounded_number(branch)
        if "enum" in branch:
            return one_of(self._branch(_only(value)) for value in branch["enum"])
        if kind == "array":
            return self._enclosed("[", self._items(branch), "]")
        return self._enclosed("{", self.members(branch, self._key, self._other_key, self._member, self.comma), "}")

    def _enclosed(self, left: str, inner: str, right: str) -> str:
        blanks = self.lark.blanks()
        return f"{quoted(left)} {blanks} {inner} {blanks} {quoted(right)}"

    def scalar_pattern(self, branch: Branch) -> str | None:
        """For null, a boolean or a number. None if it is left to llguidance."""
        kind = branch["type"]
        listed = branch.get("enum", {"null": [None], "boolean": [True, False]}.get(kind))
        if listed:
            words = [json.dumps(value) for value in listed]
            if self._notation.allows_python:
                words += [word for word, meaning in PYTHON_WORDS.items() if meaning in words]
            return one_of(map(quoted, words))
        if kind == "integer" and "multipleOf" not in branch:
            return patterns.integers(branch)
        return ANY_NUMBER if is_free(branch) else None

    def _bounded_number(self, branch: Branch) -> str:
        bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
        rule = self._by_llguidance(branch, bounds)
        low = max(branch.get("minimum", 0), branch.get("exclusiveMinimum", 0))
        high = min(branch.get("maximum", 1), branch.get("exclusiveMaximum", 1))
        if branch["type"] == "number" and "multipleOf" not in branch and (low, high) == (0, 1):
            return f"({rule} | {_TINY_NUMBER})"  # llguidance has no exponents within bounds
        return rule

    def _by_llguidance(self, branch: Branch, keywords: Iterable[str]) -> str:
        """With as many of these keywords as it can enforce."""
        kept = {"type": branch["type"]}
        for keyword in filter(branch.__contains__, keywords):
            if self.lark.takes_rule(_inline(kept | {keyword: branch[keyword]})):
                kept[keyword] = branch[keyword]
            else:
                self.schema.give_up(keyword)
        return self.lark.rule(_inline(kept))

    def _string(self, branch: Branch) -> str:
        lark = self.lark
        choices = [self._in_quotes(branch, quote) for quote in self._notation.quotes]
        if tag := self._notation.string_tag:
            return lark.spellings(f"{lark.text(tag)} {lark.until(self.bare_string(branch, tag), tag)}", *choices)
        return one_of(choices)

    def _in_quotes(self, branch: Branch, quote: str) -> str:
        if "enum" in branch:
            return self.lark.terminal(one_of(self._literal(value, quote) for value in branch["enum"]))
        has_format = branch.get("format") in STRING_FORMATS
        if quote == '"' and ("pattern" in branch or has_format):
            keywords = ["minLength", "maxLength", "pattern"] + ["format"] * has_format
            return self._by_llguidance(branch, keywords)
        text = regex(f"({self._character(quote, is_counted='maxLength' in branch)}){patterns.lengths(branch)}")
        if "pattern" in branch:
            # A pattern speaks of the characters, so it can only be held against a text with no escapes.
            unescaped = regex(rf"[^{quote}\\]{patterns.lengths(branch)}")
            text = self.matching(unescaped, branch["pattern"], "pattern") or text
        return self.lark.terminal(f"{quoted(quote)} ({text}) {quoted(quote)}")

    def _character(self, quote: str, *, is_counted: bool = False) -> str:
        if not self._notation.allows_python:
            return rf'[^"\\\x00-\x1f]|{_JSON_ESCAPE}'
        choices = [rf"[^{quote}\\]", _JSON_ESCAPE, _PYTHON_ESCAPE]
        return "|".join(choices if is_counted else [*choices, _STRAY_BACKSLASH])

    def _literal(self, text: str, quote: str) -> str:
        spellings = [json.dumps(text, ensure_ascii=False), json.dumps(text)]
        if quote == "'":
            spellings = ["'" + each[1:-1].replace('\\"', '"').replace("'", "\\'") + "'" for each in spellings]
        return self.lark.spellings(*map(quoted, spellings))

    def bare_string(self, branch: Branch, end: str, not_first: Sequence[str] = ()) -> str:
        """The pattern of a string that has no escapes, reaches up to `end`, and begins with none of `not_first`."""
        if "enum" in branch:
            return one_of(map(quoted, branch["enum"]))
        text = regex(patterns.any_string(branch, not_first))
        # The first `end` after a match ends the string anyway. Only one before a match must be ruled out.
        if end not in self.lark.tags.tokens and (branch.get("minLength") or "pattern" in branch):
            text += f" & ~({ANY_TEXT} {quoted(end)} {ANY_TEXT})"
        if "pattern" in branch:
            return self.matching(text, branch["pattern"], "pattern") or text
        return text

    def matching(self, text: str, pattern: str, keyword: str) -> str | None:
        """Those texts that a schema's pattern matches, or None if llguidance cannot tell."""
        both = f"({text}) & {patterns.containing(pattern)}"
        if self.lark.takes_pattern(both):
            return both
        self.schema.give_up(keyword)
        return None

    def _items(self, branch: Branch) -> str:
        least = branch.get("minItems", 0)
        most = branch.get("maxItems")
        first = branch.get("prefixItems", [])[:most]
        later = branch.get("items", True)
        if not self.schema.branches(later):
            most = len(first)
        if most is not None and least > most:
            self.schema.give_up("minItems")
            least = most
        if branch.get("uniqueItems") and most not in (0, 1):
            if not first and (distinct := self._distinct_items(later, least, most)):
                return distinct
            self.schema.give_up("uniqueItems")
        if most == 0:
            return ""
        first = first or [later]
        rest = ""
        if most is None or most > len(first):
            count = patterns.repeats(max(least - len(first), 0), None if most is None else most - len(first))
            rest = f"({self.comma} {self.of(later)}){count}"
        for index in reversed(range(len(first))):
            item = self.lark.rule(f"{self.comma if index else ''} {self.of(first[index])} {rest}")
            rest = item if index < least else f"{item}?"
        return rest

    def _distinct_items(self, schema: Any, least: int, most: int | None) -> str | None:
        """A grammar can keep repeats out of a list only if it names every possible item."""
        branches = self.schema.branches(schema)
        if not all("enum" in branch for branch in branches):
            return None
        items = list(dict.fromkeys(self._branch(_only(value)) for branch in branches for value in branch["enum"]))
        if least > 1 or (most or len(items)) < len(items) or len(items) > self.lark.MOST_COUNTED:
            return None
        some = self.lark.any_order([], items, [], self.comma)
        return some.removesuffix("?") if least else some

    def members(
        self,
        branch: Branch,
        key: Callable[[str], str],
        other_key: Callable[[list[str], Callable[[str], str]], str],
        member: Callable[[str, str | None, Any], str],
        comma: str,
    ) -> str:
        """An object's members, in any order. The callers' functions write their parts:

        `key(name)`; `other_key(names, narrowed)`, a key that is none of these names, whose pattern
        has gone through `narrowed`; and `member(key, name, schema)`.
        """
        required = branch.get("required", [])
        names = member_names(branch)
        needed = [name for name in names if name in required]
        optional = [name for name in names if name not in required and self.schema.branches(property_of(branch, name))]

        def named(name: str) -> str:
            return member(key(name), name, property_of(branch, name))

        others = [
            member(other_key(names, narrowed), None, schema)
            for narrowed, schema in self._other_members(branch)
            if self.schema.branches(schema)
        ]
        return self.lark.any_order(list(map(named, needed)), list(map(named, optional)), others, comma)

    def _other_members(self, branch: Branch) -> list[tuple[Callable[[str], str], Any]]:
        by_pattern = branch.get("patternProperties", {})
        conditions = [patterns.containing(pattern) for pattern in by_pattern]
        if not all(map(self.lark.takes_pattern, conditions)):
            self.schema.give_up("patternProperties")
            return [(str, True)]
        if len(by_pattern) > 1 or (by_pattern and branch.get("properties")):
            self.schema.give_up("patternProperties")  # a key may come under several schemas, and one is held

        def only(condition: str) -> Callable[[str], str]:
            return lambda keys: f"({keys}) & {condition}"

        matched = [(only(each), schema) for each, schema in zip(conditions, by_pattern.values(), strict=True)]
        unmatched = only(f"~{one_of(conditions)}") if conditions else str
        return [*matched, (unmatched, branch.get("additionalProperties", True))]

    def _member(self, key: str, _name: str | None, schema: Any) -> str:
        return f"{key} {punctuation(self.lark, self._notation.colon)} {self.of(schema)}"

    def _key(self, name: str) -> str:
        in_quotes = self._string({"type": "string", "enum": [name]})
        if self._notation.has_bare_keys and re.fullmatch(BARE_KEY, name):
            return self.lark.spellings(quoted(name), in_quotes)
        return in_quotes

    def _other_key(self, names: list[str], narrowed: Callable[[str], str]) -> str:
        lark = self.lark
        choices = []
        for quote in self._notation.quotes:
            keys = narrowed(regex(f"({self._character(quote)})*"))
            key = f"{quoted(quote)} ({keys}) {quoted(quote)}"
            if names:  # not even under another spelling
                key = f"({key}) & ~{one_of(self._literal(name, quote) for name in names)} & ~{_ESCAPED_ASCII}"
            choices.append(lark.terminal(key))
        if self._notation.has_bare_keys:
            choices.append(lark.terminal(none_of(names, narrowed(regex(BARE_KEY)))))
        if tag := self._notation.string_tag:
            choices.append(f"{lark.text(tag)} {lark.until(none_of(names, narrowed('/[^<]+/')), tag)}")
        return one_of(choices)


def punctuation(lark: Lark, usual: str) -> str:
    # A JSON answer beside the calls has ", " and ": " as lexemes, and the longest match wins.
    return lark.rule(lark.spellings(f"{lark.loose(usual)} {lark.blanks()}", quoted(f"{usual.strip()} ")))


def none_of(names: list[str], pattern: str) -> str:
    return f"({pattern}) & ~{one_of(map(quoted, names))}" if names else pattern


def _inline(schema: dict[str, Any]) -> str:
    style = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
    return f"%json {json.dumps(schema | {'x-guidance': style})}"


def _only(value: Any) -> Branch:
    """The branch that only this value fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        properties = {name: {"const": item} for name, item in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    return {"type": type_of(value), "enum": [value]}
