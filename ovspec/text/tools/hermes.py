"""Hermes's format, which Qwen2.5, Qwen3, SmolLM3 and Granite 4 use: each call is a JSON object between tags."""

from ovspec.text.tools.format import ToolFormat


class Hermes(ToolFormat):
    name = "hermes"
    signs = ("<tool_call>", "arguments")
    opener = "<tool_call>"
    before_name = '\n{"name": "'
    after_name = '", "arguments": '
    after_arguments = "}\n</tool_call>"
    separator = "\n<tool_call>"
