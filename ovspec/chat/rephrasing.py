"""Other ways to put a conversation, for a chat template that would drop or refuse a part of it."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations, groupby

from ovspec.chat.messages import Message

_CLOSING_TAG = re.compile(r"</(?=tool(?:s|_call|_response)>)")


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Some templates refuse any but the first, and gpt-oss's drops them."""
    instructions, others = _split_off_system(messages)
    return [{"role": "system", "content": instructions}, *others] if instructions else others


def with_system_as_user(messages: Sequence[Message]) -> list[Message]:
    """For a model with no system role, such as Gemma 2."""
    instructions, others = _split_off_system(messages)
    if not instructions:
        return others
    if not others or others[0]["role"] != "user":
        return [{"role": "user", "content": instructions}, *others]
    return [{**others[0], "content": f"{instructions}\n\n{others[0]['content']}"}, *others[1:]]


def with_results_as_user(messages: Sequence[Message]) -> list[Message]:
    """For a model with no tool role. Where the template writes the calls, their results are its job too."""
    if any("tool_calls" in message for message in messages):
        return list(messages)
    return [_as_user(message) if message["role"] == "tool" else message for message in messages]


def with_words_before_calls(messages: Sequence[Message]) -> list[Message]:
    """For a template in which the assistant's turn has either words or calls, such as Llama 3's."""
    turns: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            words = {key: value for key, value in message.items() if key != "tool_calls"}
            turns += [words, {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}]
        else:
            turns.append(message)
    return turns


def with_neighbours_joined(messages: Sequence[Message]) -> list[Message]:
    """For a template that makes the roles alternate."""
    turns: list[Message] = []
    for role, group in groupby(messages, _joinable_role):
        run = list(group)
        if role is None:
            turns += run
        else:
            turns.append({**run[-1], "content": "\n".join(message["content"] for message in run)})
    return turns


def with_empty_reasoning(messages: Sequence[Message]) -> list[Message]:
    """For a template that wants to be told that an answer had none."""
    return [{"reasoning_content": "", **message} if message["role"] == "assistant" else message for message in messages]


_CHANGES = (
    with_one_system_message,
    with_words_before_calls,
    with_system_as_user,
    with_results_as_user,
    with_neighbours_joined,
    with_empty_reasoning,
)


def rephrasings(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The conversation under each combination of changes that alter it, the smallest first."""
    for count in range(1, len(_CHANGES) + 1):
        for changes in combinations(_CHANGES, count):
            rephrased = messages
            for change in changes:
                before, rephrased = rephrased, change(rephrased)
                if rephrased == before:
                    break  # a smaller combination gives the same
            else:
                yield rephrased


def escape_tool_tags(text: str) -> str:
    """These tags are plain text to such a model, so a result or description could otherwise end its own block."""
    return _CLOSING_TAG.sub(r"<\\/", text)


def _split_off_system(messages: Sequence[Message]) -> tuple[str, list[Message]]:
    instructions = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    return instructions, [message for message in messages if message["role"] != "system"]


def _as_user(result: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{escape_tool_tags(result['content'])}\n</tool_response>"}


def _joinable_role(message: Message) -> str | None:
    return None if "tool_calls" in message or message["role"] == "tool" else message["role"]
