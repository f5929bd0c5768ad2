"""Chat templates, rendered in Jinja's sandbox with the helpers that transformers provides."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NoReturn

import jinja2
from jinja2 import meta
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ovspec.errors import InputError, ModelError
from ovspec.utils.files import read_optional_json, read_text

Message = Mapping[str, Any]
# Where a rendered conversation stops: where the assistant starts to answer, after its last message, or inside that.
Ending = Literal["new_turn", "closed_turn", "open_turn"]

_RESERVED = frozenset({"messages", "add_generation_prompt", "bos_token", "eos_token", "pad_token", "unk_token"})


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it this way)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            named_tokens, raise_exception=_raise_exception, strftime_now=lambda layout: datetime.now().strftime(layout)
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise ModelError(f"The model's chat template is broken: {error}. Use --raw to go without it.") from None
        self.source = source
        self.switches = meta.find_undeclared_variables(environment.parse(source)) - _RESERVED

    @classmethod
    def load(cls, folder: Path, config: Mapping[str, Any]) -> "ChatTemplate | None":
        """`config` is the tokenizer's."""
        file = folder / "chat_template.jinja"
        source = read_text(file) if file.is_file() else config.get("chat_template")
        source = source or read_optional_json(folder / "chat_template.json").get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if not source:
            return None
        named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        return cls(source, named_tokens)

    @cached_property
    def shows_later_system_messages(self) -> bool:
        """Some templates refuse any but the first, and gpt-oss's drops them."""
        marker = secrets.token_hex(8)
        turns = [("system", "a"), ("system", marker), ("user", "b"), ("assistant", "c"), ("system", marker)]
        try:
            text = self.render([{"role": role, "content": content} for role, content in [*turns, ("user", "d")]], {})
        except InputError:
            return False
        return text.count(marker) == 2

    def render(self, messages: Sequence[Message], switches: Mapping[str, Any], ending: Ending = "new_turn") -> str:
        for name, value in switches.items():
            # A model that never thinks already does what `enable_thinking=False` asks.
            if name not in self.switches and (name, value) != ("enable_thinking", False):
                known = ", ".join(sorted(self.switches)) or "none"
                raise InputError(f"This model's chat template has no switch {name!r} (it has: {known}). Leave it out.")
        if ending != "open_turn":
            return self._render(messages, switches, add_generation_prompt=ending == "new_turn")
        marker = secrets.token_hex(8)
        last = dict(messages[-1]) | {"content": messages[-1]["content"] + marker}
        text, found, _ = self._render([*messages[:-1], last], switches, add_generation_prompt=False).partition(marker)
        if not found:
            raise InputError("The model's chat template leaves out the last message, so it cannot be continued.")
        return text

    def _render(self, messages: Sequence[Message], switches: Mapping[str, Any], *, add_generation_prompt: bool) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=add_generation_prompt, **switches)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The model's chat template refused these messages: {error}") from None
