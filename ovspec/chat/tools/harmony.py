"""gpt-oss's format. A reply is several messages on channels, and a call is one that is addressed to a function."""

from collections.abc import Sequence
from typing import Any

from ovspec.chat.tools.definitions import Tool, ToolUse
from ovspec.chat.tools.format import ToolFormat
from ovspec.chat.tools.lark import Lark
from ovspec.chat.tools.patterns import ANY_TEXT, one_of, quoted
from ovspec.chat.tools.scanner import Parser, Scanner
from ovspec.chat.tools.typescript import printable

_RECIPIENT = " to=functions."
_MESSAGE = "<|message|>"
_MOST_ASIDES = 4  # before a call or the answer


class Harmony(ToolFormat):
    """It has no opener: `text.channels` reads each message's header, and tells the reader whom it is for."""

    name = "harmony"
    tags = ("<|channel|>", _MESSAGE, "<|constrain|>", "<|start|>", "<|end|>")
    after_name = f"<|channel|>commentary json{_MESSAGE}"
    has_one_call_a_message = True

    def grammar(self, lark: Lark, use: ToolUse | None, answer: str | None) -> str:
        # What is said on the commentary channel is content, so it has no place beside a guided answer.
        is_free = use is not None and not (use.is_required or answer)
        channel = '("analysis" | "commentary")' if is_free else '"analysis"'
        header = f"{lark.text('<|channel|>')} {channel} {lark.text(_MESSAGE)}"
        aside = f"{header} {ANY_TEXT} {lark.text('<|end|><|start|>assistant')}"
        endings = []
        if use is not None:
            endings.append(one_of(self.call_grammar(lark, tool) for tool in use.allowed))
        if use is None or not use.is_required:
            content_type = "" if lark.is_usual else f"{_content_type(lark)}?"
            endings.append(f"{lark.text('<|channel|>final')} {content_type} {lark.text(_MESSAGE)} {answer or ANY_TEXT}")
        return f"({aside}){{0,{_MOST_ASIDES}}} {one_of(endings)}"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        """The template writes the recipient before the channel, and the model mostly after it."""
        recipient = f"{quoted(_RECIPIENT)} {quoted(tool.name)}"
        channel = lark.rule(f'{lark.text("<|channel|>")} ("commentary" | "analysis")')
        header = f"({recipient} {channel} | {channel} {recipient}) {_content_type(lark)}?"
        return f"{header} {lark.text(_MESSAGE)} {lark.blanks()} {self.arguments(lark, tool)}"

    def openers(self, tools: Sequence[Tool]) -> dict[str, str]:
        return {}

    def find_calls(self, turn: str) -> str:
        return turn.partition(_RECIPIENT)[2]

    def read_after_name(self, scanner: Scanner) -> Parser[None]:
        yield from scanner.until(_MESSAGE)

    def listed(self, tool: Tool) -> dict[str, Any]:
        return printable(tool).to_openai()

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [_with_thinking(message) for message in super().for_template(messages)]


def _content_type(lark: Lark) -> str:
    constrain = lark.text("<|constrain|>")
    return lark.rule(f'(" " | " "? {constrain} " "?) ("json" | "JSON" | "code")')


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """Beside a call, the template takes reasoning or content, and refuses both."""
    if "tool_calls" in message and "reasoning_content" in message:
        return message | {"thinking": message["reasoning_content"], "content": ""}
    return message
