"""gpt-oss's format. A reply is several messages on channels, and a call is one that is addressed to a function."""

from typing import Any

from ovspec.text.tools.definitions import Tool, ToolUse
from ovspec.text.tools.format import ToolFormat
from ovspec.text.tools.lark import ANY_TEXT, Lark, one_of
from ovspec.text.tools.typescript import printable


class Harmony(ToolFormat):
    """It has no opener: `text.channels` reads each message's header, and tells the reader whom it is for."""

    name = "harmony"
    signs = ("<|channel|>", "<|message|>")
    before_name = " to=functions."
    after_name = "<|channel|>commentary json<|message|>"

    def grammar(self, lark: Lark, use: ToolUse | None, answer: str | None) -> str:
        thought = _aside(lark, "analysis")
        final = f"{lark.text('<|channel|>final<|message|>')} {answer or ANY_TEXT}"
        if use is None:
            return f"{thought}? {final}"
        call = self.calls_grammar(lark, use)
        if use.is_required:
            return f"{thought}? {call}"
        announcement = "" if answer else f"{_aside(lark, 'commentary')}?"
        return f"{thought}? ({announcement} {call} | {final})"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        """The template writes the recipient before the channel, and the model mostly after it."""
        recipient = self.before_name + tool.name
        addresses = (f"{recipient}<|channel|>commentary ", f"<|channel|>commentary{recipient} ")
        kind = f"{lark.text('<|constrain|>')}? {lark.text('json<|message|>')}"
        return f"{one_of(map(lark.text, addresses))} {kind} {self.arguments_grammar(lark, tool)}"

    def listed(self, tool: Tool) -> dict[str, Any]:
        return printable(tool).to_openai()

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [_with_thinking(message) for message in super().for_template(messages)]


def _aside(lark: Lark, channel: str) -> str:
    """A message after which the model goes on."""
    return f"({lark.text(f'<|channel|>{channel}<|message|>')} {ANY_TEXT} {lark.text('<|end|><|start|>assistant')})"


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """Beside a call, the template takes reasoning or content, and refuses both."""
    if "tool_calls" in message and "reasoning_content" in message:
        return message | {"thinking": message["reasoning_content"], "content": ""}
    return message
