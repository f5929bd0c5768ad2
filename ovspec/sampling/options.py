"""The decoding options of one request."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ovspec.errors import InputError
from ovspec.sampling.watermark import DEDUPLICATION, check_key
from ovspec.validation import check_choice, check_integer, check_number, check_type, is_integer, known_options

LogitProcessor = Callable[[Sequence[int], np.ndarray], np.ndarray]

MAX_LOGPROBS = 20
_FILTERS = ("top_k", "top_p", "min_p")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class DecodingOptions:
    max_new_tokens: int | None = None
    raw: bool = False
    system: str | None = None
    think: bool | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    sampling: str = "greedy"
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logit_processors: Sequence[LogitProcessor] = ()
    logprobs: int | None = None
    seed: int | None = None
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None
    watermark_key: int | None = field(default=None, repr=False)
    watermark_context_width: int = 4
    watermark_deduplicate: str = "single_turn"
    watermark_history: int = 8192

    @classmethod
    def parse(cls, given: Mapping[str, Any], generation_config: Mapping[str, Any] | None = None) -> "DecodingOptions":
        chosen = known_options(cls, given)
        if chosen.get("sampling") == "model":
            chosen = _model_defaults(generation_config or {}) | chosen
        if any(chosen.get(name, getattr(cls, name)) != getattr(cls, name) for name in _FILTERS):
            chosen.setdefault("temperature", 1.0)  # a filter would do nothing to a greedy pick
        if isinstance(chosen.get("stop"), str):
            chosen["stop"] = [chosen["stop"]]
        if isinstance(chosen.get("logprobs"), bool):
            chosen["logprobs"] = 0 if chosen["logprobs"] else None
        if "watermark_key" not in chosen and (orphans := [name for name in chosen if name.startswith("watermark_")]):
            raise InputError(f"{orphans[0]} has no effect without a watermark_key. Give one, or leave it out.")
        return cls(**chosen)

    def __post_init__(self) -> None:
        self._check_values()
        if sum(value is not None for value in (self.json_schema, self.regex, self.grammar)) > 1:
            raise InputError("Give only one of json_schema, regex and grammar.")
        if self.is_guided and self.ignore_eos:
            raise InputError("A grammar ends its text with EOS, so it cannot go with ignore_eos. Drop one of them.")
        if self.raw and (self.system is not None or self.template_switches):
            raise InputError("raw skips the chat template, so a system message or thinking switch would be lost.")
        if self.watermark_key is not None and (self.temperature == 0 or self.top_k == 1):
            raise InputError(
                "A watermark lives in the sampler's random choices, and greedy decoding makes none. "
                "Set a temperature above 0, such as 0.8, and no top_k of 1; or drop the key (OVSPEC_WATERMARK_KEY too)."
            )

    def _check_values(self) -> None:
        check_integer("max_new_tokens", self.max_new_tokens, 1)
        check_choice("sampling", self.sampling, ("greedy", "model"))
        check_number("temperature", self.temperature, 0)
        check_integer("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)
        check_integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        check_integer("watermark_context_width", self.watermark_context_width, 1, 1024)
        check_choice("watermark_deduplicate", self.watermark_deduplicate, DEDUPLICATION)
        check_integer("watermark_history", self.watermark_history, 0)
        if self.watermark_key is not None:
            check_key(self.watermark_key)
        for name in ("raw", "think", "ignore_eos"):
            check_type(name, getattr(self, name), bool, "True or False")
        for name in ("system", "regex", "grammar"):
            check_type(name, getattr(self, name), str, "text")
        for name in ("chat_template_kwargs", "logit_bias"):
            check_type(name, getattr(self, name), Mapping, "a dict")
        check_type("json_schema", self.json_schema, Mapping | str, "a dict, or JSON text")
        if not isinstance(self.stop, Sequence) or not all(isinstance(text, str) and text for text in self.stop):
            raise InputError("stop must be text, or a list of texts, and none of them empty.")
        if any(_SURROGATE.search(text) for text in self.stop):
            raise InputError("A stop string is not valid Unicode, so it could never match. Send it as UTF-8.")
        if not isinstance(self.logit_processors, Sequence) or not all(map(callable, self.logit_processors)):
            raise InputError("logit_processors must be a list of functions (token_ids, logits) -> logits.")
        for token, bias in self.logit_bias.items():
            if not is_integer(token) or bias is None:
                raise InputError(f"logit_bias must map token ids to numbers, not {token!r} to {bias!r}.")
            if bias != -np.inf:
                check_number(f"The logit_bias of token {token}", bias, -1e30, 1e30)

    @property
    def is_guided(self) -> bool:
        return self.json_schema is not None or self.regex is not None or self.grammar is not None

    @property
    def template_switches(self) -> dict[str, Any]:
        return dict(self.chat_template_kwargs) | ({} if self.think is None else {"enable_thinking": self.think})


def _model_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    names = ("temperature", *_FILTERS, "repetition_penalty") if config.get("do_sample") else ("repetition_penalty",)
    base = {"temperature": 1.0} if config.get("do_sample") else {}
    return base | {name: config[name] for name in names if config.get(name) is not None}
