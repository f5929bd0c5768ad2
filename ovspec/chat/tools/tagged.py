"""Formats with tags around each argument. Strings stand bare there, so only the schema gives the types."""

import json
from collections.abc import Callable
from math import inf
from typing import Any

from ovspec.chat.tools.collector import CallCollector
from ovspec.chat.tools.definitions import Tool
from ovspec.chat.tools.format import ToolFormat
from ovspec.chat.tools.notation import PYTHON
from ovspec.chat.tools.patterns import ANY_TEXT, one_of, quoted
from ovspec.chat.tools.scanner import Parser, Scanner, Write, as_json, escaping, read_whole
from ovspec.chat.tools.schema import Branch, ToolSchema, is_free, type_of
from ovspec.chat.tools.values import Values, none_of

_ANY_KEY = r"/[^<>\n]+/"
_BRACKETS = {"array": "[", "object": "{"}


class Parameter:
    """What one argument takes."""

    def __init__(self, branches: list[Branch]) -> None:
        self.strings = [branch for branch in branches if branch["type"] == "string"]
        self.others = [branch for branch in branches if branch["type"] != "string"]
        self.takes_any_string = any(map(is_free, self.strings))
        # The signs that begin a list or an object, and so no string. Otherwise a wrong list could pass for a string.
        self.brackets = [bracket for kind, bracket in _BRACKETS.items() if self._is_limited(kind)]

    def _is_limited(self, kind: str) -> bool:
        branches = [branch for branch in self.others if branch["type"] == kind]
        return bool(branches) and not (self.takes_any_string and any(map(is_free, branches)))

    def as_json(self, text: str) -> str:
        """As another type where the parameter takes it as that, and otherwise as a string."""
        written = read_whole(text, PYTHON) if text == text.strip() else None
        if written is not None and any(_fits(json.loads(written), branch) for branch in self.others):
            return written
        return as_json(text)


def _fits(value: Any, branch: Branch) -> bool:
    kind = type_of(value)
    if value not in branch.get("enum", [value]):
        return False
    if kind not in ("integer", "number"):
        return branch["type"] == kind
    return (
        branch["type"] in (kind, "number")
        and branch.get("minimum", -inf) <= value <= branch.get("maximum", inf)
        and branch.get("exclusiveMinimum", -inf) < value < branch.get("exclusiveMaximum", inf)
        and not (isinstance(branch.get("multipleOf"), int) and value % branch["multipleOf"])
    )


def _parameter(schema: ToolSchema, name: str | None) -> Parameter:
    """As the parser must take it: under whichever of the schema's alternatives."""
    return Parameter(schema.branches(schema.argument(name)) or schema.branches(True))


class TaggedArguments(ToolFormat):
    """An argument is:  before_key KEY after_key before_value VALUE after_value"""

    notation = PYTHON  # some templates print values as Python does
    before_key: str
    after_key: str
    before_value = ""
    after_value: str
    has_value_on_own_line = False  # as a rule. The model may also leave out both line breaks
    between_arguments = ""

    def arguments_grammar(self, values: Values) -> str:
        lark = values.lark

        def key(name: str) -> str:
            return f"{quoted(name)} {lark.text(self.after_key)}"

        def other_key(names: list[str], narrowed: Callable[[str], str]) -> str:
            return f"{lark.terminal(none_of(names, narrowed(_ANY_KEY)))} {lark.text(self.after_key)}"

        def member(key: str, name: str | None, schema: Any) -> str:
            value = self._value_grammar(values, Parameter(values.branches(schema)), _parameter(values.schema, name))
            before_value = f"{lark.blanks()} {lark.text(self.before_value)}" if self.before_value else ""
            return f"{lark.text(self.before_key)} {key} {before_value} {value} {lark.blanks(self.between_arguments)}"

        choices = (values.members(branch, key, other_key, member, "") for branch in values.schema.arguments)
        return f"{lark.blanks(self.between_arguments)} {one_of(choices)}"

    def _value_grammar(self, values: Values, taken: Parameter, parsed: Parameter) -> str:
        """With `after_value`. `taken` is what the grammar allows here, and `parsed` what the parser will expect."""
        lark = values.lark
        line_break = "\n" if self.has_value_on_own_line else ""
        closing = f"{lark.blanks(line_break)} {lark.text(self.after_value)}"
        if not parsed.strings:
            return lark.rule(f"{lark.blanks(line_break)} {values.of_branches(taken.others)} {closing}")
        layouts = [f"{lark.text(line_break)} {self._bare_value(values, taken, parsed, line_break)}"]
        if line_break:
            layouts.append(self._bare_value(values, taken, parsed, ""))
        choices = [lark.spellings(*layouts)]
        if bracketed := [branch for branch in taken.others if _BRACKETS.get(branch["type"]) in parsed.brackets]:
            lead = f"{lark.text(line_break)}?" if line_break else ""
            choices.append(f"{lead} {values.of_branches(bracketed)} {closing}")
        return lark.rule(one_of(choices))

    def _bare_value(self, values: Values, taken: Parameter, parsed: Parameter, line_break: str) -> str:
        """A value that the parser reads up to its end, and only then knows the type of."""
        lark = values.lark
        end = line_break + self.after_value
        is_inline = self.has_value_on_own_line and not line_break
        not_first = [*parsed.brackets, *["\n"] * is_inline]
        patterns = []
        rules = []
        for branch in taken.strings:
            pattern = values.bare_string(branch, end, not_first)
            if is_inline and not is_free(branch):  # the parser drops a line break before the end
                pattern = f"({pattern}) & /[^\\n]*/" if branch.keys() & {"minLength", "pattern"} else pattern
            patterns.append(pattern)
        for branch in () if taken.takes_any_string else taken.others:
            if branch["type"] not in _BRACKETS and (scalar := values.scalar_pattern(branch)):
                patterns.append(scalar)  # in the strings' own lexeme, which would otherwise outrun it
            elif _BRACKETS.get(branch["type"]) not in parsed.brackets:
                rules.append(f"{values.of_branches([branch])} {lark.text(end)}")
        if patterns and line_break and any(_takes_empty(branch) for branch in taken.strings):
            rules.append(lark.shortest(f"({one_of(patterns)} {quoted(line_break)})? {quoted(self.after_value)}"))
        elif patterns:
            rules.append(lark.until(one_of(patterns), end))
        return one_of(rules or [lark.until(ANY_TEXT, end)])

    def read_arguments(self, scanner: Scanner, tool: Tool, calls: CallCollector) -> Parser[None]:
        awkward = [name + self.after_key for name in tool.schema.argument_names if self.after_key in name]
        comma = ""
        calls.write("{")
        while (yield from scanner.skip(self.before_key)):
            known = yield from scanner.take(*awkward)
            name = known.removesuffix(self.after_key) if known else (yield from scanner.until(self.after_key))
            yield from scanner.expect(self.before_value)
            calls.write(f"{comma}{as_json(name)}: ")
            yield from self._read_value(scanner, _parameter(tool.schema, name), calls.write)
            comma = ", "
        calls.write("}")

    def _read_value(self, scanner: Scanner, parameter: Parameter, write: Write) -> Parser[None]:
        """One that can only be a string streams, and one that may be a string waits for its end."""
        is_on_own_line = self.has_value_on_own_line and (yield from scanner.take("\n"))
        if not parameter.strings or (yield from scanner.peek()) in parameter.brackets:
            yield from scanner.value(self.notation, write)
            yield from scanner.expect(self.after_value)
            return
        ends = [f"\n{self.after_value}"] * self.has_value_on_own_line + [self.after_value] * (not is_on_own_line)
        if any(map(_takes_empty, parameter.strings)) and (yield from scanner.take(self.after_value)):
            write('""')
        elif parameter.others:
            write(parameter.as_json((yield from scanner.until(*ends))))
        else:
            write('"')
            yield from scanner.stream_until(ends, escaping(write))
            write('"')

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        line_break = "\n" if self.has_value_on_own_line else ""
        written = self.between_arguments
        for name, value in arguments.items():
            text = line_break + (value if isinstance(value, str) else as_json(value)) + line_break
            written += self.before_key + name + self.after_key + self.before_value + text + self.after_value
            written += self.between_arguments
        return written


def _takes_empty(branch: Branch) -> bool:
    return "" in branch.get("enum", [""]) and not branch.get("minLength") and "pattern" not in branch
