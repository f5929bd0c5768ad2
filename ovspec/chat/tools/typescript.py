"""A tool's schema, reduced to what gpt-oss's template can print as TypeScript. It shows anything else as `any`."""

import json
from itertools import count
from typing import Any

from ovspec.chat.tools.definitions import Tool
from ovspec.chat.tools.schema import ANY_TYPE

_MOST_PARTS = 512  # references can multiply a small schema, or lead in a circle
_MOST_DEPTH = 6


def printable(tool: Tool) -> Tool:
    parts = count()

    def reduced(schema: Any, depth: int) -> dict[str, Any]:
        if depth > _MOST_DEPTH or next(parts) > _MOST_PARTS or not isinstance(schema, dict):
            return {}
        branches = tool.schema.branches(schema)
        values = [branch for branch in branches if branch["type"] != "null"]
        if len(values) != 1:
            types = list(dict.fromkeys(branch["type"] for branch in branches))
            return _remarks(schema) | {"type": types if types and set(types) != set(ANY_TYPE) else "any"}
        (only,) = values
        shown = _remarks(only | schema) | {"type": only["type"], "nullable": len(branches) > 1}
        if only["type"] == "array":
            shown["items"] = reduced(only.get("items"), depth + 1)
        elif only["type"] == "object":
            shown["properties"] = {name: reduced(part, depth + 1) for name, part in only.get("properties", {}).items()}
            shown["required"] = only.get("required", [])
        elif "enum" in only:  # the template prints a list of types as it is, but an enum only of strings
            shown["type"] = [json.dumps(value, ensure_ascii=False) for value in only["enum"]]
        return shown

    parameters = {"type": "object"} | tool.schema.root
    if len(tool.schema.branches(parameters)) > 1:  # it cannot print a union of objects
        properties = {name: tool.schema.argument(name) for name in tool.schema.argument_names}
        parameters = {"type": "object", "properties": properties}
    return Tool(tool.name, tool.description, reduced(parameters, 0))


def _remarks(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: schema[key] for key in ("description", "default") if key in schema}
