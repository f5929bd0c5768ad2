"""Mistral's two formats: a JSON list of calls, and since Mistral Small 3.2, a token before each name."""

import hashlib
import re
from typing import Any

from ovspec.chat.tools.definitions import Tool
from ovspec.chat.tools.format import ToolFormat
from ovspec.chat.tools.json_calls import JsonList
from ovspec.chat.tools.lark import Lark
from ovspec.chat.tools.patterns import quoted
from ovspec.chat.tools.scanner import Parser, Scanner

_ID_LENGTH = 9  # the templates refuse any other
_ID = f"[a-zA-Z0-9]{{{_ID_LENGTH}}}"
_CALL_ID = "[CALL_ID]"


class _Mistral(ToolFormat):
    tags = ("[TOOL_CALLS]", "[ARGS]", _CALL_ID)
    opener = "[TOOL_CALLS]"

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [_with_short_ids(message) for message in messages]


class MistralList(_Mistral, JsonList):
    name = "mistral"
    other_members = (("id", f'/"{_ID}"/'),)


class MistralTagged(_Mistral):
    name = "mistral-args"
    after_name = "[ARGS]"
    separator = "[TOOL_CALLS]"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        call_id = f"({lark.text(_CALL_ID)} /{_ID}/)?"
        after_name = lark.spellings(f"{lark.text(self.after_name)} {lark.blanks()}", "")
        return f"{quoted(tool.name)} {call_id} {after_name} {self.arguments(lark, tool)}"

    def read_after_name(self, scanner: Scanner) -> Parser[None]:
        if (yield from scanner.take(_CALL_ID)):
            yield from scanner.span(re.compile("[a-zA-Z0-9]*"))
        yield from scanner.take(self.after_name)  # which may be left out


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": _short(call["id"])} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": _short(message.get("tool_call_id", ""))}
    return message


def _short(call_id: str) -> str:
    return call_id if re.fullmatch(_ID, call_id) else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:_ID_LENGTH]
