"""A tool's JSON schema, read as plain alternatives that a grammar can be written from.

A tool's schema is often not its caller's to change. So a keyword that no grammar can enforce is
left to the tool to check, unless the tool is `strict`.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations, product
from math import isfinite
from typing import Any

from ovspec.chat.tools.references import definition_of, with_plain_references
from ovspec.errors import InputError

# A schema with exactly one `type`, and no reference or union at its top. A `const` is an `enum`.
Branch = dict[str, Any]

ANY_TYPE = ("string", "boolean", "number", "array", "object", "null")
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_MERGES = 12_000  # for one keyword. Unions inside `allOf` multiply

_NUMBER = (int, float)
_SCHEMA = (dict, bool)
_BOUNDS = dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), _NUMBER)
# For each type, the keywords that a grammar holds, and what their values must be.
_KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {
    "string": {"minLength": (int,), "maxLength": (int,), "pattern": (str,), "format": (str,)},
    "integer": dict(_BOUNDS),
    "number": dict(_BOUNDS),
    "array": {"items": _SCHEMA, "prefixItems": (list,), "minItems": (int,), "maxItems": (int,), "uniqueItems": (bool,)},
    "object": {
        "properties": (dict,),
        "patternProperties": (dict,),
        "additionalProperties": _SCHEMA,
        "required": (list,),
    },
    "boolean": {},
    "null": {},
}
_LOWER_BOUNDS = frozenset({"minimum", "exclusiveMinimum", "minLength", "minItems"})
_UPPER_BOUNDS = frozenset({"maximum", "exclusiveMaximum", "maxLength", "maxItems"})
_COUNTS = frozenset({"minLength", "maxLength", "minItems", "maxItems"})
_REMARKS = ("description", "default")
_UNENFORCEABLE = frozenset(
    """
    not if contains propertyNames minProperties maxProperties dependencies dependentRequired
    dependentSchemas unevaluatedItems unevaluatedProperties $dynamicRef $recursiveRef
    """.split()  # noqa: SIM905
)


def says_nothing(keyword: str, value: Any) -> bool:
    """Schema generators write these, and every value passes them."""
    return (keyword, value) in (("propertyNames", {"type": "string"}), ("uniqueItems", False), ("minProperties", 0))


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def is_free(branch: Branch) -> bool:
    """Whether every value of its type fits it."""
    return not branch.keys() - {"type", "format", *_REMARKS}


class ToolSchema:
    def __init__(self, name: str, parameters: dict[str, Any], *, is_strict: bool) -> None:
        self._name = name
        self._is_strict = is_strict
        self._by_reference: dict[str, list[Branch]] = {}
        self.root, dangling = with_plain_references(parameters)
        if dangling:
            self.give_up("$ref")

    def give_up(self, keyword: str) -> None:
        if self._is_strict:
            raise InputError(
                f"The tool {self._name} is strict, and its schema's {keyword!r} cannot be enforced. "
                "Leave out that keyword, or strict."
            )

    @cached_property
    def arguments(self) -> list[Branch]:
        """A function takes no argument that it does not name, unless it says so."""
        objects = [branch for branch in self.branches(self.root) if branch["type"] == "object"]
        return [_closed(branch) for branch in objects] or [{"type": "object"}]

    @cached_property
    def argument_names(self) -> list[str]:
        return list(dict.fromkeys(name for branch in self.arguments for name in member_names(branch)))

    def argument(self, name: str | None) -> dict[str, Any]:
        """One argument's schema, under whichever of the alternatives. `None` is any that is not named."""
        schemas = []
        for branch in self.arguments:
            if name in branch.get("properties", {}):
                schemas.append(branch["properties"][name])
            else:
                schemas += [*branch.get("patternProperties", {}).values(), branch.get("additionalProperties", True)]
        return {"anyOf": schemas}

    def branches(self, schema: Any) -> list[Branch]:
        """A value fits the schema if it fits one of these."""
        if not isinstance(schema, dict):
            return [] if schema is False else [{"type": kind} for kind in ANY_TYPE]
        found = list(self._by_type(_modernised(schema)))
        for keyword, others in self._conditions(schema):
            if len(found) * len(others) > _MOST_MERGES:
                self.give_up(keyword)
                continue
            found = [both for pair in product(found, others) if (both := self._merged(*pair))]
        return found

    def _conditions(self, schema: dict[str, Any]) -> Iterator[tuple[str, list[Branch]]]:
        """The further sets of branches, of each of which a value must fit one."""
        if reference := schema.get("$ref"):
            if reference not in self._by_reference:
                self._by_reference[reference] = []  # a union that holds itself gains nothing by that
                self._by_reference[reference] = self.branches(definition_of(reference, self.root))
            yield "$ref", self._by_reference[reference]
        for keyword in ("allOf", "anyOf", "oneOf"):
            if not isinstance(schema.get(keyword, []), list):
                self.give_up(keyword)
                continue
            parts = [self.branches(part) for part in schema.get(keyword, [])]
            if keyword == "oneOf" and self._is_strict and self._may_overlap(parts):
                self.give_up(keyword)
            if keyword == "allOf":
                yield from ((keyword, part) for part in parts)
            elif parts:
                yield keyword, [branch for part in parts for branch in part]

    def _by_type(self, schema: dict[str, Any]) -> Iterator[Branch]:
        for keyword in sorted(_UNENFORCEABLE & schema.keys()):
            if not says_nothing(keyword, schema[keyword]):
                self.give_up(keyword)
        remarks = {key: schema[key] for key in _REMARKS if key in schema}
        for kind in self._types(schema):
            branch = {"type": kind} | remarks | self._keywords(schema, kind)
            if isinstance(schema.get("enum"), list):
                branch["enum"] = [value for value in schema["enum"] if _has_type(value, kind)]
            if branch.get("enum") != []:
                yield branch

    def _types(self, schema: dict[str, Any]) -> list[str]:
        named = schema.get("type", list(ANY_TYPE))
        types = list(named) if isinstance(named, list) else [named]
        if not all(isinstance(kind, str) and kind in _KEYWORDS for kind in types):
            self.give_up("type")
            return list(ANY_TYPE)
        if schema.get("nullable") is True:  # as OpenAPI and Gemini's clients write it
            types.append("null")
        return list(dict.fromkeys(types))

    def _keywords(self, schema: dict[str, Any], kind: str) -> dict[str, Any]:
        kept = {}
        for keyword, value_types in _KEYWORDS[kind].items():
            if keyword not in schema or says_nothing(keyword, schema[keyword]):
                continue
            if _is_well_formed(keyword, schema[keyword], value_types):
                kept[keyword] = schema[keyword]
            else:
                self.give_up(keyword)
        return kept

    def _merged(self, first: Branch, second: Branch) -> Branch | None:
        """What fits both, if anything can."""
        types = {first["type"], second["type"]}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        both = second | first | {"type": min(types)}  # an integer is a number too
        for keyword in (first.keys() & second.keys()) - {"type", "format", "properties", *_REMARKS}:
            ours, theirs = first[keyword], second[keyword]
            if keyword in _LOWER_BOUNDS:
                both[keyword] = max(ours, theirs)
            elif keyword in _UPPER_BOUNDS:
                both[keyword] = min(ours, theirs)
            elif keyword == "enum":
                both[keyword] = [value for value in ours if value in theirs]
            elif keyword == "required":
                both[keyword] = list(dict.fromkeys(ours + theirs))
            elif keyword in ("items", "additionalProperties"):
                both[keyword] = _all_of(ours, theirs)
            elif ours != theirs:
                self.give_up(keyword)
        if "properties" in both:
            names = first.get("properties", {}) | second.get("properties", {})
            both["properties"] = {name: _all_of(property_of(first, name), property_of(second, name)) for name in names}
        if "enum" in both:
            both["enum"] = [value for value in both["enum"] if _has_type(value, both["type"])]
        return None if both.get("enum") == [] else both

    def _may_overlap(self, parts: list[list[Branch]]) -> bool:
        """`oneOf` is read as `anyOf`, which is the same if no value fits two parts."""
        pairs = (pair for ours, theirs in combinations(parts, 2) for pair in product(ours, theirs))
        for pair in pairs:
            both = self._merged(*pair)
            if both and all(self.branches(property_of(both, name)) for name in both.get("required", ())):
                return True
        return False


def member_names(branch: Branch) -> list[str]:
    return list(dict.fromkeys([*branch.get("properties", {}), *branch.get("required", ())]))


def property_of(branch: Branch, name: str) -> Any:
    """The schema of an object's member."""
    other = True if "patternProperties" in branch else branch.get("additionalProperties", True)
    return branch.get("properties", {}).get(name, other)


def _all_of(first: Any, second: Any) -> Any:
    if first is False or second is False:
        return False
    if first is True or second is True or first == second:
        return second if first is True else first
    return {"allOf": [first, second]}


def _closed(branch: Branch) -> Branch:
    if "properties" not in branch or "additionalProperties" in branch:
        return branch
    unlisted = {name: True for name in branch.get("required", ()) if name not in branch["properties"]}
    return branch | {"properties": branch["properties"] | unlisted, "additionalProperties": False}


def _modernised(schema: dict[str, Any]) -> dict[str, Any]:
    """With what older drafts of JSON Schema say in other words."""
    schema = dict(schema)
    if "const" in schema:
        schema["enum"] = [schema["const"]]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    return schema


def _is_well_formed(keyword: str, value: Any, value_types: tuple[type, ...]) -> bool:
    if type(value) not in value_types or (isinstance(value, float) and not isfinite(value)):
        return False
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    if keyword == "multipleOf":
        return value > 0
    return keyword not in _COUNTS or value >= 0


def _has_type(value: Any, kind: str) -> bool:
    return type_of(value) == kind or (type_of(value), kind) == ("integer", "number")
