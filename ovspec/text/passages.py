"""The text that a model is measured or calibrated on: conversations and plain text, in pieces of a bounded size."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ovspec.chat.template import Ending
from ovspec.errors import InputError
from ovspec.text.prompt_file import FilePrompt
from ovspec.text.prompts import with_tools_shown
from ovspec.text.tokenizer import Tokenizer
from ovspec.utils.sequences import common_prefix_length

_MOST_SCORED = 256  # tokens of one passage, which bounds the logits that are held at once
_LONGEST = 2048
_PIECE = re.compile(r".{1,4000}(?:\s|\Z)|.{1,4000}", re.DOTALL)  # of plain text, ending between words if it can


class Passage(NamedTuple):
    """The tokens from `start` on are to be predicted. A prompt without an answer has none yet."""

    tokens: list[int]
    start: int
    origin: str

    @property
    def has_answer(self) -> bool:
        return self.start < len(self.tokens)


def read_passages(entries: Iterable[FilePrompt], tokenizer: Tokenizer, max_context: int) -> Iterator[Passage]:
    longest = min(max_context, _LONGEST)
    for entry in entries:
        try:
            yield from _of_entry(entry, tokenizer, longest)
        except InputError as error:
            raise InputError(f"{entry.origin}: {error}") from None


def _of_entry(entry: FilePrompt, tokenizer: Tokenizer, longest: int) -> Iterator[Passage]:
    prompt = entry.prompt
    if isinstance(prompt, str) and entry.is_plain_text:
        for piece in _PIECE.finditer(prompt):
            yield from _cut(Passage(tokenizer.encode(piece[0]), 1, entry.origin), longest)
        return
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if entry.completion and tokenizer.template:
        messages = [*messages, {"role": "assistant", "content": entry.completion}]
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        raise InputError("The prompt is empty. Give some text to answer.")
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        tokens = _encode_chat(messages, entry, tokenizer, "closed_turn")
        start = common_prefix_length(tokens, _encode_chat(messages[:-1], entry, tokenizer, "new_turn"))
        yield from _cut(Passage(tokens, max(start, 1), entry.origin), longest)
        return
    if isinstance(prompt, str) and tokenizer.template is None:
        tokens = tokenizer.encode(prompt)
    else:
        tokens = _encode_chat(messages, entry, tokenizer, "new_turn")
    tokens = tokens[-max(longest - _MOST_SCORED, longest // 2) :]
    yield Passage(tokens, len(tokens), entry.origin)


def _encode_chat(messages: list[dict[str, Any]], entry: FilePrompt, tokenizer: Tokenizer, ending: Ending) -> list[int]:
    tools = use.declared if (use := entry.tool_use) else []
    messages, listing = with_tools_shown(messages, tools, "auto", tokenizer)
    return tokenizer.encode_chat(messages, entry.options.get("chat_template_kwargs", {}) | listing, ending=ending)


def _cut(whole: Passage, longest: int) -> Iterator[Passage]:
    step = min(_MOST_SCORED, longest // 2)
    for start in range(whole.start, len(whole.tokens), step):
        stop = min(start + step, len(whole.tokens))
        first = max(stop - longest, 0)
        yield Passage(whole.tokens[first:stop], start - first, whole.origin)
