"""Formats in which a call is one JSON object, with its name and its arguments."""

from ovspec.chat.tools.collector import CallCollector
from ovspec.chat.tools.definitions import Tool
from ovspec.chat.tools.format import ToolFormat
from ovspec.chat.tools.lark import Lark
from ovspec.chat.tools.notation import JSON
from ovspec.chat.tools.patterns import quoted
from ovspec.chat.tools.scanner import Parser, Scanner, as_json
from ovspec.chat.tools.values import punctuation


class JsonCalls(ToolFormat):
    """The object's keys may come in any order: Hermes 2 Pro was taught to put the arguments first."""

    argument_keys = ("arguments", "parameters")  # the usual one first
    other_members: tuple[tuple[str, str], ...] = ()  # keys that say nothing to the caller, with their values' grammars
    before_name = '{"name": "'
    after_name = '", "arguments": '

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        colon = punctuation(lark, JSON.colon)
        name = f"{quoted(as_json('name'))} {colon} {quoted(as_json(tool.name))}"
        arguments = f"{self.argument_key(lark)} {colon} {self.arguments(lark, tool)}"
        others = [f"{quoted(as_json(key))} {colon} {value}" for key, value in self.other_members]
        needs_arguments = lark.is_usual or all(branch.get("required") for branch in tool.schema.arguments)
        required = [name, arguments] if needs_arguments else [name]
        optional = others if needs_arguments else [arguments, *others]
        members = lark.any_order(required, optional, [], punctuation(lark, JSON.comma))
        return f'"{{" {lark.blanks()} {members} {lark.blanks()} "}}"'

    def argument_key(self, lark: Lark) -> str:
        return lark.spellings(*(quoted(as_json(key)) for key in self.argument_keys))

    def read_call(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        yield from scanner.expect("{")
        while True:
            key = yield from scanner.key(JSON)
            pieces: list[str] = []
            yield from scanner.value(JSON, calls.write if key in self.argument_keys else pieces.append)
            if key == "name":
                calls.name("".join(pieces).strip('"'))
            if not (yield from scanner.skip(",")):
                break
        yield from scanner.expect("}")
        calls.finish()

    def write_arguments(self, arguments: dict[str, object]) -> str:
        return as_json(arguments) + "}"


class JsonList(JsonCalls):
    start = "["
    separator: str | None = ", "
    end = "]"
