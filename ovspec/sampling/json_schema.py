"""A JSON schema as users give it. Unknown keys mean nothing in a schema, so a wrapped one would allow anything."""

import json
from collections.abc import Mapping
from typing import Any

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
# Keywords that hold further schemas, directly or by name.
_SCHEMAS = frozenset({"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"})
_SCHEMAS_BY_NAME = frozenset({"properties", "patternProperties", "$defs", "definitions"})
# Those that llguidance enforces. To JSON Schema, any other is a remark.
_FORMATS = frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"})


def read_schema(given: Mapping[str, Any] | str) -> dict[str, Any]:
    """Unwrapped, and within the limits. Raises `ValueError`."""
    text = given if isinstance(given, str) else json.dumps(dict(given), ensure_ascii=False)
    limits.check_size(text)
    schema = parse_json_object(text, "It")
    while inner := _wrapped(schema):
        schema = schema[inner]
    unknown = [key for key in schema if key not in _ANNOTATIONS and not key.startswith(("$", "x-"))]
    if unknown and not _KEYWORDS & schema.keys():
        raise ValueError(
            f"it has {unknown[0]!r} but no keyword of JSON Schema, so it would allow anything. "
            'Write it like {"type": "object", "properties": {"name": {"type": "string"}}}.'
        )
    limits.check_schema_depth(schema)
    _drop_remarks(schema)
    return schema


def _drop_remarks(schema: Any) -> None:
    """Keywords that schema generators add and that no grammar can enforce, though their senders do not need it to."""
    if isinstance(schema, list):
        for item in schema:
            _drop_remarks(item)
    if not isinstance(schema, dict):
        return
    schema.pop("uniqueItems", None)  # pydantic's mark for a set, which drops the repeats itself
    if schema.get("propertyNames") == {"type": "string"}:
        del schema["propertyNames"]
    if isinstance(schema.get("format"), str) and schema["format"] not in _FORMATS:
        del schema["format"]
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            _drop_remarks(list(value.values()))
        elif keyword in _SCHEMAS:
            _drop_remarks(value)


def _wrapped(schema: dict[str, Any]) -> str | None:
    """The key under which this wrapper holds its content, if it is one."""
    others = list(schema.keys() - _WRAPPER_KEYS)
    is_wrapper = len(others) == 1 and others[0] in _WRAPPED_UNDER and schema.get("type") in _WRAPPER_TYPES
    return others[0] if is_wrapper and isinstance(schema[others[0]], dict) else None
