"""How a family of models writes calls. One description gives the grammar, the reader and the history."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ovspec.text.tokenizer import THINK_END
from ovspec.text.tools.arguments import ArgumentsReader, JsonReader
from ovspec.text.tools.definitions import NAME, Tool, ToolCall, ToolUse
from ovspec.text.tools.lark import ANY_TEXT, Lark, one_of

MAX_CALLS = 16  # in one answer. A small model can repeat a call until the context is full


class ToolFormat:
    """An answer is text, and then perhaps:  opener start CALL (separator CALL)* end

    where CALL is:  before_name NAME after_name ARGUMENTS after_arguments
    """

    name: str
    signs: tuple[str, ...] = ()  # a chat template of this format contains all of these
    announcement = ""  # a token that may come before a call, and is no text
    opener = ""
    start = ""
    before_name = ""
    after_name = ""
    after_arguments = ""
    separator: str | None = None  # None where a message holds one call
    end = ""
    opens_only_at_start = False  # for a format with no opener of its own

    @property
    def head(self) -> re.Pattern[str]:
        """Matches up to a call's arguments, and captures its name."""
        return re.compile(f"{re.escape(self.before_name)}({NAME}){re.escape(self.after_name)}")

    def grammar(self, lark: Lark, use: ToolUse, answer: str | None) -> str:
        """The whole reply. `answer` is the grammar of one that calls nothing, if it has any."""
        calls = lark.rule(self.calls_grammar(lark, use))
        if use.is_required or answer:
            after_thought = '"\\n\\n"?' if lark.tokenizer.token_id(THINK_END) is not None else ""
            only_calls = f"{after_thought} {lark.text(self.opener)} {calls}"
            return only_calls if use.is_required else f"{only_calls} | {answer}"
        if lark.tokenizer.token_id(self.opener) is None:
            return f"{lark.until(ANY_TEXT, self.opener)} {calls} | {ANY_TEXT}"
        return f"{ANY_TEXT} ({lark.text(self.opener)} {calls})?"

    def calls_grammar(self, lark: Lark, use: ToolUse) -> str:
        """All that follows the opener."""
        call = lark.rule(one_of(self.call_grammar(lark, tool) for tool in use.allowed))
        more = ""
        if use.is_parallel and self.separator is not None:
            more = f"({lark.text(self.separator)} {call}){{0,{MAX_CALLS - 1}}}"
        return f"{lark.text(self.start)} {call} {more} {lark.text(self.end)}"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        head = lark.text(self.before_name + tool.name + self.after_name)
        return f"{head} {self.arguments_grammar(lark, tool)} {lark.text(self.after_arguments)}"

    def arguments_grammar(self, lark: Lark, tool: Tool) -> str:
        return lark.json(tool.schema)

    def arguments_reader(self, tool: Tool) -> ArgumentsReader:
        return JsonReader()

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def write(self, calls: Sequence[ToolCall]) -> str:
        """For a chat template that cannot write calls itself."""
        written = [
            self.before_name + call.name + self.after_name + self.write_arguments(call.arguments) + self.after_arguments
            for call in calls
        ]
        return self.opener + self.start + (self.separator or "\n").join(written) + self.end

    def listed(self, tool: Tool) -> dict[str, Any]:
        """A tool, as this format's own chat templates need it."""
        return tool.to_openai()

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The history, as this format's own chat templates need it."""
        return messages if self.separator is not None else _one_call_a_message(messages)


def _one_call_a_message(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Parallel calls, which another model may have made, become turns that each have their result after them."""
    rest = list(messages)
    split = []
    while rest:
        message = rest.pop(0)
        if len(message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        for call in message["tool_calls"]:
            split.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            results = (index for index, later in enumerate(rest) if later.get("tool_call_id") == call["id"])
            if (index := next(results, None)) is not None:
                split.append(rest.pop(index))
    return split
