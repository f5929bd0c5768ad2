"""A schema, regex, choice or grammar for the answer, as OpenAI, vLLM and llama.cpp each spell it."""

import json
from typing import Any

from ovspec.chat.tools.patterns import one_of, quoted
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields

MAX_SCHEMA_BYTES = 64_000

_FORMAT_LABELS = frozenset({"type", "name", "description", "strict"})
_SPELLINGS = {
    "json": ("guided_json", "json_schema"),
    "regex": ("guided_regex",),
    "choice": ("guided_choice",),
    "grammar": ("guided_grammar", "grammar"),
}


def take_constraint(fields: Fields, response_format: Any) -> dict[str, Any]:
    """As decoding options."""
    given = [(kind, fields.take(name)) for kind, names in _SPELLINGS.items() for name in names]
    given.append(("json", _schema_of(response_format)))
    for kind, value in fields.take("structured_outputs", kind=dict, default={}).items():
        if kind in _SPELLINGS:
            given.append((kind, value))
        elif kind == "json_object" and value:
            given.append(("json", {"type": "object"}))
        elif kind == "structural_tag" and value:
            fields.refuse(f"structured_outputs.{kind}")
        elif value:
            fields.ignore(f"structured_outputs.{kind}")
    given = [(kind, value) for kind, value in given if value not in (None, "")]
    if len(given) > 1:
        raise ApiError(400, "Give only one schema, regex, choice or grammar.", "response_format")
    return _as_options(*given[0]) if given else {}


def _as_options(kind: str, value: Any) -> dict[str, Any]:
    if kind == "choice":
        if not (isinstance(value, list) and value and all(isinstance(text, str) and text for text in value)):
            raise ApiError(400, "A choice must be a list of texts, none of them empty.", "guided_choice")
        return {"grammar": f"start: CHOICE\nCHOICE: {one_of(map(quoted, value))}"}
    if kind != "json":
        return {kind: value}
    if len(json.dumps(value)) > MAX_SCHEMA_BYTES:
        raise ApiError(400, f"The schema is larger than {MAX_SCHEMA_BYTES} bytes.", "response_format")
    return {"json_schema": value}


def _schema_of(wanted: Any) -> dict[str, Any] | None:
    """OpenAI's shapes, and llama.cpp's, which has `schema` beside the type. Any other key may be a constraint too."""
    if wanted in (None, {}):
        return None
    refusal = ApiError(
        400, "The response's format must be of type text, json_object, or json_schema with a schema.", "response_format"
    )
    if not isinstance(wanted, dict) or wanted.get("type") not in ("text", "json_object", "json_schema"):
        raise refusal
    given = {name: value for name, value in wanted.items() if value is not None and name not in _FORMAT_LABELS}
    if not given and wanted["type"] != "json_schema":
        return None if wanted["type"] == "text" else {"type": "object"}
    if isinstance(described := given.get("json_schema"), dict) and len(given) == 1:
        given = {"schema": described.get("schema")}
    if wanted["type"] == "text" or given.keys() != {"schema"} or not isinstance(given["schema"], dict):
        raise refusal
    return given["schema"]
