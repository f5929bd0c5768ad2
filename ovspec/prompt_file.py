"""Prompt files: JSON Lines as llm_bench, MT-bench and OpenAI write them, or plain text as one prompt."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovspec import catalog
from ovspec.chat_template import parse_messages
from ovspec.errors import InputError
from ovspec.files import PathLike, read_text

_LOOKS_LIKE_JSON_LINES = re.compile(r'^\s*\{.*"(prompt|turns|messages)"\s*:', re.MULTILINE)


@dataclass(frozen=True)
class FilePrompt:
    prompt: str | list[dict[str, Any]]
    origin: str  # where it stands, for messages
    category: str | None = None
    later_turns: tuple[str, ...] = ()


def read_prompts(path: PathLike) -> list[FilePrompt]:
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty. Put a prompt in it.")
    if Path(path).suffix.lower() not in (".jsonl", ".ndjson", ".json") and not _LOOKS_LIKE_JSON_LINES.search(text):
        return [FilePrompt(text.strip("\n"), str(path))]
    # Not splitlines, which also breaks at characters that JSON strings may hold. Joined files repeat the BOM.
    lines = [(number, line.strip().lstrip("\ufeff")) for number, line in enumerate(text.split("\n"), 1)]
    return [_parse_line(line, f"{path}, line {number}") for number, line in lines if line.strip("\x1a")]


def built_in_prompts() -> list[FilePrompt]:
    return read_prompts(catalog.data("prompts.jsonl"))


def _parse_line(line: str, origin: str) -> FilePrompt:
    example = 'Each line should be like {"prompt": "Why is the sky blue?"}.'
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON ({getattr(error, 'msg', 'too deep')}). {example}") from None
    if not isinstance(entry, dict) or not entry.keys() & {"prompt", "turns", "messages"}:
        raise InputError(f"{origin} has no 'prompt', 'turns' or 'messages'. {example}")
    category = None if entry.get("category") is None else str(entry["category"])
    if "messages" in entry:
        if not isinstance(entry["messages"], list):
            raise InputError(f"{origin}: 'messages' must be a list of messages.")
        try:
            return FilePrompt(parse_messages(entry["messages"]), origin, category)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
    turns = entry.get("prompt", entry.get("turns"))
    turns = [turns] if isinstance(turns, str) else turns
    if not (isinstance(turns, list) and turns and all(isinstance(turn, str) for turn in turns)):
        raise InputError(f"{origin}: the prompt must be text, or a list of texts. {example}")
    return FilePrompt(turns[0], origin, category, tuple(turns[1:]))
