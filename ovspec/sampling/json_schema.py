"""A JSON schema as users give it. Unknown keys mean nothing in a schema, so a wrapped one would allow anything."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ovspec.chat.tools.references import map_parts, with_plain_references
from ovspec.chat.tools.schema import says_nothing
from ovspec.chat.tools.values import STRING_FORMATS
from ovspec.sampling import grammar_limits as limits
from ovspec.utils.files import parse_json_object

# Where OpenAI's response formats and tools, and Anthropic's tools, keep a schema, and what stands beside it there.
_WRAPPED_UNDER = ("json_schema", "schema", "function", "parameters", "input_schema")
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")
_WRAPPER_KEYS = frozenset({"type", "name", "description", "strict"})

_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "definitions"})
_KEYWORDS = frozenset(
    """
    type enum const anyOf oneOf allOf not if properties required additionalProperties patternProperties propertyNames
    minProperties maxProperties items prefixItems contains minItems maxItems uniqueItems pattern format minLength
    maxLength minimum maximum exclusiveMinimum exclusiveMaximum multipleOf $ref
    """.split()  # noqa: SIM905
)
# llguidance reads bounds as 64-bit floats, and fails on those from 2**63 on.
_WIDEST_BOUND = 2**63 - 1024


def read_schema(given: Mapping[str, Any] | str) -> dict[str, Any]:
    """Unwrapped, with plain references, and within the limits. Raises `ValueError`."""
    text = given if isinstance(given, str) else json.dumps(dict(given), ensure_ascii=False)
    limits.check_size(text)
    schema = parse_json_object(text, "The JSON schema cannot be used: it")
    while inner := _wrapped(schema):
        schema = schema[inner]
    unknown = [key for key in schema if key not in _ANNOTATIONS and not key.startswith(("$", "x-"))]
    if unknown and not _KEYWORDS & schema.keys():
        raise ValueError(
            f"it has {unknown[0]!r} but no keyword of JSON Schema, so it would allow anything. "
            'Write it like {"type": "object", "properties": {"name": {"type": "string"}}}.'
        )
    schema, dangling = with_plain_references(schema)
    if dangling:
        raise ValueError(f"its $ref {dangling[0]!r} leads to no schema. Point it at one under $defs.")
    limits.check_schema_depth(schema)
    return _enforceable(schema)


def _enforceable(given: dict[str, Any]) -> dict[str, Any]:
    """No answer fits the result without fitting `given`. llguidance refuses any other keyword by its name."""
    schema = {key: value for key, value in map_parts(given, _enforceable).items() if not says_nothing(key, value)}
    if isinstance(schema.get("format"), str) and schema["format"] not in STRING_FORMATS:
        del schema["format"]
    if schema.pop("uniqueItems", False) and schema.get("maxItems") not in (0, 1):
        raise ValueError(
            "no grammar can enforce its uniqueItems. Leave that out (in pydantic, use a list and not a set), "
            "and drop any repeats afterwards."
        )
    for keyword in ("minimum", "exclusiveMinimum"):
        if isinstance(schema.get(keyword), int | float):
            schema[keyword] = _rounded_towards(math.inf, max(schema[keyword], -_WIDEST_BOUND))
    for keyword in ("maximum", "exclusiveMaximum"):
        if isinstance(schema.get(keyword), int | float):
            schema[keyword] = _rounded_towards(-math.inf, min(schema[keyword], _WIDEST_BOUND))
    _check_width(schema)
    return schema


def _rounded_towards(inside: float, bound: float) -> float:
    """A whole number that no float equals must not be rounded to one that lets more in."""
    if abs(bound) > _WIDEST_BOUND or (nearest := float(bound)) == bound:
        return bound
    is_inside = (nearest > bound) == (inside > bound)
    return int(nearest if is_inside else math.nextafter(nearest, inside))


def _check_width(schema: dict[str, Any]) -> None:
    properties = schema.get("properties")
    required = schema.get("required")
    if not isinstance(properties, dict):
        return
    num_optional = len(properties.keys() - set(map(str, required if isinstance(required, list) else ())))
    if num_optional > limits.MAX_PROPERTIES:
        raise ValueError(
            f"one object has {num_optional} optional properties, and the limit is {limits.MAX_PROPERTIES}."
        )


def _wrapped(schema: dict[str, Any]) -> str | None:
    """The key under which this wrapper holds its content, if it is one."""
    others = list(schema.keys() - _WRAPPER_KEYS)
    is_wrapper = len(others) == 1 and others[0] in _WRAPPED_UNDER and schema.get("type") in _WRAPPER_TYPES
    return others[0] if is_wrapper and isinstance(schema[others[0]], dict) else None
