"""What a grammar costs, counted in calls to llguidance, and what an answer's schema promises. No model runs here."""

import json
import threading

import pytest

import support
from ovspec import InputError
from ovspec.sampling import grammar
from ovspec.sampling.grammar_limits import on_a_deep_stack
from tool_models import ADD, FAMILIES, Family, tool, write_tokenizer

_LONG = "ab " * 20_000
_DOUBLING = 'start: A16\nA0: "ab"\n' + "".join(f"A{n + 1}: A{n} A{n}\n" for n in range(16))


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return Family(write_tokenizer(tmp_path_factory.mktemp("generic"), *FAMILIES["generic"]))


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({"regex": "(ab ){60000}"}, "ab"),
        ({"regex": "[xy]((ab ){250}){250}"}, "xab"),
        ({"regex": _LONG}, "ab"),
        ({"grammar": 'start: "ab " ~ 60000'}, "ab"),
        ({"grammar": 'root ::= "ab "{60000}'}, "ab"),
        ({"grammar": _DOUBLING}, "ab"),
        ({"grammar": f"start: %json {json.dumps({'type': 'string', 'pattern': '^(ab ){60000}$'})}"}, '"ab'),
        ({"json_schema": {"const": _LONG}}, '"ab'),
        ({"json_schema": {"type": "array", "items": {"const": 1}, "minItems": 60_000}}, "[1"),
        ({"json_schema": {"type": "string", "pattern": "^a*$", "minLength": 60_000}}, '"a'),
        ({"tools": [tool("f", required=["s"], s={"const": _LONG})], "tool_choice": "required"}, "<tool_call>"),
    ],
    ids=range(11),
)
def test_a_long_forced_text_is_never_worked_out(family, options, start):
    guide, _ = family.start(**options)
    for token in family.tokenizer.encode(start):
        assert guide.allowed()[token]
        guide.advance(token)
    assert len(guide.forced()) < 100
    assert not guide.allowed()[support.EOS]


@pytest.mark.parametrize("options", [{"regex": "one (two ){9}"}, {"json_schema": {"const": "one two"}}])
def test_a_short_forced_text_is_drafted(family, options):
    assert "one two" in family.text(family.start(**options)[0].forced())


@pytest.mark.parametrize("options", [{"regex": "[ab]c"}, {"tools": [ADD], "tool_choice": "required"}])
def test_a_grammar_is_compiled_once_and_each_choice_has_its_own_place(family, monkeypatch, options):
    first, _ = family.start(seed=0, **options)
    at_start = first.allowed().copy()
    first.advance(int(at_start.argmax()))
    monkeypatch.setattr(grammar, "LLMatcher", None)
    assert (family.start(seed=1, **options)[0].allowed() == at_start).all()


class Counting:
    """A vocabulary that counts the characters that it tokenises."""

    def __init__(self, vocabulary):
        self._vocabulary = vocabulary
        self.count = 0

    def __getattr__(self, name):
        found = getattr(self._vocabulary, name)

        def counted(text):
            self.count += len(text)
            return found(text)

        return counted if "tokenize" in name else found


def test_a_stop_string_under_a_schema_reads_each_character_once(family, monkeypatch):
    options = {"json_schema": {"type": "array", "items": {"type": "integer"}}, "stop": [","]}
    guide, stream = family.start(**options)
    counting = Counting(family.grammars.vocabulary)
    monkeypatch.setitem(vars(guide._compiled), "vocabulary", counting)
    text = json.dumps(list(range(500)))
    assert "".join(stream.add(token).content for token in family.tokenizer.encode(f"{text},")) == text
    assert stream.is_stopped and len(text) <= counting.count < 2 * len(text)


_DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
_SET = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (_SET, "uniqueItems"),
        ({"properties": {"a": {"$ref": "#/definitions/Set"}}, "definitions": {"Set": _SET}}, "uniqueItems"),
        (_DRAFT_4 | {"type": "object", "propertyNames": {"maxLength": 1}}, "propertyNames"),
        ({"type": "integer", "not": {"const": 1}, "x-guidance": {"lenient": True}}, "not"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"properties": {f"p{n}": {} for n in range(1001)}}, "1001 optional properties"),
    ],
)
def test_an_answers_schema_is_refused_by_the_keyword_that_cannot_be_held(family, schema, named):
    with pytest.raises(InputError, match=named):
        family.start(json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (_SET | {"uniqueItems": False}, "[1, 1]", "1"),
        (_DRAFT_4 | {"const": 1}, "1", "2"),
        ({"type": "integer", "minimum": 2**53 + 1}, str(2**53 + 2), str(2**53)),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(-(10**18)), str(2**63)),
        ({"properties": {f"p{n}": {"type": "integer"} for n in range(520)}}, '{"p0": 1, "p519": 2}', '{"p7": "a"}'),
    ],
)
def test_an_answers_schema_is_held_in_full(family, schema, good, bad):
    assert [family.allows(text, json_schema=schema) for text in (good, bad)] == [True, False]
    guide, _ = family.start(json_schema=schema)
    for token in family.tokenizer.encode(good):
        guide.allowed()  # the whole mask is more work than one token, and must not run into a limit
        guide.advance(token)


def test_a_short_grammar_gets_a_small_stack(monkeypatch):
    sizes, stack_size = [], threading.stack_size
    monkeypatch.setattr(threading, "stack_size", lambda size: (sizes.append(size), stack_size(size))[-1])
    for length in (1000, 250_000):
        on_a_deep_stack(int, length)
    assert [size // 2**20 for size in sizes[::2]] == [19, 200]
