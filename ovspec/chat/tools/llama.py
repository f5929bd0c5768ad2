"""Llama 3.1 to 3.3: the whole message is one JSON object, with no tag unless the model chooses to write one.

So an answer in JSON is told from a call only by its start: a declared tool's name, and then the key of the arguments.
"""

import re
from collections.abc import Sequence

from ovspec.chat.tools.definitions import Tool, ToolUse
from ovspec.chat.tools.json_calls import JsonCalls
from ovspec.chat.tools.lark import Lark
from ovspec.chat.tools.notation import JSON
from ovspec.chat.tools.patterns import ANY_TEXT, one_of, quoted, regex
from ovspec.chat.tools.scanner import as_json
from ovspec.chat.tools.values import punctuation

_TAG = "<|python_tag|>"
_BLANKS = r"[ \t\r\n]*"
_TYPE = '"type":"function",'


class Llama(JsonCalls):
    name = "llama3"
    tags = (_TAG,)
    argument_keys = ("parameters", "arguments")
    other_members = (("type", quoted('"function"')),)
    after_name = '", "parameters": '
    separator = "; "
    has_one_call_a_message = True

    def grammar(self, lark: Lark, use: ToolUse, answer: str | None) -> str:
        is_free = not (use.is_required or answer)
        # Free text is one lexeme, which a call's start must match up to where it shuts that out.
        starts = [
            lark.terminal(regex(self._start_pattern([tool]))) if is_free else self._start_grammar(lark, tool)
            for tool in use.allowed
        ]
        calls = one_of(
            f"{start} {lark.blanks(' ')} {self.arguments(lark, tool)}"
            for start, tool in zip(starts, use.allowed, strict=True)
        )
        choices = [f'{calls} {lark.blanks()} "}}" {self.later_calls(lark, use)}']
        if _TAG in lark.tags.tokens:
            choices.append(f"{lark.text(_TAG)} {self.calls_grammar(lark, use)}")
        if is_free:
            choices.append(lark.terminal(f"{ANY_TEXT} & ~({regex(self._start_pattern(use.allowed))} {ANY_TEXT})"))
        elif answer and not use.is_required:
            choices.append(answer)
        return one_of(choices)

    def _start_grammar(self, lark: Lark, tool: Tool) -> str:
        colon = punctuation(lark, JSON.colon)
        comma = punctuation(lark, JSON.comma)

        def member(key: str, value: str) -> str:
            return f"{quoted(as_json(key))} {colon} {quoted(as_json(value))} {comma}"

        kind = "" if lark.is_usual else f"({member('type', 'function')})?"
        last_colon = lark.spellings(f'{lark.blanks()} ":"', '": "')
        opening = f'{lark.blanks()} "{{" {lark.blanks()}'
        return f"{opening} {kind} {member('name', tool.name)} {self.argument_key(lark)} {last_colon}"

    def _start_pattern(self, tools: Sequence[Tool]) -> str:
        """Python and llguidance read it alike."""
        names = "|".join(tool.name.replace(".", r"\.") for tool in tools)
        keys = "|".join(self.argument_keys)
        return rf' \{{ ("type" : "function" , )?"name" : "({names})" , "({keys})" :'.replace(" ", _BLANKS)

    def openers(self, tools: Sequence[Tool]) -> dict[str, str]:
        return {_TAG: ""}

    def is_untagged_call(self, text: str, tools: Sequence[Tool]) -> bool | None:
        if re.match(self._start_pattern(tools), text):
            return True
        compact = "".join(text.split()).replace(_TYPE, "", 1)
        starts = (f'{{"name":"{tool.name}","{key}":' for tool in tools for key in self.argument_keys)
        return None if any(start.startswith(compact) for start in ("{" + _TYPE, *starts)) else False

    def find_calls(self, turn: str) -> str:
        return turn.lstrip().removeprefix(_TAG)
