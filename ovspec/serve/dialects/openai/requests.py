"""Reads the bodies of chat completions and completions, and lists the models."""

from datetime import datetime, timezone
from typing import Any

from ovspec.chat.messages import parse_messages
from ovspec.errors import InputError
from ovspec.serve.constraints import take_constraint
from ovspec.serve.decoding import take_chat_options, take_sampling, with_infill_endings
from ovspec.serve.dialects.openai.answers import ChoicesWriter, Shape
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields
from ovspec.serve.interface import Generation, Incoming, Json
from ovspec.serve.models import ChatModel, ServedModel
from ovspec.text.infill import Infill
from ovspec.text.prompts import Prompt
from ovspec.utils.validation import check_integer, is_integer

MAX_CHOICES = 16  # for each prompt
_COMPLETION_TOKENS = 16  # OpenAI's default


def read_chat(incoming: Incoming) -> Generation:
    fields = incoming.fields
    model = incoming.chat_model()
    messages = fields.take("messages")
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise ApiError(400, "messages must be a list of at least one message.", "messages")
    fields.refuse_media(messages, "messages")
    options = take_sampling(fields) | take_chat_options(fields, model)
    options |= take_constraint(fields, fields.take("response_format"))
    top = fields.take("top_logprobs", default=0)
    if fields.take("logprobs", kind=bool):
        options["logprobs"] = top
    elif top:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    shape = _take_shape(fields, is_chat=True)
    echoes = None
    if fields.take("echo", kind=bool):  # as in vLLM: the last message, if that is the assistant's
        if "logprobs" in options:
            fields.refuse("echo together with logprobs")
        fields.finish()
        is_answer = messages[-1].get("role") == "assistant"
        echoes = [parse_messages(messages[-1:])[0]["content"] if is_answer else ""]
    return Generation(model, [messages], options, ChoicesWriter(model, shape, echoes), shape.stream, shape.choices)


def read_completion(incoming: Incoming) -> Generation:
    fields = incoming.fields
    model = incoming.chat_model()
    prompt = fields.take("prompt")
    suffix = fields.take("suffix", kind=str)
    if not isinstance(prompt, str | list) or not (prompt or (suffix and prompt == "")):
        raise InputError("prompt must be text, token ids, or a list of either, and not empty.")
    prompts = [prompt] if isinstance(prompt, str) or is_integer(prompt[0]) else prompt
    logprobs = fields.take("logprobs")
    if logprobs is False:  # from clients that send chat's default on both routes
        logprobs = None
    check_integer("logprobs", logprobs, 0)
    options = take_sampling(fields, _COMPLETION_TOKENS, least_length=0) | {"raw": True, "logprobs": logprobs}
    options |= take_constraint(fields, fields.take("response_format"))
    shape = _take_shape(fields, is_chat=False)
    echoes = prompts if fields.take("echo", kind=bool) else None
    if suffix:
        if echoes:
            fields.refuse("echo together with suffix")
        prompts, options = _with_suffix(model, prompts, suffix, options)
    writer = ChoicesWriter(model, shape, echoes)
    scores_prompts = bool(echoes) and logprobs is not None
    return Generation(model, prompts, options, writer, shape.stream, shape.choices, scores_prompts=scores_prompts)


def _with_suffix(model: ChatModel, prompts: list[Any], suffix: str, options: Json) -> tuple[list[Prompt], Json]:
    if len(prompts) > 1 or not isinstance(prompts[0], str):
        raise ApiError(400, "With a suffix, the prompt must be one text.", "prompt")
    infill = Infill(model.tokenizer)
    return [infill.encode(prompts[0], suffix, model.max_context)], with_infill_endings(options, infill)


def _take_shape(fields: Fields, *, is_chat: bool) -> Shape:
    choices = fields.take("n", "n_cmpl", default=1)
    check_integer("n", choices, 1, MAX_CHOICES)
    if fields.take("best_of", default=1) not in (1, choices):
        fields.refuse("best_of")
    stream = fields.take("stream", kind=bool, default=False)
    include_usage = bool(fields.take("stream_options", kind=dict, default={}).get("include_usage"))
    return Shape(is_chat, choices, stream, include_usage)


def list_models(incoming: Incoming) -> Json:
    """Anthropic's API has this path too, so the list and its cards have the fields of both."""
    cards = [_card(model, incoming.catalog.created) for model in incoming.catalog.models]
    return {"object": "list", "data": cards, "has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}


def get_model(incoming: Incoming) -> Json:
    return _card(incoming.catalog.named(incoming.path_params["name"]), incoming.catalog.created)


def _card(model: ServedModel, created: int) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "ovspec",
        "max_model_len": model.max_context,  # vLLM's
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, timezone.utc).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": model.max_context,
    }
