"""Prompt files: JSON Lines as llm_bench, MT-bench and OpenAI write them, a JSON array, or plain text as one prompt."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovspec.chat.messages import joined_text, parse_messages
from ovspec.chat.tools.definitions import ToolUse, parse_tool_use
from ovspec.errors import InputError
from ovspec.utils.files import PathLike, read_text, shipped

_LOOKS_LIKE_JSON_LINES = re.compile(r'^[^\S\n]*\{.*"(prompt|turns|messages)"\s*:', re.MULTILINE)
_KEYS = frozenset({"prompt", "turns", "messages"})
_EXAMPLE = 'Each entry should be like {"prompt": "Why is the sky blue?"}.'
# The decoding options that belong to a prompt, with the types that they take.
_PROMPT_OPTIONS: dict[str, Any] = {
    "tools": list,
    "tool_choice": str | dict,
    "parallel_tool_calls": bool,
    "chat_template_kwargs": dict,
}
# A row that was a request may hold these. They are the command's to set, for all rows alike.
_RUN_SETTINGS = ("max_tokens", "max_new_tokens", "temperature", "top_p", "top_k", "seed", "stop", "response_format")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FilePrompt:
    prompt: str | list[dict[str, Any]]
    origin: str  # where it stands, for messages
    category: str | None = None
    later_turns: tuple[str, ...] = ()
    is_plain_text: bool = False  # the whole of a file that is not JSON, or a dataset's `text`
    completion: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # decoding options of its own, such as `tools`

    @property
    def tool_use(self) -> ToolUse | None:
        return parse_tool_use(self.options.get("tools", ()), self.options.get("tool_choice", "auto"), True)


def read_prompts(path: PathLike) -> list[FilePrompt]:
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty. Put a prompt in it.")
    is_json = Path(path).suffix.lower() in (".jsonl", ".ndjson", ".json")
    if (entries := _whole_document(text, path, is_json)) is not None:
        rows = {f"{path}, entry {number}": entry for number, entry in enumerate(entries, 1)}
    elif is_json or _LOOKS_LIKE_JSON_LINES.search(text):
        rows = _json_lines(text, path)
    else:
        return [FilePrompt(text.strip("\n"), str(path), is_plain_text=True)]
    prompts = [_parse_row(row, origin) for origin, row in rows.items()]
    if unused := [name for name in _RUN_SETTINGS if any(row.get(name) is not None for row in rows.values())]:
        logger.warning("%s: a row does not set %s. The command's options do, for all rows.", path, ", ".join(unused))
    return prompts


def _json_lines(text: str, path: PathLike) -> dict[str, Any]:
    """Each line's value, by where it stands."""
    rows = {}
    # Not splitlines, which also breaks at characters that JSON strings may hold.
    for number, line in enumerate(text.split("\n"), 1):
        origin = f"{path}, line {number}"
        line = line.strip().lstrip("\ufeff")  # joined files repeat the BOM
        if not line.strip("\x1a"):
            continue
        try:
            rows[origin] = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{origin} is not valid JSON ({getattr(error, 'msg', 'too deep')}). {_EXAMPLE}") from None
    return rows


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


def _parse_row(row: Any, origin: str) -> FilePrompt:
    # Datasets give every row every column, and null where a row has none.
    given = {key: value for key, value in row.items() if value is not None} if isinstance(row, dict) else {}
    if not (given.keys() & _KEYS or isinstance(given.get("text"), str)):
        raise InputError(f"{origin} has no 'prompt', 'turns' or 'messages'. {_EXAMPLE}")
    try:
        return _file_prompt(given, origin)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _file_prompt(row: dict[str, Any], origin: str) -> FilePrompt:
    system, options = _system(row), _options(row)
    if not row.keys() & _KEYS and not (system or options):
        return FilePrompt(row["text"], origin, is_plain_text=True)
    category = str(row["category"]) if "category" in row else None
    prompt: str | list[dict[str, Any]]
    later_turns: list[str] = []
    completion = None
    if "messages" in row:
        if not isinstance(row["messages"], list):
            raise InputError("'messages' must be a list of messages.")
        prompt = parse_messages(row["messages"])
    else:
        prompt, *later_turns = _turns(row.get("prompt", row.get("turns", row.get("text"))))
        completion = row["completion"] if isinstance(row.get("completion"), str) else None
    if system or options:  # as messages, it gets the chat template in every command
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not any(message["content"].strip() for message in messages):
            raise InputError("The prompt is empty. Give some text to answer.")
        prompt = messages if messages[:1] == system else system + messages
    return FilePrompt(prompt, origin, category, tuple(later_turns), completion=completion, options=options)


def _turns(given: Any) -> list[str]:
    turns = [given] if isinstance(given, str) else given
    if not (isinstance(turns, list) and turns and all(isinstance(turn, str) for turn in turns)):
        raise InputError(f"the prompt must be text, or a list of texts. {_EXAMPLE}")
    return turns


def _system(row: dict[str, Any]) -> list[dict[str, Any]]:
    """The row's system message, if it has one."""
    text = joined_text(row.get("system") or row.get("system_prompt") or "", "'system'")
    return [{"role": "system", "content": text}] if text else []


def _options(row: dict[str, Any]) -> dict[str, Any]:
    options = {name: row[name] for name in _PROMPT_OPTIONS if row.get(name, "") not in ("", [], {})}
    if isinstance(options.get("tools"), str):  # datasets keep them as JSON text, since their schemas differ
        with suppress(ValueError, RecursionError):
            options["tools"] = json.loads(options["tools"])
    for name, value in options.items():
        if not isinstance(value, _PROMPT_OPTIONS[name]):
            raise InputError(f"'{name}' has the wrong type. Write it as in a request to OpenAI's chat API.")
    parse_tool_use(options.get("tools", ()), options.get("tool_choice", "auto"), True)
    return options
