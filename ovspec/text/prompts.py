"""A prompt, as text, messages or token ids, to the ids that the model reads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from ovspec.chat.image_parts import IMAGE_MARK
from ovspec.chat.messages import Message, parse_messages
from ovspec.chat.template import Ending
from ovspec.chat.tools.definitions import Tool, ToolUse
from ovspec.chat.tools.prompting import with_tools
from ovspec.chat.tools.registry import choose_format
from ovspec.errors import ContextLengthError, InputError
from ovspec.text.tokenizer import ImageMarks, Tokenizer
from ovspec.utils.validation import token_list

Prompt = str | Sequence[Message] | Sequence[int]


class PromptOptions(Protocol):
    """The decoding options that change how a prompt is encoded."""

    @property
    def raw(self) -> bool: ...

    @property
    def system(self) -> str | None: ...

    @property
    def template_switches(self) -> dict[str, Any]: ...

    @property
    def ending(self) -> Ending: ...

    @property
    def tool_use(self) -> ToolUse | None: ...

    @property
    def tool_format(self) -> str: ...

    @property
    def needs_template(self) -> bool: ...


class Encoded(list[int]):
    """Ids that `encode_prompt` has made, under the options that they will run with."""


def encode_prompt(
    prompt: Prompt, options: PromptOptions, tokenizer: Tokenizer, vocab_size: int, max_context: int | None = None
) -> list[int]:
    """Given `max_context`, a prompt that does not fit is refused: from its size alone, if it is far too long."""
    tokens = list(prompt) if isinstance(prompt, Encoded) else _encode(prompt, options, tokenizer, max_context)
    if max_context:
        check_fits(len(tokens), max_context)
    return token_list("The prompt", tokens, vocab_size)


def _encode(prompt: Prompt, options: PromptOptions, tokenizer: Tokenizer, max_context: int | None) -> list[Any]:
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise InputError(f"A prompt is text, a list of messages or a list of token ids, not {type(prompt).__name__}.")
    items = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not items or (isinstance(prompt, str) and not (prompt if options.raw else prompt.strip())):
        raise InputError("The prompt is empty. Give some text to answer or continue.")
    if isinstance(items[0], str | list):
        raise InputError("This looks like several prompts. Give one at a time, or add each to an ovspec.Engine.")
    if not isinstance(items[0], Mapping):
        if options.needs_template:
            raise InputError(
                "Token ids go to the model as they are, so a system message, switch or tool would be lost."
            )
        return items
    if isinstance(prompt, str) and (options.raw or (tokenizer.template is None and not options.needs_template)):
        if max_context:
            tokenizer.check_size(prompt, max_context)
        return tokenizer.encode(prompt)
    messages, switches = _for_template(items, options, tokenizer, max_context)
    return tokenizer.encode_chat(messages, switches, max_context, options.ending)


def encode_around_images(
    marked: list[Any], options: PromptOptions, tokenizer: Tokenizer, max_context: int | None, marks: ImageMarks
) -> tuple[list[int], list[list[int]]]:
    """The images' numbers in the order that the model sees them, and the ids around each run of their rows."""
    messages, switches = _for_template(marked, options, tokenizer, max_context)
    # Tools' results may have been sorted.
    order = [int(number) for message in messages for number in IMAGE_MARK.findall(str(message["content"]))]
    if len(order) != len(marks.texts):
        raise InputError("The model's format for tools would leave out an image. Put it in a user message.")
    marks = marks._replace(texts=[marks.texts[number] for number in order])
    return order, tokenizer.encode_chat_in_pieces(messages, switches, max_context, options.ending, marks)


def _for_template(
    items: list[Any], options: PromptOptions, tokenizer: Tokenizer, max_context: int | None
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The messages and the switches."""
    if options.raw:
        raise InputError("raw takes plain text, not messages. Drop one of the two.")
    messages = parse_messages(items)
    if max_context:
        _check_count(messages, max_context)
    if options.system is not None:
        if messages[0]["role"] == "system":
            raise InputError("The messages already begin with a system message. Drop it, or the system option.")
        messages.insert(0, {"role": "system", "content": options.system})
    tools = options.tool_use.declared if options.tool_use else []
    messages, listing = with_tools_shown(messages, tools, options.tool_format, tokenizer)
    return messages, options.template_switches | listing


def with_tools_shown(
    messages: list[dict[str, Any]], tools: list[Tool], tool_format: str, tokenizer: Tokenizer
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The messages and the template's switches by which the model sees the tools, calls and results."""
    if (template := tokenizer.template) is None:
        return messages, {}
    return with_tools(messages, tools, choose_format(tool_format, template), template)


def _check_count(messages: list[dict[str, Any]], max_context: int) -> None:
    """Before the template, which may be slow. The model must see each of these, and each takes a token at least."""
    count = sum(1 for message in messages if message["content"].strip() and "tool_calls" not in message)
    if count >= max_context:
        raise ContextLengthError(
            f"These {count} messages cannot fit a context of {max_context} tokens. Drop the oldest."
        )


def check_fits(prompt_length: int, max_context: int) -> None:
    if prompt_length >= max_context:
        raise ContextLengthError(
            f"The prompt has {prompt_length} tokens, which leaves no room to answer in a context of {max_context}. "
            "Shorten it, or raise --max-context if the model allows more."
        )
