"""How a family of models writes calls. One description gives the grammar, the parser and the history."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from ovspec.chat.tools.collector import CallCollector
from ovspec.chat.tools.definitions import NAME, Tool, ToolCall, ToolUse
from ovspec.chat.tools.lark import Lark
from ovspec.chat.tools.notation import JSON
from ovspec.chat.tools.patterns import ANY_TEXT, one_of, quoted
from ovspec.chat.tools.scanner import Parser, Scanner
from ovspec.chat.tools.tags import Tags
from ovspec.chat.tools.values import Values

MAX_CALLS = 16  # in one answer. A small model can repeat a call until the context is full
_NAME = re.compile(NAME)


class ToolFormat:
    """An answer is text, and then perhaps:  opener start CALL (separator CALL)* end

    where CALL is:  before_name NAME after_name ARGUMENTS after_call

    These are given as the format's templates spell them. A model may put other blanks around them, or none.
    """

    name: str
    tags: tuple[str, ...] = ()  # those that a tokenizer may have a token for
    signs: tuple[str, ...] = ()  # a template that lists tools and writes no calls has one of these
    notation = JSON
    opener = ""
    start = ""
    before_name = ""
    after_name = ""
    after_call = ""
    separator: str | None = None
    end = ""
    has_one_call_a_message = False  # in its templates

    # The grammar

    def grammar(self, lark: Lark, use: ToolUse, answer: str | None) -> str:
        """The whole reply. `answer` is the grammar of one that calls nothing, if it has any."""
        openings = self.openings(lark, use)
        if use.is_required or answer:
            choices = [f"{lark.text(opener)} {calls}" for opener, calls in openings.items()]
            only_calls = f"{lark.blanks()} {lark.spellings(*choices)}"
            return only_calls if use.is_required else f"{only_calls} | {answer}"
        choices = [f"{lark.until(ANY_TEXT, opener)} {calls}" for opener, calls in openings.items()]
        return f"{lark.stray_prose()} {one_of([*choices, ANY_TEXT])}"

    def openings(self, lark: Lark, use: ToolUse) -> dict[str, str]:
        """For each of `openers`, the grammar of all that follows it."""
        return dict.fromkeys(self.openers(use.allowed), lark.rule(self.calls_grammar(lark, use)))

    def calls_grammar(self, lark: Lark, use: ToolUse) -> str:
        """All that follows the opener."""
        return f"{lark.loose(self.start)} {self.any_call(lark, use)} {self.later_calls(lark, use)}"

    def later_calls(self, lark: Lark, use: ToolUse) -> str:
        """All that follows the first call."""
        more = ""
        if use.is_parallel and self.separator is not None:
            separator = lark.loose(self.separator, could_end=not self.end)
            more = f"({separator} {self.any_call(lark, use)}){{0,{MAX_CALLS - 1}}}"
        return lark.rule(f"{more} {lark.loose(self.end)} {lark.gap()}".strip() or '""')

    def any_call(self, lark: Lark, use: ToolUse) -> str:
        calls = one_of(self.call_grammar(lark, tool) for tool in use.allowed)
        return lark.rule(f"{lark.blanks()} {calls} {lark.loose(self.after_call)}")

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        """Without `after_call`."""
        head = f"{lark.text(self.before_name)} {quoted(tool.name)} {lark.text(self.after_name)}"
        return f"{head} {self.arguments(lark, tool)}"

    def arguments(self, lark: Lark, tool: Tool) -> str:
        """The rule for a tool's arguments, which is written once."""
        if tool.name not in lark.arguments:
            values = Values(lark, tool.schema, self.notation)
            lark.arguments[tool.name] = lark.rule(self.arguments_grammar(values).strip() or '""')
        return lark.arguments[tool.name]

    def arguments_grammar(self, values: Values) -> str:
        return values.of_branches(values.schema.arguments)

    # The parser

    def openers(self, tools: Sequence[Tool]) -> dict[str, str]:
        """The tags or texts that end the content, each with what the parser is to read in its place."""
        return {self.opener: ""}

    def is_untagged_call(self, text: str, tools: Sequence[Tool]) -> bool | None:
        """Whether an answer that begins like this is a call, with no opener. None while that is not certain."""
        return False

    def find_calls(self, turn: str) -> str:
        """What the parser is to read of an assistant's turn, as a template has written it."""
        return turn.partition(self.opener)[2]

    def read_calls(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        """All that follows the opener."""
        yield from scanner.expect(self.start)
        while True:
            yield from self.read_call(scanner, calls)
            yield from scanner.expect(self.after_call)
            if self.separator is None or not (yield from scanner.skip(self.separator)):
                break
        yield from scanner.expect(self.end)

    def read_call(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        yield from scanner.expect(self.before_name)
        yield from scanner.skip_blanks()
        tool = calls.name((yield from scanner.span(_NAME)))
        yield from self.read_after_name(scanner)
        yield from self.read_arguments(scanner, tool, calls)
        calls.finish()

    def read_after_name(self, scanner: Scanner) -> Parser[None]:
        return scanner.expect(self.after_name)

    def read_arguments(self, scanner: Scanner, tool: Tool, calls: CallCollector) -> Parser[None]:
        return scanner.value(self.notation, calls.write)

    # The history

    def write(self, calls: Sequence[ToolCall], as_tag: Callable[[str], str] = str) -> str:
        """For a chat template that cannot write calls itself. The tags around the calls go through `as_tag`."""

        def tagged(text: str) -> str:
            return Tags(self.tags).replace(text, as_tag)

        written = [
            tagged(self.before_name + call.name + self.after_name)
            + self.write_arguments(call.arguments)
            + tagged(self.after_call)
            for call in calls
        ]
        return tagged(self.opener + self.start) + tagged(self.separator or "\n").join(written) + tagged(self.end)

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def listed(self, tool: Tool) -> dict[str, Any]:
        """A tool, as this format's own chat templates need it."""
        return tool.to_openai()

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The history, as this format's own chat templates need it."""
        return _one_call_a_message(messages) if self.has_one_call_a_message else messages


def _one_call_a_message(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Parallel calls, which another model may have made, become turns that each have their result after them."""
    results: dict[str | None, deque[int]] = defaultdict(deque)  # their places, by their call's id
    for place, message in enumerate(messages):
        results[message.get("tool_call_id")].append(place)
    moved: set[int] = set()
    split = []
    for place, message in enumerate(messages):
        if place in moved:
            continue
        if len(message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        for call in message["tool_calls"]:
            split.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            later = results[call["id"]]
            while later and later[0] < place:  # some clients use an id again in every turn
                later.popleft()
            if later:
                moved.add(later[0])
                split.append(messages[later.popleft()])
    return split
