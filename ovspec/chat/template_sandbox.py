"""Jinja's sandbox, with the helpers that transformers gives a chat template and a limit on its work."""

import json
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Some templates scan the whole conversation again for each message, which takes hours for very many.
# Work is counted in the fields and items that a template reads.
BASE_READS = 3_000_000
READS_PER_MESSAGE = 50

_reads_left: ContextVar[Iterator[int]] = ContextVar("reads_left")


class TooMuchWorkError(Exception):
    pass


class TemplateSandbox(ImmutableSandboxedEnvironment):
    def __init__(self, named_tokens: Mapping[str, str]) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters["tojson"] = _to_json
        self.globals.update(named_tokens, raise_exception=_raise_exception, strftime_now=_strftime_now)

    def getattr(self, obj: Any, attribute: str) -> Any:
        _count_read()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _count_read()
        return super().getitem(obj, argument)


def render_within_limit(template: jinja2.Template, messages: list[Any], variables: Mapping[str, Any]) -> str:
    allowance = _reads_left.set(iter(range(BASE_READS + READS_PER_MESSAGE * len(messages))))
    try:
        return template.render(variables, messages=messages)
    finally:
        _reads_left.reset(allowance)


def _count_read() -> None:
    reads = _reads_left.get(None)  # none while Jinja folds a template's constants
    if reads is not None and next(reads, None) is None:
        raise TooMuchWorkError


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it this way)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
