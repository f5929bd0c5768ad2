"""Granite 3's format: a tag, and then a JSON list of calls."""

from collections.abc import Sequence

from ovspec.chat.tools.definitions import Tool
from ovspec.chat.tools.json_calls import JsonList


class Granite(JsonList):
    name = "granite"
    tags = ("<|tool_call|>", "<tool_call>")
    signs = ("<|tool_call|>", "<|start_of_role|>tools", "<|start_of_role|>available_tools")
    opener = "<|tool_call|>"

    def openers(self, tools: Sequence[Tool]) -> dict[str, str]:
        return dict.fromkeys(self.tags, "")  # Granite 3.1 writes the second
