"""Takes the calls out of an answer as it streams. It relies on the grammar: whatever follows an opener is calls."""

import json
from dataclasses import dataclass

from ovspec.text.stops import partial_match_start
from ovspec.text.tokenizer import Tokenizer
from ovspec.text.tools.arguments import ArgumentsReader
from ovspec.text.tools.definitions import Tool, ToolCall, ToolCallDelta, new_call_id
from ovspec.text.tools.format import ToolFormat


@dataclass
class _OpenCall:
    id: str
    name: str
    reader: ArgumentsReader
    arguments: str = ""


class CallReader:
    def __init__(self, tool_format: ToolFormat, tools: list[Tool], tokenizer: Tokenizer) -> None:
        self.calls: list[ToolCall] = []  # those that are complete
        self._format = tool_format
        self._head = tool_format.head
        self._tools = {tool.name: tool for tool in tools}
        self._special_tokens = tokenizer.special_tokens
        # Where the opener is a token, the same letters in other tokens are just text.
        self._opening_token = tokenizer.token_id(tool_format.opener)
        self._announcing_token = tokenizer.token_id(tool_format.announcement)
        self._opening_texts = [tool_format.opener] if tool_format.opener and self._opening_token is None else []
        if tool_format.opens_only_at_start:
            self._opening_texts = [tool_format.before_name + name + tool_format.after_name for name in self._tools]
        self._has_opened = False
        self._buffer = ""
        self._call: _OpenCall | None = None

    def add(self, token: int, text: str, recipient: str | None = None) -> tuple[str, list[ToolCallDelta]]:
        """What is now certain of the text and of the calls. In some formats, a header has named the `recipient`."""
        if self._has_opened:
            self._buffer += text or self._special_tokens.get(token, "")
            return "", self._read_calls()
        if recipient in self._tools:
            self._open(text)
            return "", [self._begin(recipient), *self._read_calls()]
        if token == self._opening_token:
            before = self._buffer + text.removesuffix(self._format.opener)
            self._open(self._format.opener)
            return before.rstrip(), []
        if token == self._announcing_token:
            return "", []
        before = self._read_text(text)
        return before, self._read_calls() if self._has_opened else []

    def flush(self) -> str:
        """The text that was held back. A call that the end cut short is dropped."""
        return "" if self._has_opened else self._buffer

    def _open(self, text: str) -> None:
        self._has_opened = True
        self._buffer = text

    def _read_text(self, new: str) -> str:
        text = self._buffer + new
        openers = self._opening_texts
        if self._format.opens_only_at_start:
            openers[:] = [opener for opener in openers if text.startswith(opener) or opener.startswith(text)]
        for opener in openers:
            if (start := text.find(opener)) >= 0:
                self._open(text[start:])
                return text[:start].rstrip()
        # Blanks wait too, since those before a call belong to the format.
        certain = text[: partial_match_start(text, openers)].rstrip()
        self._buffer = text[len(certain) :]
        return certain

    def _read_calls(self) -> list[ToolCallDelta]:
        deltas = []
        while self._buffer:
            if call := self._call:
                piece, rest = call.reader.add(self._buffer)
                self._buffer = rest or ""
                call.arguments += piece
                if piece:
                    deltas.append(ToolCallDelta(len(self.calls), piece))
                if rest is not None:
                    self.calls.append(ToolCall(call.name, json.loads(call.arguments), call.id, call.arguments))
                    self._call = None
            elif head := self._head.search(self._buffer):
                self._buffer = self._buffer[head.end() :]
                deltas.append(self._begin(head[1]))
            else:
                break
        return deltas

    def _begin(self, name: str) -> ToolCallDelta:
        self._call = _OpenCall(new_call_id(), name, self._format.arguments_reader(self._tools[name]))
        return ToolCallDelta(len(self.calls), "", self._call.id, name)
