"""Hermes's format, which Qwen2.5, Qwen3, SmolLM3 and Granite 4 use: each call is a JSON object between tags."""

from ovspec.chat.tools.json_calls import JsonCalls


class Hermes(JsonCalls):
    name = "hermes"
    tags = ("<tool_call>", "</tool_call>")
    signs = ('<tool_call>\n{"name"', '<tool_call>{"name"')
    opener = "<tool_call>"
    start = "\n"
    after_call = "\n</tool_call>"
    separator = "\n<tool_call>\n"
