"""Llama 3.1 to 3.3: the whole message is one JSON object, with no tag unless the model chooses to write one."""

from ovspec.text.tools.definitions import Tool, ToolUse
from ovspec.text.tools.format import ToolFormat
from ovspec.text.tools.lark import ANY_TEXT, Lark, one_of, quoted


class Llama(ToolFormat):
    name = "llama3"
    signs = ("<|start_header_id|>", '"parameters"')
    announcement = "<|python_tag|>"
    before_name = '{"name": "'
    after_name = '", "parameters": '
    after_arguments = "}"
    opens_only_at_start = True

    def grammar(self, lark: Lark, use: ToolUse, answer: str | None) -> str:
        tag = "" if lark.tokenizer.token_id(self.announcement) is None else f"{lark.text(self.announcement)}?"
        if use.is_required:
            return f"{tag} {self.calls_grammar(lark, use)}"
        if answer:
            return f"{tag} {one_of(self._call_beside_json(lark, tool) for tool in use.allowed)} | {answer}"
        other_text = lark.terminal(f"{ANY_TEXT} & ~({quoted(self.before_name)} {ANY_TEXT})")
        return f"{tag} {self.calls_grammar(lark, use)} | {other_text}"

    def _call_beside_json(self, lark: Lark, tool: Tool) -> str:
        """In JSON's own lexemes. llguidance takes the longest, so one long head would shut out such an answer."""
        lexemes = ("{", '"name"', ": ", f'"{tool.name}"', ", ", '"parameters"', ": ")
        return f"{' '.join(map(quoted, lexemes))} {self.arguments_grammar(lark, tool)} {quoted(self.after_arguments)}"
