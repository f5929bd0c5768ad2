"""Puts tools, earlier calls and their results into a conversation, by the model's template or in its stead."""

import json
from itertools import groupby
from typing import Any

from ovspec.chat.messages import as_tag
from ovspec.chat.rephrasing import escape_tool_tags, with_neighbours_joined, with_results_as_user
from ovspec.chat.template import ChatTemplate
from ovspec.chat.tools.definitions import Tool, ToolCall
from ovspec.chat.tools.format import ToolFormat
from ovspec.chat.tools.generic import Generic
from ovspec.chat.tools.registry import writes_calls

Messages = list[dict[str, Any]]

_ROLE = "You are a helpful assistant."  # unless the caller has a system message
# Small models call a tool for every question unless they are first told to answer directly.
_INSTRUCTIONS = """Answer questions directly when you can. You also have these tools:
<tools>{tools}</tools>

Only when a request needs one of these tools, reply with a call in this format:
{example}
For any other request, reply in plain text without a tool."""
_EXAMPLE = ToolCall("function_name", {"argument": "value"})


def with_tools(
    messages: Messages, tools: list[Tool], tool_format: ToolFormat, template: ChatTemplate
) -> tuple[Messages, dict[str, Any]]:
    """The messages to render, and the template's switches for them."""
    if not tools and not any("tool_calls" in message for message in messages):
        return messages, {}
    messages = _results_in_call_order(messages)
    if isinstance(tool_format, Generic) or "tools" not in template.switches:
        return _with_instructions(_as_plain_turns(messages, tool_format), tools, tool_format), {}
    switches = {"tools": [tool_format.listed(tool) for tool in tools]} if tools else {}
    if not writes_calls(template):
        return [_with_written_calls(message, tool_format) for message in messages], switches
    return tool_format.for_template(messages), switches


def _results_in_call_order(messages: Messages) -> Messages:
    """Clients send each result when it is ready. Most templates print no ids, so its place is all that pairs it."""
    ordered: Messages = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result and ordered:
            places = {call["id"]: place for place, call in enumerate(ordered[-1].get("tool_calls", ()))}
            run.sort(key=lambda result: places.get(result.get("tool_call_id"), len(places)))
        ordered += run
    return ordered


def _with_written_calls(message: dict[str, Any], tool_format: ToolFormat) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = [ToolCall(**call["function"]) for call in message["tool_calls"]]
    return {"role": "assistant", "content": f"{message['content']}\n{tool_format.write(calls, as_tag)}".lstrip("\n")}


def _as_plain_turns(messages: Messages, tool_format: ToolFormat) -> Messages:
    """Results become the user's turn. Neighbours of one role are joined, since some templates make roles alternate."""
    written = [_with_written_calls(message, tool_format) for message in messages]
    return [dict(turn) for turn in with_neighbours_joined(with_results_as_user(written))]


def _with_instructions(messages: Messages, tools: list[Tool], tool_format: ToolFormat) -> Messages:
    if not tools:
        return messages
    listed = escape_tool_tags(json.dumps([tool.to_openai() for tool in tools], ensure_ascii=False))
    instructions = _INSTRUCTIONS.format(tools=listed, example=tool_format.write([_EXAMPLE], as_tag))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": f"{_ROLE} {instructions}"}, *messages]
    return [{"role": "system", "content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]
