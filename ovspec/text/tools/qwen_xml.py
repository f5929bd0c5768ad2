"""Qwen3.5's and Qwen3-Coder's format: a tag for each argument. Strings stand bare, so the schema gives the types."""

import json
import re
from typing import Any

from pydantic_core import from_json

from ovspec.errors import InputError
from ovspec.text.stops import partial_match_start
from ovspec.text.tools.arguments import ArgumentsReader
from ovspec.text.tools.definitions import Tool
from ovspec.text.tools.format import ToolFormat
from ovspec.text.tools.lark import ANY_TEXT, Lark, one_of, quoted
from ovspec.text.tools.parameters import Parameter, free_parameter, parameters_of

_VALUE_END = "\n</parameter>\n"
_NEXT_TAG = re.compile(r"<parameter=(.*?)>\n|</function>")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template prints them


class QwenXml(ToolFormat):
    name = "qwen-xml"
    signs = ("<tool_call>", "<function=", "<parameter=")
    opener = "<tool_call>"
    before_name = "\n<function="
    after_name = ">\n"
    after_arguments = "</function>\n</tool_call>"
    separator = "\n<tool_call>"

    def arguments_grammar(self, lark: Lark, tool: Tool) -> str:
        if free := free_parameter(tool):
            return f'("<parameter=" /[^<>\\n]+/ ">\\n" {_value_grammar(lark, free)})*'
        parts = []
        for name, parameter in parameters_of(tool).items():
            if "\n" in name:
                raise InputError(f"A parameter of the tool {tool.name} has a line break in its name. Rename it.")
            tag = quoted(f"<parameter={name}>\n")
            parts.append(f"({tag} {_value_grammar(lark, parameter)}){'' if parameter.is_required else '?'}")
        return " ".join(parts)

    def arguments_reader(self, tool: Tool) -> ArgumentsReader:
        return _TagReader(parameters_of(tool), free_parameter(tool))

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        texts = {name: value if isinstance(value, str) else _json(value) for name, value in arguments.items()}
        return "".join(f"<parameter={name}>\n{text}{_VALUE_END}" for name, text in texts.items())


def _value_grammar(lark: Lark, parameter: Parameter) -> str:
    bracketed = parameter.bracketed
    choices = [lark.until(_string_grammar(lark, schema, list(bracketed)), _VALUE_END) for schema in parameter.strings]
    if parameter.takes_any_string:  # which already covers the rest
        others = [lark.json(schema) for schemas in bracketed.values() for schema in schemas]
    else:
        others = [lark.json(schema) for schema in parameter.others]
        others += [quoted(word) for word, value in _PYTHON_WORDS.items() if parameter.takes(value)]
    if others:
        choices.append(f"{one_of(others)} {quoted(_VALUE_END)}")
    return one_of(choices)


def _string_grammar(lark: Lark, schema: dict[str, Any], forbidden_starts: list[str]) -> str:
    if "enum" in schema:
        return one_of(map(quoted, schema["enum"]))
    conditions = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
    if pattern := schema.get("pattern"):
        conditions.append(_containing(pattern))
    conditions += [f"~({quoted(start)} {ANY_TEXT})" for start in forbidden_starts]
    conditions.append(f"~({ANY_TEXT} {quoted(_VALUE_END.rstrip())} {ANY_TEXT})")
    return lark.terminal(" & ".join(conditions))


def _containing(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it is anchored."""
    inner = pattern.removeprefix("^")
    before = "" if inner != pattern else ANY_TEXT
    inner, end_anchors = re.subn(r"(?<!\\)\$$", "", inner)
    after = "" if end_anchors else ANY_TEXT
    escaped = re.sub(r"(\\.)|/", lambda match: match[1] or r"\/", inner)
    return f"({before} /(?:{escaped})/ {after})"


class _TagReader:
    """Turns the tags into JSON. A value that can only be a string streams, and any other waits for its end."""

    def __init__(self, parameters: dict[str, Parameter], free: Parameter | None) -> None:
        self._parameters = parameters
        self._free = free
        self._open: Parameter | None = None
        self._has_any = False
        self._buffer = ""

    def add(self, text: str) -> tuple[str, str | None]:
        self._buffer += text
        written = ""
        while True:
            if self._open:
                written += self._read_value(self._open)
            tag = None if self._open else _NEXT_TAG.match(self._buffer)
            if tag is None:
                return written, None
            self._buffer = self._buffer[tag.end() :]
            if tag[1] is None:
                return written + ("}" if self._has_any else "{}"), self._buffer
            self._open = self._free or self._parameters[tag[1]]
            written += f"{', ' if self._has_any else '{'}{_json(tag[1])}: " + ("" if self._open.others else '"')
            self._has_any = True

    def _read_value(self, parameter: Parameter) -> str:
        value, has_ended, rest = self._buffer.partition(_VALUE_END)
        if has_ended:
            self._open = None
            self._buffer = rest
            return _as_json(value, parameter) if parameter.others else _json(value)[1:]
        if parameter.others:
            return ""
        certain = partial_match_start(value, [_VALUE_END])
        self._buffer = value[certain:]
        return _json(value[:certain])[1:-1]


def _as_json(text: str, parameter: Parameter) -> str:
    """As another type where the parameter takes it as that, and otherwise as a string."""
    try:
        value = _PYTHON_WORDS[text] if text in _PYTHON_WORDS else from_json(text, allow_inf_nan=False)
    except ValueError:
        return _json(text)
    if parameter.strings and (text != text.strip() or not parameter.takes(value)):
        return _json(text)
    return _json(value) if text in _PYTHON_WORDS else text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
