"""Reads a body of the Responses API. Its items, and those that it refers to, become chat messages."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from ovspec.chat.messages import joined_text
from ovspec.errors import ContextLengthError
from ovspec.serve.constraints import take_constraint
from ovspec.serve.decoding import take_chat_options, take_sampling
from ovspec.serve.dialects.responses.answers import ResponseWriter
from ovspec.serve.dialects.responses.store import Store
from ovspec.serve.dialects.responses.tools import INPUT, TOOL_SEARCH, Toolbox, function_name
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields, member, objects
from ovspec.serve.guards import MAX_BODY_BYTES, MAX_BYTES_WITH_IMAGES, size_without_images
from ovspec.serve.interface import Generation, Incoming, Json, encode_json
from ovspec.serve.models import ChatModel
from ovspec.utils.validation import check_choice

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_WITH_TOOLS = ("additional_tools", "tool_search_output")
_SETTINGS = ("additional_tools", "configuration_update")  # items that are no part of the conversation's text
_ITEM_TYPES = ("message", "reasoning", "current_time_reminder", *_SETTINGS, *_CALLS, *_RESULTS)
_NOT_STORED = (
    "is not stored here. It had store: false, came with another key, user or prompt_cache_key, or has made room for "
    "newer ones. Send the whole conversation."
)


def read_response(store: Store, incoming: Incoming) -> Generation:
    fields = incoming.fields
    model = incoming.chat_model()
    items = _take_items(store, incoming)
    toolbox = Toolbox(fields)
    toolbox.add(fields.take("tools", default=[]))
    for item in items:
        if _type(item) in _WITH_TOOLS:
            toolbox.add(item.get("tools"))
        elif _type(item) == "configuration_update":
            _update_settings(fields, item)
    if fields.take("prompt_cache_options", kind=dict, default={}).get("prewarm"):
        fields.refuse("prompt_cache_options.prewarm")
    if "message.output_text.logprobs" in fields.take("include", kind=list, default=[]):
        fields.refuse("logprobs in include")
    options = {"tools": list(toolbox.tools.values()), "tool_choice": toolbox.choice(fields.take("tool_choice"))}
    options |= take_sampling(fields) | take_chat_options(fields, model)
    options |= take_constraint(fields, fields.take("text", kind=dict, default={}).get("format"))
    instructions = fields.take("instructions", kind=str)
    stream = fields.take("stream", kind=bool, default=False)
    is_stored = fields.take("store", kind=bool, default=True)
    truncation = fields.take("truncation")
    check_choice("truncation", truncation, ("auto", "disabled"))
    fields.take("metadata", kind=dict)  # the response repeats it
    fields.finish()  # before the items are read, so that one error lists all

    if truncation == "auto":
        items = _truncated(items, _fits(model, options, instructions))
    keep = (lambda response: store.add(incoming.scope, response, items)) if is_stored else None
    writer = ResponseWriter(model.name, incoming.body, toolbox.callees, keep)
    return Generation(model, [_messages(items, instructions)], options, writer, stream)


def _update_settings(fields: Fields, update: Json) -> None:
    for name in ("reasoning", "text"):
        if update.get(name) is not None:
            fields.override(name, update[name])
    if update.get("tools"):
        fields.refuse("tools in a configuration_update")


def get_response(store: Store, incoming: Incoming) -> Json:
    if incoming.fields.take("stream") == "true":
        raise ApiError(400, "A stored response cannot be streamed again. Leave stream out.", "stream")
    response = store.response(incoming.scope, incoming.path_params["id"])
    if response is None:
        raise ApiError(404, f"This response {_NOT_STORED}")
    return response


def delete_response(store: Store, incoming: Incoming) -> Json:
    response = get_response(store, incoming)
    store.remove(incoming.scope, response)
    return {"id": response["id"], "object": "response.deleted", "deleted": True}


def _take_items(store: Store, incoming: Incoming) -> list[Json]:
    fields = incoming.fields
    items: list[Json] = []
    if previous_id := fields.take("previous_response_id", kind=str):
        earlier = store.conversation(incoming.scope, previous_id)
        if earlier is None:
            message = f"The previous response {_NOT_STORED}"
            raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
        items += earlier
    given = fields.take("input", default=[])
    if isinstance(given, str):
        given = [{"role": "user", "content": given}] if given.strip() else []
    fields.refuse_media(objects(given, "input"), "input")

    # Of what came from the store, which the body's limits have not seen.
    size = len(encode_json(items))
    text_size = size_without_images(items)
    for index, item in enumerate(given):
        if _type(item) == "item_reference":
            stored = store.item(incoming.scope, member(item, "id", str))
            if stored is None:
                raise ApiError(404, f"The item_reference at input[{index}] {_NOT_STORED}", "input")
            items.append(stored)
            size += len(encode_json(stored))
            text_size += size_without_images(stored)
        elif _type(item) in _ITEM_TYPES:
            items.append(item)
        else:
            fields.refuse(f"input[{index}] ({_type(item)!s:.40})")
        if text_size > MAX_BODY_BYTES or size > MAX_BYTES_WITH_IMAGES:
            limit = MAX_BODY_BYTES if text_size > MAX_BODY_BYTES else MAX_BYTES_WITH_IMAGES
            raise ContextLengthError(f"The stored items have more than {limit} bytes. Drop the oldest.")
    if not (items or given):
        raise ApiError(400, "input must be text, or a list of at least one item.", "input")
    return items


def _type(item: Json) -> Any:
    """Messages and references may leave theirs out."""
    return item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")


def _role(item: Json) -> Any:
    if _type(item) in (*_CALLS, "reasoning"):
        return "assistant"
    if _type(item) in _RESULTS:
        return "tool"
    if _type(item) in _SETTINGS:
        return "system"
    return "system" if item.get("role") == "developer" else item.get("role")


def _messages(items: list[Json], instructions: str | None) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        if _type(item) in _SETTINGS:
            continue
        if _type(item) == "current_time_reminder":
            messages.append({"role": "user", "content": f"The time is now {member(item, 'current_time', str)}."})
        elif _role(item) == "assistant":
            _add_to_turn(_assistant_turn(messages), item)
        elif _type(item) in _RESULTS:
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": _output(item)})
        else:
            messages.append(item)
    return messages


def _assistant_turn(messages: list[Json]) -> Json:
    """Reasoning, text and calls are items of their own here, and one message to a chat template."""
    if not messages or messages[-1].get("role") != "assistant":
        messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
    return messages[-1]


def _add_to_turn(turn: Json, item: Json) -> None:
    kind = _type(item)
    if kind in _CALLS:
        name = TOOL_SEARCH if kind == "tool_search_call" else member(item, "name", str)
        arguments = {INPUT: member(item, "input", str)} if kind == "custom_tool_call" else item.get("arguments")
        function = {"name": function_name(name, member(item, "namespace", str, "")), "arguments": arguments}
        turn["tool_calls"].append({"id": item.get("call_id"), "function": function})
    elif kind == "reasoning":
        turn["reasoning_content"] += joined_text(item.get("content") or "", "The content of a reasoning item")
    else:
        turn["content"] += joined_text(item.get("content") or "", "The content of a message")


def _output(item: Json) -> Any:
    if _type(item) != "tool_search_output":
        return item.get("output")
    names = ", ".join(str(tool.get("name")) for tool in item["tools"])
    return f"These are now among your tools: {names}." if names else "No tool was found."


def _fits(model: ChatModel, options: Json, instructions: str | None) -> Callable[[list[Json]], bool]:
    parsed = model.parse(options)
    room = model.room_for_prompt(parsed.max_new_tokens)

    def fits(items: list[Json]) -> bool:
        try:
            return len(model.encode(_messages(items, instructions), parsed)) <= room
        except ContextLengthError:
            return False

    return fits


def _truncated(items: list[Json], fits: Callable[[list[Json]], bool]) -> list[Json]:
    """Without the fewest of the oldest turns that make it fit. A call and its result go together."""
    roles = list(map(_role, items))
    starts = [
        index
        for index, role in enumerate(roles)
        if index and (role == "user" or (role == "assistant" and roles[index - 1] == "tool"))
    ]

    def kept_from(start: int) -> list[Json]:
        """Instructions and tools stay. So does the user's last word before a cut in the midst of an agent's work."""
        task = max((index for index in range(start + 1) if roles[index] == "user"), default=None)
        return [item for index, item in enumerate(items) if index >= start or index == task or roles[index] == "system"]

    if not starts or fits(items):
        return items
    first_that_fits = bisect_left(starts, True, key=lambda start: fits(kept_from(start)))
    return kept_from(starts[min(first_that_fits, len(starts) - 1)])
