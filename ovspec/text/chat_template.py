"""Chat templates, rendered in Jinja's sandbox with the helpers that transformers provides."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import meta
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ovspec.errors import InputError, ModelError
from ovspec.utils.files import read_optional_json, read_text

Message = Mapping[str, Any]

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
    def load(cls, folder: Path) -> "ChatTemplate | None":
        config = read_optional_json(folder / "special_tokens_map.json")
        config |= read_optional_json(folder / "tokenizer_config.json")
        file = folder / "chat_template.jinja"
        source = read_text(file) if file.is_file() else config.get("chat_template")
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

    def render(self, messages: Sequence[Message], switches: Mapping[str, Any]) -> str:
        """The conversation up to where the assistant starts to answer."""
        for name, value in switches.items():
            # A model that never thinks already does what `enable_thinking=False` asks.
            if name not in self.switches and (name, value) != ("enable_thinking", False):
                known = ", ".join(sorted(self.switches)) or "none"
                raise InputError(f"This model's chat template has no switch {name!r} (it has: {known}). Leave it out.")
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **switches)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The model's chat template refused these messages: {error}") from None


def parse_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Checked copies of OpenAI-style messages, with text parts joined into one string."""
    parsed = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or "content" not in message:
            raise InputError(f"Message {number} must be an object with a 'role' and a 'content'.")
        role, content = message.get("role"), message["content"]
        if role not in ("system", "developer", "user", "assistant", "tool"):
            raise InputError(f"Message {number} has the role {role!r}. Use system, user, assistant or tool.")
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise InputError(f"The content of message {number} must be text, or a list of parts of type 'text'.")
        parsed.append({"role": "system" if role == "developer" else role, "content": content})
    return parsed


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
