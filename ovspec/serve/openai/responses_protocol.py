"""Reads a body of the Responses API. Its items become chat messages, and nothing is stored."""

from typing import Any

from ovspec.chat.messages import joined_text
from ovspec.serve.constraints import take_constraint
from ovspec.serve.decoding import Abilities, take_chat_options, take_sampling
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields
from ovspec.serve.openai.protocol import CompletionRequest

_ASSISTANT_ITEMS = ("reasoning", "function_call")


def parse_response(fields: Fields, abilities: Abilities) -> CompletionRequest:
    items = fields.take("input")
    if isinstance(items, str) and items.strip():
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise ApiError(400, "input must be text, or a list of at least one item.", "input")
    fields.refuse_media(items, "input")
    for index, item in enumerate(items):
        if item.get("type", "message") not in ("message", "function_call_output", *_ASSISTANT_ITEMS):
            fields.refuse(f"input[{index}] ({item['type']!s:.40})")
    if "message.output_text.logprobs" in fields.take("include", kind=list, default=[]):
        fields.refuse("logprobs in include")
    options = take_sampling(fields, abilities) | take_chat_options(fields, abilities)
    options |= take_constraint(fields, fields.take("text", kind=dict, default={}).get("format"))
    instructions = fields.take("instructions", kind=str)
    stream = fields.take("stream", kind=bool, default=False)
    fields.finish()  # before the items are read, so that one error lists all
    return CompletionRequest("response", [_messages(items, instructions)], options, stream)


def _messages(items: list[dict[str, Any]], instructions: str | None) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        elif kind in _ASSISTANT_ITEMS or item.get("role") == "assistant":
            _add_to_turn(_assistant_turn(messages), kind, item)
        else:
            messages.append(item)
    return messages


def _assistant_turn(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Reasoning, text and calls are items of their own here, and one message to a chat template."""
    if not messages or messages[-1].get("role") != "assistant":
        messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
    return messages[-1]


def _add_to_turn(turn: dict[str, Any], kind: str, item: dict[str, Any]) -> None:
    if kind == "function_call":
        turn["tool_calls"].append({"id": item.get("call_id"), "function": item})
    elif kind == "reasoning":
        turn["reasoning_content"] += joined_text(item.get("content") or "", "The content of a reasoning item")
    else:
        turn["content"] += joined_text(item.get("content") or "", "The content of a message")
