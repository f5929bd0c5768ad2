"""Reads the bodies of chat completions and completions into prompts and decoding options."""

from dataclasses import dataclass
from typing import Any, Literal

from ovspec.errors import InputError
from ovspec.serve.constraints import take_constraint
from ovspec.serve.decoding import Abilities, take_chat_options, take_sampling
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields
from ovspec.text.prompts import Prompt
from ovspec.utils.validation import check_integer, is_integer

MAX_CHOICES = 16
_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class CompletionRequest:
    kind: Literal["chat", "completion", "response"]
    prompts: list[Prompt]
    options: dict[str, Any]
    stream: bool
    choices: int = 1  # for each prompt
    include_usage: bool = False
    echo: bool = False


def parse_chat(fields: Fields, abilities: Abilities) -> CompletionRequest:
    messages = take_messages(fields)
    options = take_sampling(fields, abilities) | take_chat_options(fields, abilities)
    top = fields.take("top_logprobs", default=0)
    if fields.take("logprobs", kind=bool):
        options["logprobs"] = top
    elif top:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    return _request("chat", fields, [messages], options)


def take_messages(fields: Fields) -> list[dict[str, Any]]:
    messages = fields.take("messages")
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise ApiError(400, "messages must be a list of at least one message.", "messages")
    fields.refuse_media(messages, "messages")
    return messages


def parse_completion(fields: Fields, abilities: Abilities) -> CompletionRequest:
    prompt = fields.take("prompt")
    if not isinstance(prompt, str | list) or not prompt:
        raise InputError("prompt must be text, token ids, or a list of either, and not empty.")
    logprobs = fields.take("logprobs")
    if logprobs is False:  # from clients that send chat's default on both routes
        logprobs = None
    check_integer("logprobs", logprobs, 0)
    options = take_sampling(fields, abilities, _COMPLETION_TOKENS) | {"raw": True, "logprobs": logprobs}
    prompts = [prompt] if isinstance(prompt, str) or is_integer(prompt[0]) else prompt
    return _request("completion", fields, prompts, options)


def _request(
    kind: Literal["chat", "completion"], fields: Fields, prompts: list[Prompt], options: dict[str, Any]
) -> CompletionRequest:
    choices = fields.take("n", "n_cmpl", default=1)
    check_integer("n", choices, 1, MAX_CHOICES)
    if fields.take("best_of", default=1) not in (1, choices):
        fields.refuse("best_of")
    if len(prompts) * choices > MAX_CHOICES:
        raise ApiError(400, f"A request may ask for at most {MAX_CHOICES} answers.", "prompt")
    echo = fields.take("echo", kind=bool, default=False)
    if echo and options.get("logprobs") is not None:
        fields.refuse("echo together with logprobs")  # the prompt's are not computed
    return CompletionRequest(
        kind,
        prompts,
        options | take_constraint(fields, fields.take("response_format")),
        stream=fields.take("stream", kind=bool, default=False),
        choices=choices,
        include_usage=bool(fields.take("stream_options", kind=dict, default={}).get("include_usage")),
        echo=echo,
    )
