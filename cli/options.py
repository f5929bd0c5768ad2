"""The library's options as flags, and how what was typed becomes its keywords."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Sequence
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from typer import Argument, Option

from ovspec.errors import InputError
from ovspec.pipelines.options import RunOptions
from ovspec.sampling.options import DecodingOptions
from ovspec.sampling.watermark import check_key
from ovspec.utils.files import parse_json_object, read_json, read_text
from ovspec.utils.options import Flag, Options

Keywords = dict[str, Any]
Group = dict[str, Any]

_PARSED_HERE = ("draft_tokens", "watermark_key")  # numbers that may be a word, or are a secret


def flags_of(options: type[Options], panel: str | None = None) -> Group:
    """Typer's parameter for each of the library's options that has a `Flag`."""
    group = {}
    for name, field in options.model_fields.items():
        for flag in (entry for entry in field.metadata if isinstance(entry, Flag)):
            words = name.replace("_", "-")
            has_three_states = flag.metavar is None and field.default is None
            long = f"--{words}/--no-{words}" if has_three_states else f"--{words}"
            option = Option(
                *filter(None, (flag.short, long)), metavar=flag.metavar, help=flag.help, rich_help_panel=panel
            )
            group[name] = Annotated[_typed_as(name, flag, field.annotation) | None, option]
    return group


def _typed_as(name: str, flag: Flag, annotation: Any) -> Any:
    """What Typer reads. Anything but a switch, a number or repeated text stays text, for the functions below."""
    if flag.metavar is None:
        return bool
    if annotation == Sequence[str]:
        return list[str]
    if name in _PARSED_HERE:
        return str
    kinds = _kinds_in(annotation)
    return next((kind for kind in (float, int) if kind in kinds), str)


def _kinds_in(annotation: Any) -> set[Any]:
    """The plain types in a union, at any depth."""
    if get_origin(annotation) is Annotated:
        return _kinds_in(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return {kind for member in get_args(annotation) for kind in _kinds_in(member)}
    return {get_origin(annotation) or annotation}


MODEL_ARGUMENT = Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.", show_default=False)]
_MODEL_OPTION = Option(
    "-m",
    "--model",
    metavar="MODEL",
    help="A bundle, export, GGUF file, Hugging Face id or folder, or catalog name. Default: the starter pair.",
    rich_help_panel="Run options",
)
RUN: Group = {"model": Annotated[str | None, _MODEL_OPTION]} | flags_of(RunOptions, "Run options")
DECODING = flags_of(DecodingOptions, "Decoding options")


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
    check_key(int(text) if text.strip().isdecimal() and len(text) <= 30 else text)
    return int(text)


def with_hidden_layers(given: Keywords) -> Keywords:
    if "hidden_layers" not in given:
        return given
    return given | {"hidden_layers": integers(given["hidden_layers"], "--hidden-layers", "2,15,27")}


def integers(text: str, flag: str, example: str, separator: str = ",") -> list[int]:
    try:
        return [int(part) for part in text.split(separator)]
    except ValueError:
        raise InputError(f"{flag} cannot be {text!r}. Write it like {example}.") from None
