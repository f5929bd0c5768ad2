"""For a model with no known format: one JSON list of calls between tags, as SmolLM2 was trained to write."""

from ovspec.chat.tools.collector import CallCollector
from ovspec.chat.tools.definitions import ToolUse
from ovspec.chat.tools.hermes import Hermes
from ovspec.chat.tools.json_calls import JsonList
from ovspec.chat.tools.lark import Lark
from ovspec.chat.tools.scanner import Parser, Scanner


class Generic(JsonList):
    """Many models that are shown this tag write Hermes's format after it, so that is taken too."""

    name = "generic"
    tags = Hermes.tags
    opener = "<tool_call>"
    end = "]</tool_call>"

    def calls_grammar(self, lark: Lark, use: ToolUse) -> str:
        return lark.spellings(super().calls_grammar(lark, use), Hermes().calls_grammar(lark, use))

    def read_calls(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        yield from scanner.skip_blanks()
        if (yield from scanner.peek()) == self.start:
            yield from super().read_calls(scanner, calls)
        else:
            yield from Hermes().read_calls(scanner, calls)
