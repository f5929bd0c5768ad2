"""What each of a tool's parameters takes, for a format that writes strings differently from other values."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from typing import Any

from ovspec.errors import InputError
from ovspec.text.tools.definitions import Tool
from ovspec.text.tools.references import followed, standalone

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
ALL_TYPES = [*_TYPE_NAMES.values(), "null"]
_STRING_LIMITS = frozenset({"enum", "pattern", "minLength", "maxLength"})
_CONTENT_KEYWORDS = frozenset({"enum", "items", "prefixItems", "properties", "required", "additionalProperties"})
_BRACKETS = {"array": "[", "object": "{"}
_MOST_BRANCHES = 256


@dataclass(frozen=True)
class Parameter:
    is_required: bool
    strings: list[dict[str, Any]]  # the schemas that it may fit. Each has one type
    others: list[dict[str, Any]]

    @property
    def takes_any_string(self) -> bool:
        return any(not _STRING_LIMITS & schema.keys() for schema in self.strings)

    @property
    def bracketed(self) -> dict[str, list[dict[str, Any]]]:
        """By their first character, the lists and objects that are not free. A string must not pass for one."""
        found = {}
        for kind, bracket in _BRACKETS.items():
            schemas = [schema for schema in self.others if schema["type"] == kind]
            if schemas and all(_CONTENT_KEYWORDS & schema.keys() for schema in schemas):
                found[bracket] = schemas
        return found

    def takes(self, value: Any) -> bool:
        """For a value that is no string. What is inside a list or an object is the grammar's to check."""
        return any(_fits(value, schema) for schema in self.others)


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    kind = _type_of(value)
    if value not in schema.get("enum", [value]):
        return False
    if kind not in ("integer", "number"):
        return schema["type"] == kind
    return (
        schema["type"] in (kind, "number")
        and schema.get("minimum", -inf) <= value <= schema.get("maximum", inf)
        and schema.get("exclusiveMinimum", -inf) < value < schema.get("exclusiveMaximum", inf)
    )


@contextmanager
def refusing_invalid(tool: Tool) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"The parameters of the tool {tool.name} are not a valid JSON schema.") from None


def parameters_of(tool: Tool) -> dict[str, Parameter]:
    root = tool.parameters
    with refusing_invalid(tool):
        required = root.get("required", ())
        schemas = dict(root.get("properties", {}))
        for name in required:
            schemas.setdefault(name, root.get("additionalProperties"))
        return {name: _parameter(schema, root, name in required) for name, schema in schemas.items()}


def free_parameter(tool: Tool) -> Parameter | None:
    """What every argument takes, for a tool that names none and asks for others."""
    schema = tool.parameters.get("additionalProperties", False)
    if schema is False or parameters_of(tool):
        return None
    with refusing_invalid(tool):
        return _parameter(schema, tool.parameters, is_required=False)


def _parameter(schema: Any, root: dict[str, Any], is_required: bool) -> Parameter:
    branches = branches_of(schema, root)
    strings = [branch for branch in branches if branch["type"] == "string"]
    others = [standalone(branch, root) for branch in branches if branch["type"] != "string"]
    return Parameter(is_required, strings, others)


def branches_of(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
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
            pending.append(followed(schema, root))
        elif union := schema.get("anyOf") or schema.get("oneOf"):
            pending += union
        elif len(schema.get("allOf", ())) == 1:
            pending += schema["allOf"]
        else:
            branches += _by_type(schema)
    raise InputError(f"A tool's parameter has more than {_MOST_BRANCHES} alternatives, or refers to itself.")


def _by_type(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    types = schema.get("type", ALL_TYPES) if values is None else list(dict.fromkeys(map(_type_of, values)))
    for name in [types] if isinstance(types, str) else types:
        listed = {} if values is None else {"enum": [value for value in values if _type_of(value) == name]}
        yield schema | {"type": name} | listed


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")
