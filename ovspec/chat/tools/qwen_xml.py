"""Qwen3.5's and Qwen3-Coder's format: a tag for the function, and one for each argument."""

from collections.abc import Sequence

from ovspec.chat.tools.definitions import Tool, ToolUse
from ovspec.chat.tools.lark import Lark
from ovspec.chat.tools.patterns import one_of
from ovspec.chat.tools.tagged import TaggedArguments


class QwenXml(TaggedArguments):
    name = "qwen-xml"
    tags = ("<tool_call>", "</tool_call>")
    opener = "<tool_call>"
    start = "\n"
    before_name = "<function="
    after_name = ">"
    before_key = "<parameter="
    after_key = ">"
    after_value = "</parameter>"
    has_value_on_own_line = True
    between_arguments = "\n"
    after_call = "</function>\n</tool_call>"
    separator = "\n<tool_call>\n"

    def openers(self, tools: Sequence[Tool]) -> dict[str, str]:
        """Qwen3-Coder sometimes leaves out the first tag."""
        return super().openers(tools) | {head: head for head in map(self._head, tools)}

    def openings(self, lark: Lark, use: ToolUse) -> dict[str, str]:
        closed = f"{lark.loose('</tool_call>', could_end=True)} {self.later_calls(lark, use)}"
        ending = f"{lark.loose('</function>')} {one_of([closed, lark.gap()])}"
        untagged = {self._head(tool): f"{self.arguments(lark, tool)} {lark.rule(ending)}" for tool in use.allowed}
        return super().openings(lark, use) | untagged

    def _head(self, tool: Tool) -> str:
        return self.before_name + tool.name + self.after_name
