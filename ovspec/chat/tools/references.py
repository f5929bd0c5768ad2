"""Resolves the `$ref`s by which one part of a JSON schema names another. Nothing is fetched."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from referencing import Specification

DEFINITIONS = "#/$defs/"

# Keywords that hold a schema or a list of them, and those that hold schemas by name.
_SCHEMAS = frozenset(
    """
    items prefixItems additionalItems unevaluatedItems contains additionalProperties
    unevaluatedProperties propertyNames anyOf oneOf allOf not if then else
    """.split()  # noqa: SIM905
)
_SCHEMAS_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs"})
# These only say where references lead. Under an old `$schema`, llguidance would skip newer keywords.
_ADDRESSES = frozenset({"$defs", "definitions", "$id", "id", "$anchor", "$schema"})


def map_parts(schema: dict[str, Any], change: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
    """A copy in which `change` has been applied to each schema directly inside this one."""

    def changed(part: Any) -> Any:
        return change(part) if isinstance(part, dict) else part

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            copy[keyword] = {name: changed(part) for name, part in value.items()}
        elif keyword in _SCHEMAS:
            copy[keyword] = list(map(changed, value)) if isinstance(value, list) else changed(value)
    return copy


def with_plain_references(root: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The same schema, in which every reference is `#/$defs/NUMBER`.

    Those that lead nowhere are left out, and returned beside it.
    """
    specification, root_resolver = _open(root)
    numbers: dict[int, int] = {}  # by the identity of what a reference leads to
    targets: list[Any] = []
    dangling: list[str] = []

    def rewritten(schema: dict[str, Any], resolver: Any) -> dict[str, Any]:
        kept = {keyword: value for keyword, value in schema.items() if keyword not in _ADDRESSES}
        copy = map_parts(kept, partial(entered, resolver=resolver))
        if "$ref" not in schema:
            return copy
        if (target := _look_up(schema["$ref"], resolver)) is None:
            dangling.append(str(copy.pop("$ref")))
            return copy
        if id(target.contents) not in numbers:
            numbers[id(target.contents)] = len(targets)
            targets.append(target)
        return copy | {"$ref": f"{DEFINITIONS}{numbers[id(target.contents)]}"}

    def entered(schema: dict[str, Any], resolver: Any) -> dict[str, Any]:
        address = schema.get("$id", schema.get("id"))
        if isinstance(address, str) and not address.startswith("#"):
            resolver = resolver.in_subresource(specification.create_resource(schema))
        return rewritten(schema, resolver)

    plain = rewritten(root, root_resolver)
    for number, target in enumerate(targets):  # which grows meanwhile
        part = target.contents
        definition = rewritten(part, target.resolver) if isinstance(part, dict) else part
        plain.setdefault("$defs", {})[str(number)] = definition
    return plain, dangling


def definition_of(reference: str, plain: dict[str, Any]) -> Any:
    """What a reference names in a schema that `with_plain_references` has made."""
    return plain["$defs"][reference.removeprefix(DEFINITIONS)]


def with_root_followed(root: dict[str, Any]) -> dict[str, Any]:
    """What the schema's own reference names, if anything, with the keywords that stand beside it."""
    target = _look_up(root["$ref"], _open(root)[1])
    found = target.contents if target and isinstance(target.contents, dict) else {}
    return found | {keyword: value for keyword, value in root.items() if keyword != "$ref"}


def _open(root: dict[str, Any]) -> "tuple[Specification[Any], Any]":
    from referencing import Registry  # few requests have a schema, and every start would pay for this
    from referencing.jsonschema import DRAFT202012, specification_with

    specification = specification_with(str(root.get("$schema")), default=DRAFT202012)
    well_formed = {key: value for key, value in root.items() if key not in ("$id", "id") or isinstance(value, str)}
    return specification, Registry().resolver_with_root(specification.create_resource(well_formed))


def _look_up(reference: Any, resolver: Any) -> Any:
    from referencing.exceptions import Unresolvable

    try:
        target = resolver.lookup(reference)
    except (Unresolvable, AttributeError, TypeError, ValueError):  # the others, in a malformed schema
        return None
    return target if isinstance(target.contents, dict | bool) else None
