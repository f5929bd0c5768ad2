"""What a tool's schema holds a call to, in every format, and what it leaves to the tool."""

import random
import re

import pytest

from ovspec import InputError, ToolCall
from tool_models import ADD, calling, tool, with_schema

TEXT = {"type": "string"}
NUMBER = {"type": "integer"}


def written(family, arguments):
    return family.written(calling([ToolCall("f", arguments)]))


def check(family, declared, good, bad=()):
    for arguments in good:
        assert family.read(written(family, arguments), tools=[ADD, declared])[2] == [ToolCall("f", arguments)]
    for arguments in bad:
        assert not family.allows(written(family, arguments), tools=[ADD, declared]), arguments


def strict(declared):
    return declared | {"function": declared["function"] | {"strict": True}}


def test_arguments_come_in_any_order_and_the_required_ones_all_come(family):
    inner = {"type": "object", "properties": {"x": NUMBER, "y": NUMBER}, "required": ["y"]}
    declared = tool("f", required=["b"], a=TEXT, b=NUMBER, c=inner, d=TEXT)
    good = [{"d": "x", "c": {"y": 1, "z": 0, "x": 2}, "b": 1, "a": "y"}, {"b": 1}]
    check(
        family,
        declared,
        good,
        [{"a": "x"}, {"b": 1, "c": {"x": 1}}, {"b": 1, "c": {"y": 1, "x": "s"}}, {"b": 1, "e": 1}],
    )
    twice = written(family, {"b": 1, "d": "x", "dd": "y"}).replace("dd", "d")
    assert not family.allows(twice, tools=[declared])


@pytest.mark.parametrize("most", [100, 4096, 65_536])
def test_a_string_with_a_long_limit(family, most):
    declared = tool(
        "f", s=TEXT | {"maxLength": most}, t={"type": ["string", "array"], "minLength": 2, "maxLength": most}
    )
    bad = [{"s": "a" * 101}, {"t": "a"}] if most == 100 else []
    check(family, strict(declared), [{"s": "a\n" * 50, "t": "ab"}], bad)


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("pattern", TEXT | {"pattern": r"^(?!\.)[a-z.]+$", "maxLength": 3}, "a.b", "abcd"),
        ("pattern", TEXT | {"pattern": "(", "maxLength": 3}, "a", "abcd"),
        (
            "propertyNames",
            {"type": "object", "propertyNames": {"maxLength": 3}, "additionalProperties": NUMBER},
            {"a": 1},
            {"a": "x"},
        ),
        ("pattern", TEXT | {"pattern": "^(a)\\1$", "maxLength": 3}, "aa", "abcd"),
        ("not", NUMBER | {"not": {"const": 3}, "maximum": 9}, 4, 10),
        ("uniqueItems", {"type": "array", "items": NUMBER, "uniqueItems": True}, [1, 2], ["x"]),
        ("if", NUMBER | {"if": {"minimum": 3}, "then": {"multipleOf": 2}}, 4, "x"),
        ("maximum", {"type": "number", "minimum": 0, "maximum": 1.79e308}, 2.5, -1),
        ("oneOf", {"oneOf": [NUMBER, {"type": "number"}]}, 2.5, "x"),
        ("type", {"type": "array", "items": {"type": "banana"}}, [1], 1),
        ("$ref", {"type": "array", "items": {"$ref": "other.json#/a"}}, [1], 1),
        ("minLength", TEXT | {"minLength": "two", "maxLength": 3}, "a", "abcd"),
    ],
)
def test_a_keyword_that_no_grammar_holds_refuses_only_a_strict_tool(family, keyword, schema, good, bad):
    declared = tool("f", x=schema)
    check(family, declared, [{"x": good}], [{"x": bad}])
    with pytest.raises(InputError, match=re.escape(f"tool f is strict, and its schema's '{keyword}'")):
        family.start(tools=[ADD, strict(declared)])


_CAT = {"type": "object", "properties": {"kind": {"const": "cat"}, "lives": NUMBER}, "required": ["kind"]}
_DOG = {"type": "object", "properties": {"kind": {"const": "dog"}, "lives": {"const": 1}}, "required": ["kind"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (NUMBER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1], [2**63, -(2**63) - 1]),
        (NUMBER | {"minimum": 3, "exclusiveMinimum": True, "multipleOf": 3}, [6], [3, 7]),
        (TEXT | {"pattern": "^a|b$"}, ["ax", "xb"], ["xa", "bx"]),
        ({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}, [["b", "a"], []], [["a", "a"]]),
        (
            {"type": "array", "prefixItems": [TEXT, NUMBER], "items": False, "minItems": 1},
            [["a"], ["a", 1]],
            [[], ["a", 1, 1]],
        ),
        ({"type": "array", "items": NUMBER, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]], [[1], [1, 2, 3, 4]]),
        ({"oneOf": [_CAT, _DOG]}, [{"lives": 9, "kind": "cat"}], [{"lives": 9, "kind": "dog"}]),
        ({"allOf": [_CAT, {"required": ["lives"]}]}, [{"kind": "cat", "lives": 9}], [{"kind": "cat"}]),
        (
            {"type": "object", "patternProperties": {"^n_": NUMBER}, "additionalProperties": False},
            [{"n_a": 1}],
            [{"a": 1}],
        ),
        ({"const": {"a": [1, None]}}, [{"a": [1, None]}], [{"a": [1]}]),
        (NUMBER | {"nullable": True}, [None], ["x"]),
    ],
)
def test_keywords_that_are_held_even_for_a_strict_tool(family, schema, good, bad):
    check(family, strict(tool("f", x=schema)), [{"x": x} for x in good], [{"x": x} for x in bad])


def test_alternatives_at_the_top_of_a_schema(family):
    either = with_schema(properties={"a": NUMBER, "b": TEXT}, anyOf=[{"required": ["a"]}, {"required": ["b"]}])
    check(family, either, [{"a": 1}, {"b": "2", "a": 1}], [{}])


def test_integer_bounds_are_exact(family_of):
    family, chance = family_of("hermes"), random.Random(0)
    for _ in range(15):
        low, high = sorted(chance.choice([1, -1]) * chance.randrange(10 ** chance.randint(1, 20)) for _ in range(2))
        inside = [low, high, *(chance.randint(low, high) for _ in range(4))]
        declared = tool("f", x=NUMBER | {"minimum": low, "maximum": high})
        check(family, declared, [{"x": x} for x in inside], [{"x": low - 1}, {"x": high + 1}])


@pytest.mark.parametrize(
    ("reference", "definitions"),
    [
        ("#/$defs/Page%20Size", {"$defs": {"Page Size": NUMBER}}),
        ("#/definitions/a~1b%5Bint%5D", {"definitions": {"a/b[int]": NUMBER}}),
        ("#size", {"$defs": {"Size": NUMBER | {"$anchor": "size"}}}),
        ("size.json", {"$id": "urn:tool", "$defs": {"Size": NUMBER | {"$id": "size.json"}}}),
    ],
)
def test_references_resolve_alike_in_tools_and_answers(family, reference, definitions):
    schema = {"type": "object", "properties": {"x": {"$ref": reference}}} | definitions
    check(family, with_schema(**schema), [{"x": 1}], [{"x": "a"}])
    answers = [family.written({"role": "assistant", "content": text}) for text in ('{"x": 1}', '{"x": "a"}')]
    assert [family.allows(answer, json_schema=schema) for answer in answers] == [True, False]


@pytest.mark.parametrize("num_required", [0, 70])
def test_520_properties(family, num_required):
    properties = {f"p{number}": NUMBER for number in range(520)}
    required = sorted(properties)[:num_required]
    declared = with_schema(properties=dict.fromkeys(sorted(properties), NUMBER), required=required)
    check(family, declared, [{"p99": 1} | dict.fromkeys(required, 2) | {"p519": 3}], [{"p520": 1}])
