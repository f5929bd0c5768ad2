"""Gemma 4's format: `call:name{key:value}` between tags. A string stands between two tokens, with no escapes."""

from typing import Any

from ovspec.chat.tools.format import ToolFormat
from ovspec.chat.tools.notation import Notation
from ovspec.chat.tools.scanner import as_json

_QUOTE = '<|"|>'


class Gemma4(ToolFormat):
    name = "gemma4"
    tags = ("<|tool_call>", "<tool_call|>", _QUOTE)
    # Its template prints null as None.
    notation = Notation(allows_python=True, string_tag=_QUOTE, has_bare_keys=True, comma=",", colon=":")
    opener = "<|tool_call>"
    before_name = "call:"
    after_call = "<tool_call|>"
    separator = "<|tool_call>"

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return _written(arguments)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else as_json(value)
