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
    return schema


def _wrapped(schema: dict[str, Any]) -> str | None:
    """The key under which this wrapper holds its content, if it is one."""
    others = list(schema.keys() - _WRAPPER_KEYS)
    is_wrapper = len(others) == 1 and others[0] in _WRAPPED_UNDER and schema.get("type") in _WRAPPER_TYPES
    return others[0] if is_wrapper and isinstance(schema[others[0]], dict) else None
