"""Tools, the choice among them, and calls, as OpenAI's API shapes them."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ovspec.chat.messages import plain_json
from ovspec.chat.tools.references import with_root_followed
from ovspec.chat.tools.schema import ToolSchema
from ovspec.errors import InputError

NAME = r"[A-Za-z0-9_.:/-]+"  # needs no escape in any format
MAX_TOOLS = 128
_LONGEST_NAME = 128
_OBJECT_KEYWORDS = frozenset({"type", "properties", "additionalProperties", "anyOf", "oneOf", "allOf", "$ref"})
_TOOL_SHAPE = '{"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}'


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=new_call_id, compare=False)
    written: str | None = field(default=None, compare=False, repr=False)  # the arguments, as they were streamed

    def to_openai(self) -> dict[str, Any]:
        # Written anew, 19.90 would lose its zero, and a long number its digits.
        function = {"name": self.name, "arguments": self.written or json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class ToolCallDelta:
    """The next piece of a call's arguments, as JSON text. Only a call's first delta has its id and name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    is_strict: bool = False  # its calls must fit every keyword of its schema
    enforced: dict[str, Any] | None = None  # a narrower schema for the grammar, which would only clutter the prompt

    def to_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    @cached_property
    def schema(self) -> ToolSchema:
        return ToolSchema(self.name, self.enforced or self.parameters, is_strict=self.is_strict)


@dataclass(frozen=True)
class ToolUse:
    """What one answer may do with tools."""

    declared: list[Tool]  # the prompt lists these
    allowed: list[Tool]
    is_required: bool
    is_parallel: bool


def parse_tool_use(tools: Sequence[Any], choice: str | Mapping[str, Any], is_parallel: bool) -> ToolUse | None:
    """None if no call may be made."""
    if len(tools) > MAX_TOOLS:
        raise InputError(f"There are {len(tools)} tools, and the limit is {MAX_TOOLS}.")
    declared = [parse_tool(tool, number) for number, tool in enumerate(tools, 1)]
    by_name = {tool.name: tool for tool in declared}
    if len(by_name) < len(declared):
        raise InputError("Two tools have the same name. Give each its own.")
    mode, names = _parse_choice(choice)
    if mode == "none" or (mode == "auto" and not declared):
        return None
    if not declared:
        raise InputError("tool_choice asks for a call, and there are no tools. Give tools, or leave it out.")
    for name in names:
        if not isinstance(name, str) or name not in by_name:
            raise InputError(f"tool_choice names {name!r}, and the tools are: {', '.join(by_name)}.")
    allowed = [tool for tool in declared if tool.name in names or not names]
    return ToolUse(declared, allowed, mode != "auto", is_parallel and mode != "function")


def _function(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Chat completions nest a function's fields, and the Responses API does not."""
    nested = given.get("function")
    return nested if isinstance(nested, Mapping) else given


def parse_tool(given: Any, number: int) -> Tool:
    if isinstance(given, Tool):
        return given
    if not isinstance(given, Mapping) or given.get("type", "function") != "function":
        raise InputError(f"Tool {number} must be a function: {_TOOL_SHAPE}.")
    function = _function(given)
    name = function.get("name")
    if not (isinstance(name, str) and len(name) <= _LONGEST_NAME and re.fullmatch(NAME, name)):
        raise InputError(f"Tool {number} needs a name of up to {_LONGEST_NAME} letters, digits and _.:/- signs.")
    description = function.get("description") or ""
    parameters = function.get("parameters") or function.get("input_schema") or {"type": "object", "properties": {}}
    if not isinstance(description, str):
        raise InputError(f"The description of the tool {name} must be text.")
    schema = _parse_parameters(parameters, f"The parameters of the tool {name}")
    return Tool(name, description, schema, is_strict=bool(function.get("strict") or given.get("strict")))


def _parse_parameters(given: Any, what: str) -> dict[str, Any]:
    schema = plain_json(given, what) if isinstance(given, Mapping) else {}
    if "$ref" in schema:  # as pydantic writes a model that holds itself
        schema = with_root_followed(schema)
        if not _describes_object(schema):
            raise InputError(f"{what} have a $ref that leads to no object's schema. Point it at one under $defs.")
    if not _describes_object(schema):
        raise InputError(f'{what} must be a JSON schema, like {{"type": "object", "properties": {{...}}}}.')
    return schema


def _describes_object(schema: dict[str, Any]) -> bool:
    return schema.get("type", "object") == "object" and bool(_OBJECT_KEYWORDS & schema.keys())


def _parse_choice(choice: str | Mapping[str, Any]) -> tuple[str, list[Any]]:
    """The mode, and the names that it is limited to."""
    if choice in ("none", "auto", "required"):
        return str(choice), []
    if isinstance(choice, Mapping) and choice.get("type") == "function":
        return "function", [_function(choice).get("name")]
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        match choice.get("allowed_tools", choice):
            case {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}:
                return mode, [_function(tool).get("name") if isinstance(tool, Mapping) else tool for tool in tools]
    raise InputError(
        'tool_choice must be "none", "auto", "required", {"type": "function", "function": {"name": ...}}, '
        "or of type allowed_tools."
    )
