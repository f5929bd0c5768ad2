"""Prompt files: JSON Lines as llm_bench, MT-bench and OpenAI write them, a JSON array, or plain text as one prompt."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovspec.errors import InputError
from ovspec.text.messages import parse_messages
from ovspec.utils.files import PathLike, read_text, shipped

_LOOKS_LIKE_JSON_LINES = re.compile(r'^[^\S\n]*\{.*"(prompt|turns|messages)"\s*:', re.MULTILINE)
_KEYS = frozenset({"prompt", "turns", "messages"})
_EXAMPLE = 'Each entry should be like {"prompt": "Why is the sky blue?"}.'


@dataclass(frozen=True)
class FilePrompt:
    prompt: str | list[dict[str, Any]]
    origin: str  # where it stands, for messages
    category: str | None = None
    later_turns: tuple[str, ...] = ()
    is_plain_text: bool = False  # the whole of a file that is not JSON, or a dataset's `text`
    completion: str | None = None


def read_prompts(path: PathLike) -> list[FilePrompt]:
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty. Put a prompt in it.")
    is_json = Path(path).suffix.lower() in (".jsonl", ".ndjson", ".json")
    if (entries := _whole_document(text, path, is_json)) is not None:
        return [_parse_entry(entry, f"{path}, entry {number}") for number, entry in enumerate(entries, 1)]
    if not is_json and not _LOOKS_LIKE_JSON_LINES.search(text):
        return [FilePrompt(text.strip("\n"), str(path), is_plain_text=True)]
    # Not splitlines, which also breaks at characters that JSON strings may hold. Joined files repeat the BOM.
    lines = [(number, line.strip().lstrip("\ufeff")) for number, line in enumerate(text.split("\n"), 1)]
    return [_parse_line(line, f"{path}, line {number}") for number, line in lines if line.strip("\x1a")]


def _whole_document(text: str, path: PathLike, is_json: bool) -> list[Any] | None:
    """The entries of a file that is one JSON array, or one object over several lines."""
    text = text.strip().rstrip("\x1a")
    if not (text.startswith("[") or (text.startswith("{") and "\n" in text)):
        return None
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if is_json and text.startswith("["):
            raise InputError(f"{path} is not a valid JSON array: {error}.") from None
        return None
    entries = document if isinstance(document, list) else [document]
    if entries and all(isinstance(entry, dict) and "role" in entry for entry in entries):
        entries = [{"messages": entries}]  # one conversation
    if not is_json and not any(isinstance(entry, dict) and _KEYS & entry.keys() for entry in entries):
        return None  # a prompt may itself be JSON
    if not entries:
        raise InputError(f"{path} is an empty array. Put a prompt in it.")
    return [{"prompt": entry} if isinstance(entry, str) else entry for entry in entries]


def built_in_prompts() -> list[FilePrompt]:
    return read_prompts(shipped("prompts.jsonl"))


def evaluation_prompts() -> list[FilePrompt]:
    """Others than those that compression calibrates on."""
    return read_prompts(shipped("eval-prompts.jsonl"))


def _parse_line(line: str, origin: str) -> FilePrompt:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON ({getattr(error, 'msg', 'too deep')}). {_EXAMPLE}") from None
    return _parse_entry(entry, origin)


def _parse_entry(entry: Any, origin: str) -> FilePrompt:
    if not isinstance(entry, dict) or not entry.keys() & _KEYS:
        if isinstance(entry, dict) and isinstance(entry.get("text"), str):
            return FilePrompt(entry["text"], origin, is_plain_text=True)
        raise InputError(f"{origin} has no 'prompt', 'turns' or 'messages'. {_EXAMPLE}")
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
        raise InputError(f"{origin}: the prompt must be text, or a list of texts. {_EXAMPLE}")
    completion = entry["completion"] if isinstance(entry.get("completion"), str) else None
    return FilePrompt(turns[0], origin, category, tuple(turns[1:]), completion=completion)
