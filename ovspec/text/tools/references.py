"""Follows the `$ref`s by which one part of a JSON schema names another."""

from typing import Any

_MOVED_ROOT = "tool"


def followed(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """What its reference names, with the keywords that stand beside it. Raises `LookupError` or `TypeError`."""
    found: Any = root
    for step in schema["$ref"].split("/")[1:]:
        found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    beside = {key: value for key, value in schema.items() if key != "$ref"}
    return (found if isinstance(found, dict) else {}) | beside


def standalone(part: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    moved = _with_moved_references(part)
    return part if moved == part else moved | {"$defs": {_MOVED_ROOT: _with_moved_references(root)}}


def _with_moved_references(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_moved_references(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _with_moved_references(item) for key, item in value.items()}
    if isinstance(value.get("$ref"), str):
        moved["$ref"] = value["$ref"].replace("#", f"#/$defs/{_MOVED_ROOT}", 1)
    return moved
