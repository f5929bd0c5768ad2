"""OpenAI's messages, checked and brought into the one shape that chat templates read."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from ovspec.errors import InputError

Message = Mapping[str, Any]

TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
_OTHER_PARTS = "Images go only in a conversation that is answered, and audio, video and files are not supported."
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SECRET = secrets.token_hex(8)  # so that no user's text can pass for a tag
_WRITTEN_TAG = re.compile(f"{_SECRET}([0-9a-f]+?){_SECRET}")


def as_tag(tag: str) -> str:
    """For a message that ovspec writes in the template's stead: `encode_chat` takes this for the tag's token."""
    return f"{_SECRET}{tag.encode().hex()}{_SECRET}"


def with_written_tags(text: str) -> str:
    """Undoes `as_tag`."""
    return _WRITTEN_TAG.sub(lambda match: bytes.fromhex(match[1]).decode(), text)


def parse_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    return [_parse_message(message, number) for number, message in enumerate(messages, 1)]


def joined_text(content: Any, what: str) -> str:
    """Of text, or of a list of text parts."""
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{what} must be text, or a list of parts of type 'text'. {_OTHER_PARTS}")
    return content


def plain_json(value: Mapping[str, Any], what: str) -> dict[str, Any]:
    """A copy that templates and grammars can write out."""
    try:
        return json.loads(json.dumps(dict(value)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} cannot be written as JSON: {error}. Use dicts, lists, text and numbers.") from None


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in TEXT_PARTS and isinstance(part.get("text"), str)


def _parse_message(message: Any, number: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not ("content" in message or message.get("role") == "assistant"):
        raise InputError(f"Message {number} must be an object with a 'role' and a 'content'.")
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise InputError(f"Message {number} has the role {role!r}. Use system, user, assistant or tool.")
    if content is None and role in ("assistant", "tool"):
        content = ""
    parsed: dict[str, Any] = {
        "role": "system" if role == "developer" else role,
        "content": joined_text(content, f"The content of message {number}"),
    }
    if role == "tool":
        parsed |= {key: str(message[key]) for key in ("tool_call_id", "name") if message.get(key)}
    if role == "assistant":
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if reasoning and isinstance(reasoning, str):
            parsed["reasoning_content"] = reasoning
        if calls := message.get("tool_calls"):  # some templates take even an empty list for a call
            if not isinstance(calls, list):
                raise InputError(f"The tool_calls of message {number} must be a list.")
            parsed["tool_calls"] = [_parse_call(call, number) for call in calls]
    return parsed


def _parse_call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"The tool_calls of message {number} must be a list, each with a function that has a name.")
    arguments = function.get("arguments") or {}
    try:
        # A client that streamed a call sends it back even if the length limit cut it off.
        arguments = from_json(arguments, allow_partial=True) if isinstance(arguments, str) else arguments
    except (ValueError, TypeError):
        arguments = None
    what = f"The arguments of a tool call in message {number}"
    if not isinstance(arguments, Mapping):
        raise InputError(f"{what} must be a JSON object.")
    function = {"name": function["name"], "arguments": plain_json(arguments, what)}
    return {"id": str(call.get("id", "")), "type": "function", "function": function}
