"""The groups of options that several commands share, and how they become the library's keywords."""

import functools
import inspect
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ovspec.errors import InputError
from ovspec.utils.files import parse_json_object, read_json, read_text

Keywords = dict[str, Any]
Group = dict[str, Any]


def _group(panel: str, *entries: tuple[Any, ...]) -> Group:
    """Each entry is the keyword, its type, its metavar, its help, and any flags besides the one named after it."""
    return {
        name: Annotated[
            kind | None,
            Option(*(flags or [f"--{name.replace('_', '-')}"]), metavar=metavar, help=text, rich_help_panel=panel),
        ]
        for name, kind, metavar, text, *flags in entries
    }


MODEL_ARGUMENT = Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.", show_default=False)]

RUN = _group(
    "Run options",
    (
        "model",
        str,
        "MODEL",
        "A bundle, export, GGUF file, Hugging Face id or folder, or catalog name. Default: the starter pair.",
        "-m",
        "--model",
    ),
    ("device", str, "DEVICE", "CPU (default), GPU, GPU.1 or NPU.", "-d", "--device"),
    ("draft_device", str, "DEVICE", "Where the draft runs. Default: with the target."),
    ("emulate_npu", bool, None, "Run the NPU plugin's path on the CPU."),
    ("pipeline", str, "KIND", "auto (default), stateful or batching."),
    ("kernels", str, "KIND", "Who computes on the CPU: auto (default: ovspec where it can), ovspec or openvino."),
    ("threads", int, "N", "CPU threads. Default: one for each core."),
    ("max_context", int, "N", "Prompt plus answer. Default: the model's limit; 4096 on the NPU."),
    ("drafter", str, "KIND", "auto (default: all that the model has), eagle3, dflash, mtp, model, lookup or none."),
    ("draft_tokens", str, "auto|N", "Drafts for each pass. auto (default) chooses at every step."),
    ("draft_shape", str, "SHAPE", "chain, tree, or auto (default): a tree unless the number of drafts is fixed."),
    ("draft_schedule", str, "1:4,4:2", "Drafts by batch size: the smallest key at or above it, else 0."),
    ("weight_format", str, "FORMAT", "fp32, fp16, int8 or int4, when converting on the fly."),
    ("lora", str, "ADAPTER", "A PEFT adapter's folder or Hugging Face id, merged when the model is converted."),
    ("ov_config", str, "JSON|FILE", "OpenVINO properties for the target."),
    ("draft_ov_config", str, "JSON|FILE", "OpenVINO properties for the draft."),
    ("exact", bool, None, "f32 arithmetic and cache: the same text on every pipeline, more slowly."),
    ("max_batch_size", int, "N", "Requests in one pass. Default: 64."),
    ("cache_tokens", int, "N", "The most that the KV cache may hold. Default: a third of free memory."),
)

DECODING = _group(
    "Decoding options",
    ("max_new_tokens", int, "N", "Default: 512, or in chat the rest of the context.", "-n", "--max-new-tokens"),
    ("raw", bool, None, "Continue the text as it is, with no chat template."),
    ("system", str, "TEXT", "A system message."),
    ("stop", list[str], "TEXT", "End before this text. Repeatable."),
    ("ignore_eos", bool, None, "Write on past the model's end of text."),
    ("sampling", str, "BASE", "greedy, or model: start from its generation_config.json (chat's default)."),
    ("temperature", float, "T", "0 is greedy."),
    ("top_k", int, "K", "Sample among the K likeliest tokens."),
    ("top_p", float, "P", "Sample among the likeliest tokens that together reach P."),
    ("min_p", float, "P", "Sample among tokens at least P times as likely as the top one."),
    ("repetition_penalty", float, "R", "Above 1 discourages tokens that are in the prompt or answer."),
    ("presence_penalty", float, "X", "Taken off the logit of each token that is in the answer."),
    ("frequency_penalty", float, "X", "Likewise, for each time that it is."),
    ("seed", int, "N", "Makes sampling repeatable."),
    ("think", bool, None, "The chat template's thinking switch.", "--think/--no-think"),
    ("json_schema", str, "JSON|FILE", "Answer in JSON that fits this schema."),
    ("regex", str, "TEXT", "Answer with a match of this regular expression."),
    ("grammar", Path, "FILE", "Answer within this Lark or GBNF grammar."),
    ("prediction", Path, "FILE", "Text that the answer should resemble. It changes only the speed."),
) | _group(
    "Watermark options",
    ("watermark_key", str, "N", "Mark the text with this secret. Safer in OVSPEC_WATERMARK_KEY."),
    ("watermark_context_width", int, "N", "Tokens that key the mark. Default: 4."),
)


def with_options(
    without: Collection[str] = (), **groups: Group
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add each group's flags to a command, which gets those that were given as one dict for each group."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        added = {name: kind for group in groups.values() for name, kind in group.items() if name not in without}

        @functools.wraps(command)
        def grouped(**given: Any) -> None:
            for label, group in groups.items():
                values = {name: given.pop(name) for name in group if name in added}
                given[label] = {name: value for name, value in values.items() if value is not None}
            command(**given)

        keyword = inspect.Parameter.KEYWORD_ONLY
        extra = [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in added.items()]
        grouped.__signature__ = inspect.Signature([*own, *extra])  # type: ignore[attr-defined]
        grouped.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *extra)}
        return grouped

    return decorate


def run_keywords(given: Keywords, model_argument: str | None = None) -> tuple[str | None, Keywords]:
    """The model, and the other run options."""
    if model_argument is not None and "model" in given:
        raise InputError("The model is named twice, as an argument and with --model. Give one.")
    keywords: Keywords = {"model": model_argument} | given
    for name in keywords.keys() & {"ov_config", "draft_ov_config"}:
        keywords[name] = _json_or_file(keywords[name], f"--{name.replace('_', '-')}")
    if "draft_tokens" in keywords:
        keywords["draft_tokens"] = draft_length(keywords["draft_tokens"], keywords.get("drafter"))
    if keywords.get("drafter") == "none":
        keywords["draft_tokens"] = 0  # no caller proposes drafts here, so the NPU needs only one row
    if "draft_schedule" in keywords:
        pairs = [integers(pair, "--draft-schedule", "1:4,4:2", ":") for pair in keywords["draft_schedule"].split(",")]
        if any(len(pair) != 2 for pair in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
            raise InputError("--draft-schedule takes SIZE:DRAFTS pairs with different sizes, such as 1:4,4:2.")
        keywords["draft_schedule"] = {size: length for size, length in pairs}  # noqa: C416 (mypy cannot see the length)
    return keywords.pop("model", None), keywords


def _json_or_file(text: str, flag: str) -> dict[str, Any]:
    return parse_json_object(text, flag) if text.lstrip().startswith("{") else read_json(text)


def draft_length(text: str, drafter: str | None) -> int | str:
    if text.strip() == "auto":
        return "auto"
    length, *more = integers(text, "--draft-tokens", "auto or 3")
    if more:
        raise InputError("--draft-tokens takes one length here. `ovspec bench` compares several.")
    if length and drafter == "none":
        raise InputError("--drafter none makes no drafts, so --draft-tokens would do nothing. Drop one of them.")
    return length


def decoding_keywords(given: Keywords) -> Keywords:
    keywords = dict(given)
    if "json_schema" in keywords:
        keywords["json_schema"] = _json_or_file(keywords["json_schema"], "--json-schema")
    for name in keywords.keys() & {"grammar", "prediction"}:
        keywords[name] = read_text(keywords[name])
    return keywords | {"watermark_key": watermark_key(keywords.get("watermark_key"))}


def watermark_key(text: str | None) -> int | None:
    """Parsed here, since the parser's own error would repeat the secret."""
    text = os.environ.get("OVSPEC_WATERMARK_KEY") or None if text is None else text
    if text is None:
        return None
    from ovspec.sampling.watermark import check_key

    check_key(int(text) if text.strip().isdecimal() and len(text) <= 30 else text)
    return int(text)


def integers(text: str, flag: str, example: str, separator: str = ",") -> list[int]:
    try:
        return [int(part) for part in text.split(separator)]
    except ValueError:
        raise InputError(f"{flag} cannot be {text!r}. Write it like {example}.") from None
