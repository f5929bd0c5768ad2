"""The fields that several routes share, as decoding options. Values are read as their senders mean them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields
from ovspec.utils.validation import check_choice, check_integer, check_type

MAX_STOPS = 16
MAX_STOP_LENGTH = 256

_SAME_NAME = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "seed", "ignore_eos"),
    *("include_stop_str_in_output", "skip_special_tokens"),
)
_SAME_NAME_IN_CHAT = ("tools", "tool_choice", "parallel_tool_calls", "add_generation_prompt", "continue_final_message")
_NO_LIMIT = -1
# OpenAI's levels, as the three that gpt-oss knows.
_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high"}


@dataclass(frozen=True)
class Abilities:
    """What decides whether a field can have an effect on this server."""

    template_switches: Collection[str]
    takes_drafts: bool


def take_sampling(fields: Fields, abilities: Abilities, default_length: int | None = None) -> dict[str, Any]:
    options = {name: fields.take(name) for name in _SAME_NAME}
    if options["top_k"] == _NO_LIMIT:
        options["top_k"] = 0
    if options["top_p"] == 0:  # keep nothing but the likeliest token
        options |= {"top_p": None, "temperature": 0}
    limit = fields.take("max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict", default=default_length)
    if limit == _NO_LIMIT:
        limit = None
    check_integer("max_tokens", limit, 1)
    options |= {
        "max_new_tokens": limit,
        "min_new_tokens": _count(fields, "min_tokens"),
        "max_draft_tokens": _count(fields, "num_assistant_tokens"),
        "repetition_penalty": fields.take("repetition_penalty", "repeat_penalty"),
        "stop": _take_stops(fields),
        "logit_bias": _take_logit_bias(fields),
        "prediction": fields.take("prediction"),
    }
    if options["prediction"] and not abilities.takes_drafts:
        fields.ignore("prediction")
        del options["prediction"]
    return {name: value for name, value in options.items() if value is not None}


def take_chat_options(fields: Fields, abilities: Abilities) -> dict[str, Any]:
    """Tools, and all else that goes to the chat template."""
    options = {name: fields.take(name) for name in _SAME_NAME_IN_CHAT}
    effort = fields.take("reasoning_effort", default=fields.take("reasoning", kind=dict, default={}).get("effort"))
    check_choice("reasoning_effort", effort, _EFFORTS)
    switches: dict[str, Any] = {}
    if effort and "reasoning_effort" in abilities.template_switches:
        switches["reasoning_effort"] = _EFFORTS[effort]
    elif effort and "enable_thinking" in abilities.template_switches:
        switches["enable_thinking"] = effort not in ("none", "minimal")
    elif effort:
        fields.ignore("reasoning_effort")
    options["chat_template_kwargs"] = switches | fields.take("chat_template_kwargs", kind=dict, default={})
    return {name: value for name, value in options.items() if value is not None}


def _count(fields: Fields, name: str) -> int | None:
    value = fields.take(name)
    check_integer(name, value, 0)
    return value


def _take_stops(fields: Fields) -> list[Any]:
    stop = fields.take("stop", default=[])
    stops = [stop] if isinstance(stop, str) else stop
    check_type("stop", stops, list, "text or a list of texts")
    if len(stops) > MAX_STOPS or any(len(str(text)) > MAX_STOP_LENGTH for text in stops):
        raise ApiError(400, f"stop takes at most {MAX_STOPS} texts of {MAX_STOP_LENGTH} characters.", "stop")
    return [text for text in stops if text != ""]


def _take_logit_bias(fields: Fields) -> dict[int, Any]:
    bias = fields.take("logit_bias", kind=dict, default={})
    if not all(token.isdecimal() and len(token) < 10 for token in bias):
        raise ApiError(400, "The keys of logit_bias must be token ids.", "logit_bias")
    return {int(token): value for token, value in bias.items()}
