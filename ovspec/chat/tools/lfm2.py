"""LFM2's format: a Python list of calls with keyword arguments, between tags."""

import re
from collections.abc import Callable
from typing import Any

from ovspec.chat.tools.collector import CallCollector
from ovspec.chat.tools.definitions import Tool
from ovspec.chat.tools.format import ToolFormat
from ovspec.chat.tools.notation import PYTHON
from ovspec.chat.tools.patterns import one_of, quoted, regex
from ovspec.chat.tools.scanner import Parser, Scanner, as_json
from ovspec.chat.tools.values import Values, none_of, punctuation

# The templates write any name as it is, whether Python could read it or not.
_KEYWORD = r"""[^\s=,()"']([^=,\n]*[^\s=,])?"""


class Lfm2(ToolFormat):
    name = "lfm2"
    tags = ("<|tool_call_start|>", "<|tool_call_end|>")
    signs = ("<|tool_list_start|>", "List of tools: [")
    notation = PYTHON
    opener = "<|tool_call_start|>"
    start = "["
    after_name = "("
    after_call = ")"
    separator = ", "
    end = "]<|tool_call_end|>"

    def arguments_grammar(self, values: Values) -> str:
        lark = values.lark

        def key(name: str) -> str:
            return quoted(name if re.fullmatch(_KEYWORD, name) else as_json(name))

        def other_key(names: list[str], narrowed: Callable[[str], str]) -> str:
            return lark.terminal(none_of(names, narrowed(regex(_KEYWORD))))

        def member(key: str, _name: str | None, schema: Any) -> str:
            return f"{key} {punctuation(lark, '=')} {values.of(schema)}"

        choices = (values.members(branch, key, other_key, member, values.comma) for branch in values.schema.arguments)
        return f"{lark.blanks()} {one_of(choices)}"

    def read_arguments(self, scanner: Scanner, tool: Tool, calls: CallCollector) -> Parser[None]:
        calls.write("{")
        yield from scanner.skip_blanks()
        while (yield from scanner.peek()) != self.after_call:
            key = yield from scanner.key(self.notation, sign="=", may_be_bare=True)
            calls.write(f"{as_json(key)}: ")
            yield from scanner.value(self.notation, calls.write)
            if (yield from scanner.skip(",")):
                calls.write(", ")
        calls.write("}")

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return ", ".join(f"{key}={_written(value)}" for key, value in arguments.items())

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            message | {"thinking": message["reasoning_content"]} if "reasoning_content" in message else message
            for message in messages
        ]


def _written(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else as_json(value)
