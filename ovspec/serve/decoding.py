"""The fields that several routes share, as decoding options. Values are read as their senders mean them."""

import math
from typing import Any

from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields
from ovspec.serve.models import ChatModel
from ovspec.text.infill import Infill
from ovspec.utils.validation import check_choice, check_integer, check_type, is_integer

MAX_STOPS = 16
MAX_STOP_LENGTH = 256

_SAME_NAME = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "seed", "ignore_eos"),
    *("include_stop_str_in_output", "skip_special_tokens", "stop_token_ids", "prediction"),
)
_SAME_NAME_IN_CHAT = ("tools", "tool_choice", "parallel_tool_calls", "add_generation_prompt", "continue_final_message")
_NO_LIMIT = -1
_UNTIL_CONTEXT_IS_FULL = -2  # llama.cpp's, for the length
_UNSIGNED_RANDOM_SEED = 2**32 - 1  # -1, as llama.cpp's server reports it and its clients send it back
# OpenAI's levels, as the three that gpt-oss knows.
_EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


def take_sampling(fields: Fields, default_length: int | None = None, *, least_length: int = 1) -> dict[str, Any]:
    options = {name: fields.take(name) for name in _SAME_NAME}
    if options["top_k"] == _NO_LIMIT:
        options["top_k"] = 0
    if options["seed"] == _UNSIGNED_RANDOM_SEED:
        options["seed"] = None
    if options["top_p"] == 0:  # keep nothing but the likeliest token
        options |= {"top_p": None, "temperature": 0}
    limit = fields.take("max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict", default=default_length)
    if limit in (_NO_LIMIT, _UNTIL_CONTEXT_IS_FULL):
        limit = None
    check_integer("max_tokens", limit, least_length)
    options |= {
        "max_new_tokens": limit,
        "min_new_tokens": _count(fields, "min_tokens"),
        "max_draft_tokens": _count(fields, "num_assistant_tokens"),
        "repetition_penalty": fields.take("repetition_penalty", "repeat_penalty"),
        "penalty_window": _take_penalty_window(fields),
        "stop": _take_stops(fields),
        "logit_bias": _take_logit_bias(fields),
    }
    return {name: value for name, value in options.items() if value is not None}


def take_chat_options(fields: Fields, model: ChatModel) -> dict[str, Any]:
    """Tools, and all else that goes to the chat template."""
    options = {name: fields.take(name) for name in _SAME_NAME_IN_CHAT}
    effort = fields.take("reasoning_effort", default=fields.take("reasoning", kind=dict, default={}).get("effort"))
    switches = effort_switch(effort, model)
    if effort and not switches and "enable_thinking" in model.template_switches:
        switches["enable_thinking"] = effort not in ("none", "minimal")
    elif effort and not switches:
        fields.ignore("reasoning_effort")
    options["chat_template_kwargs"] = switches | fields.take("chat_template_kwargs", kind=dict, default={})
    return {name: value for name, value in options.items() if value is not None}


def effort_switch(effort: Any, model: ChatModel) -> dict[str, Any]:
    """For a template that has levels of reasoning."""
    check_choice("reasoning_effort", effort or None, _EFFORTS)
    return {"reasoning_effort": _EFFORTS[effort]} if effort and "reasoning_effort" in model.template_switches else {}


def with_infill_endings(options: dict[str, Any], infill: Infill) -> dict[str, Any]:
    """Unless the request has said itself how its answer ends."""
    if options.get("ignore_eos") or options.keys() & {"json_schema", "regex", "grammar"}:
        return options
    given = options.get("stop_token_ids", [])
    check_type("stop_token_ids", given, list, "a list of token ids")
    return options | {"stop_token_ids": given + infill.stop_token_ids}


def _count(fields: Fields, name: str) -> int | None:
    value = fields.take(name)
    check_integer(name, value, 0)
    return value


def _take_penalty_window(fields: Fields) -> int | None:
    window = fields.take("repeat_last_n", default=_NO_LIMIT)
    check_integer("repeat_last_n", window, _NO_LIMIT)
    return None if window == _NO_LIMIT else window


def _take_stops(fields: Fields) -> list[Any]:
    stop = fields.take("stop", "stop_sequences", default=[])
    stops = [stop] if isinstance(stop, str) else stop
    check_type("stop", stops, list, "text or a list of texts")
    if len(stops) > MAX_STOPS or any(len(str(text)) > MAX_STOP_LENGTH for text in stops):
        raise ApiError(400, f"stop takes at most {MAX_STOPS} texts of {MAX_STOP_LENGTH} characters.", "stop")
    return [text for text in stops if text != ""]


def _take_logit_bias(fields: Fields) -> dict[int, Any]:
    """OpenAI's object, or llama.cpp's list of pairs. There, false bans a token."""
    bias = fields.take("logit_bias", default={})
    if isinstance(bias, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in bias):
        bias = {str(token) if is_integer(token) else "": value for token, value in bias}
    check_type("logit_bias", bias, dict, "an object from token ids to numbers, or a list of such pairs")
    if not all(token.isdecimal() and len(token) < 10 for token in bias):
        raise ApiError(400, "The keys of logit_bias must be token ids.", "logit_bias")
    return {int(token): -math.inf if value is False else value for token, value in bias.items()}
