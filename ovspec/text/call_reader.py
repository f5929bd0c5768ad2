"""Takes the calls out of an answer as it streams. It relies on the grammar: whatever follows an opener is calls."""

from collections.abc import Sequence

from ovspec.chat.tools.collector import CallCollector
from ovspec.chat.tools.definitions import Tool, ToolCall, ToolCallDelta
from ovspec.chat.tools.format import ToolFormat
from ovspec.chat.tools.scanner import Scanner
from ovspec.chat.tools.tags import Tags
from ovspec.text.tokenizer import Tokenizer
from ovspec.utils.sequences import partial_match_start


class CallReader:
    def __init__(self, tool_format: ToolFormat, tools: Sequence[Tool], tokenizer: Tokenizer) -> None:
        self._format = tool_format
        self._tools = tools
        self._tags = Tags(tool_format.tags, tokenizer.token_id)
        self._special_tokens = tokenizer.special_tokens
        self._openers = tool_format.openers(tools)
        self._opening_texts = [opener for opener in self._openers if opener not in self._tags.tokens]
        self._may_be_untagged = True
        self._held = ""
        self._has_opened = False
        self._scanner = Scanner(self._tags)
        self._collector = CallCollector(tools)
        self._parser = tool_format.read_calls(self._scanner, self._collector)

    @property
    def calls(self) -> list[ToolCall]:
        """Those that are complete."""
        return self._collector.calls

    def add(self, token: int, text: str, recipient: str | None = None) -> tuple[str, list[ToolCallDelta]]:
        """What is now certain of the text and of the calls. In some formats, a header has named the `recipient`."""
        tag = self._tags.texts.get(token, "")
        before_tag = text.removesuffix(tag)
        if self._has_opened:
            return "", self._parse(before_tag + self._tags.marked(tag))
        if recipient is not None:
            return "", self._parse(self._tags.marked(recipient + self._format.after_name) + before_tag)
        if tag in self._openers:
            return (self._held + before_tag).rstrip(), self._parse(self._openers[tag])
        if token in self._special_tokens:  # no opener goes on across it
            self._may_be_untagged = False
            return self._release(self._held + text, len(self._held + text)), []
        return self._read_text(self._held + text)

    def flush(self) -> str:
        """The text that was held back. A call that the end cut short is dropped."""
        return "" if self._has_opened else self._held

    def _read_text(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        if self._may_be_untagged:
            is_call = self._format.is_untagged_call(text, self._tools)
            if is_call:
                return "", self._parse(text)
            if is_call is None:
                return self._release(text, 0), []
            self._may_be_untagged = False
        found = [(start, opener) for opener in self._opening_texts if (start := text.find(opener)) >= 0]
        if found:
            start, opener = min(found)
            return text[:start].rstrip(), self._parse(self._openers[opener] + text[start + len(opener) :])
        # Blanks wait too, since those before a call belong to the format.
        certain = text[: partial_match_start(text, self._opening_texts)].rstrip()
        return self._release(text, len(certain)), []

    def _release(self, text: str, end: int) -> str:
        self._held = text[end:]
        return text[:end]

    def _parse(self, text: str) -> list[ToolCallDelta]:
        self._has_opened = True
        self._scanner.rest += text
        next(self._parser, None)
        return self._collector.take_deltas()
