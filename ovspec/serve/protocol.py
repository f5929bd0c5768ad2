"""Reads OpenAI's request bodies into prompts and decoding options, refusing what would be ignored."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ovspec.errors import InputError
from ovspec.text.prompts import Prompt
from ovspec.utils.validation import check_integer, check_type, is_integer

MAX_BODY_BYTES = 4_000_000
MAX_SCHEMA_BYTES = 64_000
MAX_NESTING = 32
MAX_CHOICES = 16
MAX_STOPS, MAX_STOP_LENGTH = 16, 256

_SAME_NAME = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
    | {"seed", "ignore_eos"}
)
_BOOKKEEPING = frozenset({"model", "user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"})
_FORMAT_LABELS = frozenset({"type", "name", "description", "strict"})
# Unsupported, but clients send them at values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "store": (False,),
    "service_tier": ("auto", "default"),
    "modalities": (["text"],),
    "echo": (False,),
    "best_of": (1,),
    "suffix": ("",),
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class CompletionRequest:
    is_chat: bool
    prompts: list[Prompt]
    options: dict[str, Any]
    choices: int  # for each prompt
    stream: bool
    include_usage: bool


def parse_body(data: bytes, *, is_chat: bool) -> CompletionRequest:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        raise ApiError(400, "The body is not valid JSON, or is nested too deeply.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if _nesting(body) > MAX_NESTING:
        raise ApiError(400, f"The body is nested more than {MAX_NESTING} levels deep.")
    fields = {name: value for name, value in body.items() if value is not None and name not in _BOOKKEEPING}
    options = {name: fields.pop(name) for name in _SAME_NAME & fields.keys()} | _shared_options(fields)
    prompts = _take_chat(fields, options) if is_chat else _take_completion(fields, options)
    choices, stream, extras = fields.pop("n", 1), fields.pop("stream", False), fields.pop("stream_options", {})
    check_integer("n", choices, 1, MAX_CHOICES)
    check_type("stream", stream, bool, "true or false")
    check_type("stream_options", extras, dict, "an object")
    if len(prompts) * choices > MAX_CHOICES:
        raise ApiError(400, f"A request may ask for at most {MAX_CHOICES} answers.", "prompt")
    for name, value in fields.items():
        if value not in _NEUTRAL.get(name, ()):
            raise ApiError(
                400, f"The parameter {name!r} is not supported. Leave it out.", name, "unsupported_parameter"
            )
    return CompletionRequest(is_chat, prompts, options, choices, stream, bool(extras.get("include_usage")))


def _shared_options(fields: dict[str, Any]) -> dict[str, Any]:
    stop, bias = fields.pop("stop", []), fields.pop("logit_bias", {})
    stop = [stop] if isinstance(stop, str) else stop
    check_type("stop", stop, list, "text or a list of texts")
    if len(stop) > MAX_STOPS or any(len(str(text)) > MAX_STOP_LENGTH for text in stop):
        raise ApiError(400, f"stop takes at most {MAX_STOPS} texts of {MAX_STOP_LENGTH} characters.", "stop")
    check_type("logit_bias", bias, dict, "an object")
    if not all(token.isdecimal() and len(token) < 10 for token in bias):
        raise ApiError(400, "The keys of logit_bias must be token ids.", "logit_bias")
    limit = fields.pop("max_completion_tokens", fields.pop("max_tokens", None))
    check_integer("max_tokens", limit, 1)
    options = {
        "stop": stop,
        "logit_bias": {int(token): value for token, value in bias.items()},
        "max_new_tokens": limit,
    }
    return options | _guidance(fields.pop("response_format", {"type": "text"}))


def _guidance(wanted: Any) -> dict[str, Any]:
    """OpenAI's shapes, and llama.cpp's, which has `schema` beside the type. Any other key may be a constraint too."""
    refusal = ApiError(
        400, "response_format must be of type text, json_object, or json_schema with a schema.", "response_format"
    )
    if not isinstance(wanted, dict) or wanted.get("type") not in ("text", "json_object", "json_schema"):
        raise refusal
    given = {name: value for name, value in wanted.items() if value is not None and name not in _FORMAT_LABELS}
    if not given and wanted["type"] != "json_schema":
        return {} if wanted["type"] == "text" else {"json_schema": {"type": "object"}}
    if isinstance(described := given.get("json_schema"), dict) and len(given) == 1:
        given = {"schema": described.get("schema")}
    if wanted["type"] == "text" or given.keys() != {"schema"} or not isinstance(schema := given["schema"], dict):
        raise refusal
    if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise ApiError(400, f"The schema is larger than {MAX_SCHEMA_BYTES} bytes.", "response_format")
    return {"json_schema": schema}


def _take_chat(fields: dict[str, Any], options: dict[str, Any]) -> list[Prompt]:
    messages = fields.pop("messages", None)
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise ApiError(400, "messages must be a list of at least one message.", "messages")
    if any(message.get("tool_calls") or message.get("function_call") for message in messages):
        raise ApiError(400, "Tool calls are not supported.", "messages", "unsupported_parameter")
    wants_logprobs, top = fields.pop("logprobs", False), fields.pop("top_logprobs", 0)
    check_type("logprobs", wants_logprobs, bool, "true or false")
    if top and not wants_logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    options |= {
        "logprobs": top if wants_logprobs else None,
        "chat_template_kwargs": fields.pop("chat_template_kwargs", {}),
    }
    return [messages]


def _take_completion(fields: dict[str, Any], options: dict[str, Any]) -> list[Prompt]:
    prompt = fields.pop("prompt", None)
    if not isinstance(prompt, str | list) or not prompt:
        raise InputError("prompt must be text, token ids, or a list of either, and not empty.")
    check_integer("logprobs", fields.get("logprobs"), 0)
    options |= {
        "raw": True,
        "logprobs": fields.pop("logprobs", None),
        "max_new_tokens": options["max_new_tokens"] or 16,
    }
    return [prompt] if isinstance(prompt, str) or is_integer(prompt[0]) else prompt


def _nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, Mapping) else item)]
    return depth
