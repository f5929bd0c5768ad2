"""Mistral's two formats: a JSON list of calls, and since Mistral Small 3.2, a token before each name."""

import hashlib
import re
from typing import Any

from ovspec.text.tools.definitions import NAME, Tool, ToolUse
from ovspec.text.tools.format import ToolFormat
from ovspec.text.tools.lark import Lark

_ID_LENGTH = 9  # the templates refuse any other
_ID = f"[a-zA-Z0-9]{{{_ID_LENGTH}}}"


class _Mistral(ToolFormat):
    opener = "[TOOL_CALLS]"

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [_with_short_ids(message) for message in messages]


class MistralList(_Mistral):
    name = "mistral"
    signs = ("[TOOL_CALLS]",)
    start = "["
    before_name = '{"name": "'
    after_name = '", "arguments": '
    after_arguments = "}"
    separator = ", "
    end = "]"

    def calls_grammar(self, lark: Lark, use: ToolUse) -> str:
        return f'" "? {super().calls_grammar(lark, use)}'  # SentencePiece models write the space

    def arguments_grammar(self, lark: Lark, tool: Tool) -> str:
        return f'{super().arguments_grammar(lark, tool)} /, "id": "{_ID}"/?'


class MistralTagged(_Mistral):
    name = "mistral-args"
    signs = ("[TOOL_CALLS]", "[ARGS]")
    after_name = "[ARGS]"
    separator = "[TOOL_CALLS]"

    @property
    def head(self) -> re.Pattern[str]:
        return re.compile(rf"\[TOOL_CALLS\]({NAME})(?:\[CALL_ID\]{_ID})?\[ARGS\]")

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        call_id = f"({lark.text('[CALL_ID]')} /{_ID}/)?"
        return f"{lark.text(tool.name)} {call_id} {lark.text(self.after_name)} {self.arguments_grammar(lark, tool)}"


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": _short(call["id"])} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": _short(message.get("tool_call_id", ""))}
    return message


def _short(call_id: str) -> str:
    return call_id if re.fullmatch(_ID, call_id) else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:_ID_LENGTH]
