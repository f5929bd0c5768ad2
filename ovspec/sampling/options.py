"""The decoding options of one request."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ovspec.chat.messages import joined_text
from ovspec.chat.template import Ending
from ovspec.chat.tools.definitions import ToolUse, parse_tool_use
from ovspec.chat.tools.registry import FORMATS
from ovspec.errors import InputError
from ovspec.sampling.watermark import MAX_CONTEXT_WIDTH, MAX_KEY
from ovspec.utils.options import Flag, Options, described, integer, number
from ovspec.utils.validation import LARGEST_NUMBER

LogitProcessor = Callable[[Sequence[int], np.ndarray], np.ndarray]

MAX_LOGPROBS = 20
RANDOM_SEED = -1  # as in llama.cpp and vLLM
_NEUTRAL_FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
_SURROGATE = re.compile("[\ud800-\udfff]")

_Bias = Annotated[float, Field(le=LARGEST_NUMBER, allow_inf_nan=True)]  # minus infinity bans a token
_STOP = described("text, or a list of texts")
_PROCESSORS = described("a list of functions (token_ids, logits) -> logits")
_KEY = Field(ge=0, le=MAX_KEY, repr=False, description="a whole number from 0 to 2**64 - 1")
_SALT = Field(min_length=1, repr=False, description="text, and not empty")


class DecodingOptions(Options):
    max_new_tokens: Annotated[
        int | None, integer(1), Flag("N", "Default: 512, or in chat the rest of the context.", short="-n")
    ] = None
    min_new_tokens: Annotated[int, integer(0)] = 0
    raw: Annotated[bool, Flag(None, "Continue the text as it is, with no chat template.")] = False
    system: Annotated[str | None, Flag("TEXT", "A system message.")] = None
    think: Annotated[bool | None, Flag(None, "The chat template's thinking switch.")] = None
    chat_template_kwargs: Mapping[Any, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tools: Annotated[Sequence[Any], described("a list of tools, as OpenAI's API takes them")] = ()
    tool_choice: Annotated[str | Mapping[Any, Any], described('"none", "auto", "required" or a dict')] = "auto"
    parallel_tool_calls: bool = True
    tool_format: str = "auto"
    prediction: Annotated[
        str | None, Flag("FILE", "Text that the answer should resemble. It changes only the speed.")
    ] = None
    max_draft_tokens: Annotated[int | None, integer(0)] = None
    stop: Annotated[Sequence[str], _STOP, Flag("TEXT", "End before this text. Repeatable.")] = ()
    stop_token_ids: Annotated[Sequence[int], described("a list of token ids")] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    ignore_eos: Annotated[bool, Flag(None, "Write on past the model's end of text.")] = False
    sampling: Annotated[
        Literal["greedy", "model"],
        Flag("BASE", "greedy, or model: start from its generation_config.json (chat's default)."),
    ] = "greedy"
    temperature: Annotated[float, number(0), Flag("T", "0 is greedy.")] = 0.0
    top_k: Annotated[int, integer(0), Flag("K", "Sample among the K likeliest tokens.")] = 0
    top_p: Annotated[
        float, number(0, 1, above=True), Flag("P", "Sample among the likeliest tokens that together reach P.")
    ] = 1.0
    min_p: Annotated[
        float, number(0, 1), Flag("P", "Sample among tokens at least P times as likely as the top one.")
    ] = 0.0
    repetition_penalty: Annotated[
        float, number(0.01, 100), Flag("R", "Above 1 discourages tokens that are in the prompt or answer.")
    ] = 1.0
    presence_penalty: Annotated[
        float, number(-100, 100), Flag("X", "Taken off the logit of each token that is in the answer.")
    ] = 0.0
    frequency_penalty: Annotated[float, number(-100, 100), Flag("X", "Likewise, for each time that it is.")] = 0.0
    penalty_window: Annotated[int | None, integer(0)] = None
    logit_bias: Mapping[int, _Bias] = Field(default_factory=dict, description="a dict from token ids to numbers")
    logit_processors: Annotated[Sequence[LogitProcessor], _PROCESSORS] = ()
    logprobs: Annotated[int | None, integer(0, MAX_LOGPROBS)] = None
    seed: Annotated[int | None, integer(-(2**63), 2**64 - 1), Flag("N", "Makes sampling repeatable.")] = None
    cache_salt: Annotated[str | None, _SALT] = None
    json_schema: Annotated[
        Mapping[Any, Any] | str | None,
        described("a dict, or JSON text"),
        Flag("JSON|FILE", "Answer in JSON that fits this schema."),
    ] = None
    regex: Annotated[str | None, Flag("TEXT", "Answer with a match of this regular expression.")] = None
    grammar: Annotated[str | None, Flag("FILE", "Answer within this Lark or GBNF grammar.")] = None
    watermark_key: Annotated[
        int | None, _KEY, Flag("N", "Mark the text with this secret. Safer in OVSPEC_WATERMARK_KEY.")
    ] = None
    watermark_context_width: Annotated[
        int, integer(1, MAX_CONTEXT_WIDTH), Flag("N", "Tokens that key the mark. Default: 4.")
    ] = 4
    watermark_deduplicate: Literal["single_turn", "all", "none"] = "single_turn"
    watermark_history: Annotated[int, integer(0)] = 8192

    @classmethod
    def parse(cls, given: Mapping[str, Any], generation_config: Mapping[str, Any] | None = None) -> "DecodingOptions":
        chosen = cls.known(given)
        if chosen.get("sampling") == "model":
            chosen = _model_defaults(generation_config or {}) | chosen
        if any(chosen.get(name, neutral) != neutral for name, neutral in _NEUTRAL_FILTERS.items()):
            chosen.setdefault("temperature", 1.0)  # a filter would do nothing to a greedy pick
        if chosen.get("seed") == RANDOM_SEED:
            del chosen["seed"]
        if isinstance(chosen.get("stop"), str):
            chosen["stop"] = [chosen["stop"]]
        if isinstance(chosen.get("logprobs"), bool):
            chosen["logprobs"] = 0 if chosen["logprobs"] else None
        if isinstance(predicted := chosen.get("prediction"), Mapping):  # OpenAI's shape
            chosen["prediction"] = joined_text(predicted.get("content"), "The content of prediction")
        if "watermark_key" not in chosen and (orphans := [name for name in chosen if name.startswith("watermark_")]):
            raise InputError(f"{orphans[0]} has no effect without a watermark_key. Give one, or leave it out.")
        return cls(**chosen)

    def _check_together(self) -> None:
        if not all(self.stop):
            raise InputError("stop must be text, or a list of texts, and none of them empty.")
        if any(_SURROGATE.search(text) for text in self.stop):
            raise InputError("A stop string is not valid Unicode, so it could never match. Send it as UTF-8.")
        if sum(value is not None for value in (self.json_schema, self.regex, self.grammar)) > 1:
            raise InputError("Give only one of json_schema, regex and grammar.")
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise InputError("The least number of new tokens is above the most. Lower the one, or raise the other.")
        if self.tool_format not in ("auto", *FORMATS):
            raise InputError(f"tool_format must be one of auto, {', '.join(FORMATS)}, not {self.tool_format!r}.")
        if self.is_guided and self.ignore_eos:
            raise InputError("A grammar or tool call ends with EOS, so it cannot go with ignore_eos. Drop one of them.")
        if self.is_guided and self.stop_token_ids:
            raise InputError("stop_token_ids could cut a grammar's text or a tool call short. Drop one of them.")
        if self.raw and self.needs_template:
            raise InputError("raw skips the chat template, so a system message, switch or tool would be lost.")
        if self.continue_final_message and self.add_generation_prompt:
            raise InputError("continue_final_message and add_generation_prompt exclude each other. Drop one.")
        if self.watermark_key is not None and (self.temperature == 0 or self.top_k == 1):
            raise InputError(
                "A watermark lives in the sampler's random choices, and greedy decoding makes none. "
                "Set a temperature above 0, such as 0.8, and no top_k of 1; or drop the key (OVSPEC_WATERMARK_KEY too)."
            )

    def for_choice(self, index: int) -> "DecodingOptions":
        """Each of a request's choices has its own seed. Nothing is checked or parsed again."""
        if self.seed is None or index == 0:
            return self
        return self.model_copy(update={"seed": (self.seed + index) % 2**64})

    @cached_property
    def cache_scope(self) -> str:
        """Whatever is kept of one request may serve only those with the same scope.

        It is a digest, so it is the same in every process, fit for a file's name, and does not show the salt.
        """
        return hashlib.sha256((self.cache_salt or "").encode("utf-8", "surrogatepass")).hexdigest()

    @property
    def constrains_answer(self) -> bool:
        return self.json_schema is not None or self.regex is not None or self.grammar is not None

    @property
    def is_guided(self) -> bool:
        return self.tool_use is not None or self.constrains_answer

    @cached_property
    def tool_use(self) -> ToolUse | None:
        return parse_tool_use(self.tools, self.tool_choice, self.parallel_tool_calls)

    @property
    def ending(self) -> Ending:
        if self.continue_final_message:
            return "open_turn"
        return "closed_turn" if self.add_generation_prompt is False else "new_turn"

    @property
    def continues_prompt(self) -> bool:
        return self.raw or self.continue_final_message

    @property
    def needs_template(self) -> bool:
        return self.system is not None or bool(self.template_switches or self.tool_use) or self.ending != "new_turn"

    @property
    def template_switches(self) -> dict[str, Any]:
        return dict(self.chat_template_kwargs) | ({} if self.think is None else {"enable_thinking": self.think})


def _model_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"temperature": 1.0} if config.get("do_sample") else {}
    names = ["repetition_penalty", "temperature", *_NEUTRAL_FILTERS] if defaults else ["repetition_penalty"]
    return defaults | {name: config[name] for name in names if config.get(name) is not None}
