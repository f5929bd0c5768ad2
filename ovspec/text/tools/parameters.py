"""What each of a tool's parameters takes, for a format that writes strings differently from other values."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

from ovspec.errors import InputError
from ovspec.text.tools.definitions import Tool

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALL_TYPES = [*_TYPE_NAMES.values(), "null"]
_STRING_LIMITS = frozenset({"enum", "pattern", "minLength", "maxLength"})
_DEFINITIONS = ("$defs", "definitions")
_MOST_BRANCHES = 256


@dataclass(frozen=True)
class Parameter:
    is_required: bool
    strings: list[dict[str, Any]]  # the schemas that it may fit. Each has one type
    others: list[dict[str, Any]]

    @property
    def takes_any_string(self) -> bool:
        return any(not _STRING_LIMITS & schema.keys() for schema in self.strings)

    def takes(self, value: Any) -> bool:
        """By its type, for a value that is no string."""
        types = {_type_of(value), "number"} if _type_of(value) == "integer" else {_type_of(value)}
        return any(schema["type"] in types and value in schema.get("enum", [value]) for schema in self.others)


def parameters_of(tool: Tool) -> dict[str, Parameter]:
    root = tool.parameters
    definitions = {key: root[key] for key in _DEFINITIONS if key in root}
    parameters = {}
    try:
        for name, schema in root.get("properties", {}).items():
            branches = _branches(schema, root)
            strings = [branch for branch in branches if branch["type"] == "string"]
            others = [branch | definitions for branch in branches if branch["type"] != "string"]
            parameters[name] = Parameter(name in root.get("required", ()), strings, others)
    except (LookupError, TypeError, AttributeError):
        raise InputError(f"The parameters of the tool {tool.name} are not a valid JSON schema.") from None
    return parameters


def _branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """With references and unions at its top resolved."""
    branches: list[dict[str, Any]] = []
    pending = [schema]
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return branches
        schema = pending.pop(0)
        if not isinstance(schema, dict):
            schema = {}
        if "$ref" in schema:
            pending.append(reduce(getitem, schema["$ref"].split("/")[1:], root))
        elif union := schema.get("anyOf") or schema.get("oneOf"):
            pending += union
        elif len(schema.get("allOf", ())) == 1:
            pending += schema["allOf"]
        else:
            branches += _by_type(schema)
    raise InputError(f"A tool's parameter has more than {_MOST_BRANCHES} alternatives, or refers to itself.")


def _by_type(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    types = schema.get("type", _ALL_TYPES) if values is None else list(dict.fromkeys(map(_type_of, values)))
    for name in [types] if isinstance(types, str) else types:
        listed = {} if values is None else {"enum": [value for value in values if _type_of(value) == name]}
        yield schema | {"type": name} | listed


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")
