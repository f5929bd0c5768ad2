"""Anthropic's turns of content blocks, as the messages that chat templates read."""

import re
from typing import Any

from ovspec.serve.dialects.anthropic.answers import unsealed
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields, member, objects
from ovspec.serve.interface import Json

# Claude Code begins its system prompt with this line, whose hash changes with every request.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_BETWEEN_BLOCKS = "\n\n"

Content = str | list[Json]  # of a message: text, or parts


def take_conversation(fields: Fields) -> list[Json]:
    system = _pieces(fields, fields.take("system", default=[]), "system")
    instructions = _joined([_BILLING_HEADER.sub("", one) if isinstance(one, str) else one for one in system])
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    turns = objects(fields.take("messages"), "messages")
    last_user_turn = max((index for index, turn in enumerate(turns) if turn.get("role") == "user"), default=0)
    for index, turn in enumerate(turns):
        place = f"messages[{index}].content"
        role = turn.get("role")
        if role not in ("user", "assistant", "system"):
            raise ApiError(400, f"The role of messages[{index}] must be user, assistant or system.", "messages")
        if turn.get("output_config"):
            fields.ignore("messages.output_config")
        has_expired = turn.get("clear_at") == "next_user_message" and index < last_user_turn
        if role == "system" and (has_expired or not turn.get("content")):
            continue
        blocks = _blocks(turn.get("content"), place)
        if role == "assistant":
            _add_answer(fields, messages, blocks, place)
            continue
        # Results go right after their calls, wherever they stand among the blocks.
        messages += [_result(fields, block, place) for block in blocks if block.get("type") == "tool_result"]
        others = [block for block in blocks if block.get("type") != "tool_result"]
        if others or not blocks:
            # Many templates would move a later system message to the start, and so change the cached prefix.
            is_instruction = role == "system" and all(message["role"] == "system" for message in messages)
            _add_text(messages, "system" if is_instruction else "user", _joined(_pieces(fields, others, place)))
    if not (turns and messages):
        raise ApiError(400, "messages must have at least one message.", "messages")
    return messages


def _blocks(content: Any, place: str) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else objects(content, place)


def _joined(pieces: list[Content]) -> Content:
    """Text, unless there is an image among them."""
    parts: list[Json] = []
    for piece in filter(None, pieces):
        first, *rest = [{"type": "text", "text": piece}] if isinstance(piece, str) else piece
        if parts and parts[-1]["type"] == first["type"] == "text":
            parts.append({"type": "text", "text": _BETWEEN_BLOCKS})
        parts += [first, *rest]
    return "".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts


def _add_text(messages: list[Json], role: str, text: Content) -> Json:
    """Neighbouring turns of one role are one turn."""
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": ""})
    messages[-1]["content"] = _joined([messages[-1]["content"], text])
    return messages[-1]


def _add_answer(fields: Fields, messages: list[Json], blocks: list[Json], place: str) -> None:
    others = [block for block in blocks if block.get("type") not in ("thinking", "redacted_thinking", "tool_use")]
    message = _add_text(messages, "assistant", _joined(_pieces(fields, others, place)))
    for block in blocks:
        if block.get("type") == "thinking":
            thought = member(block, "thinking", str) or unsealed(member(block, "signature", str, ""))
            message["reasoning_content"] = message.get("reasoning_content", "") + thought
        elif block.get("type") == "tool_use":
            function = {"name": member(block, "name", str), "arguments": member(block, "input", dict)}
            message.setdefault("tool_calls", []).append({"id": member(block, "id", str), "function": function})


def _result(fields: Fields, block: Json, place: str) -> Json:
    content = _joined(_pieces(fields, block.get("content") or "", f"{place}.tool_result"))
    if block.get("is_error"):
        content = f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error: "}, *content]
    return {"role": "tool", "tool_call_id": member(block, "tool_use_id", str), "content": content}


def _image(source: Json) -> Content:
    if source.get("type") != "base64":
        message = "This server takes an image only as inline data, of the type base64. It fetches no URL or file."
        raise ApiError(400, message, "messages")
    return [{"type": "image_url", "image_url": f"data:;base64,{member(source, 'data', str)}"}]


def _pieces(fields: Fields, content: Any, place: str) -> list[Content]:
    """Of all blocks that are an image, or text in some form. The others are refused."""
    pieces: list[Content] = []
    for block in _blocks(content, place):
        match block:
            case {"type": "text"}:
                pieces.append(member(block, "text", str))
            case {"type": "image"}:
                pieces.append(_image(member(block, "source", dict)))
            case {"type": "tool_reference"}:
                pieces.append(member(block, "tool_name", str))
            case {"type": "search_result"}:
                pieces += [member(block, "title", str), member(block, "source", str)]
                pieces += _pieces(fields, block.get("content"), place)
            case {"type": "document", "source": {"type": "text" | "content"} as source}:
                pieces += [member(block, "title", str, ""), member(block, "context", str, "")]
                pieces += _pieces(fields, source.get("data", source.get("content")), place)
            case _:
                fields.refuse(f"{place} ({block.get('type')!s:.40})")
    return pieces
