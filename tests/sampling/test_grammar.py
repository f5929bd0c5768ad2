import json
import random
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import ovspec
import support
from ovspec import InputError

ONE_FIELD = {"type": "object", "properties": {"n": {"enum": [1, 22]}}, "required": ["n"], "additionalProperties": False}


def random_schema(chance, depth=0):
    leaves = [
        {"type": "integer", "minimum": -5, "maximum": 900},
        {"type": "string", "maxLength": 5},
        {"type": "string", "pattern": "^[a-f]{2}-[0-9]$"},
        {"type": "boolean"},
        {"enum": ["red", "grün", "青", None]},
        {"anyOf": [{"type": "null"}, {"const": "x"}]},
    ]
    kind = chance.choice(["object", "array", "leaf"][: 3 if depth else 2]) if depth < 2 else "leaf"
    if kind == "array":
        return {"type": "array", "items": random_schema(chance, depth + 1), "minItems": 1, "maxItems": 2}
    if kind == "leaf":
        return chance.choice(leaves)
    fields = {name: random_schema(chance, depth + 1) for name in chance.sample(["id", "the name", "größe"], 2)}
    return {"type": "object", "properties": fields, "required": list(fields)[:1], "additionalProperties": False}


def test_200_guided_generations_validate(zoo):
    engine, chance = zoo.engine("llama", "paged"), random.Random(0)
    schemas = [random_schema(chance) for _ in range(200)]
    requests = [
        engine.add_request("Go", json_schema=s, temperature=i % 2, seed=i, max_new_tokens=300)
        for i, s in enumerate(schemas)
    ]
    for schema, request in zip(schemas, requests, strict=True):
        assert request.result().finish_reason == "stop"
        jsonschema.validate(json.loads(request.result().text), schema)


def test_drafts_past_the_closing_brace(zoo, runner):
    engine = zoo.engine("llama", runner, drafter="eagle3", draft_tokens=4)
    wanted = engine.add_request("Go", json_schema=ONE_FIELD).result()
    result = support.drive(
        engine, engine.add_request("Go", json_schema=ONE_FIELD), support.scripted([*wanted.token_ids, 50, 51, 52], 7)
    )
    assert (result.text, result.finish_reason) == (wanted.text, "stop")
    assert result.stats.drafted > result.stats.accepted > 0
    jsonschema.validate(json.loads(result.text), ONE_FIELD)


def test_forced_text_is_drafted_for_free_and_the_head_is_masked(zoo):
    lookup = zoo.engine("llama", "paged", drafter="lookup", draft_tokens=7)
    assert lookup.add_request("Go", regex="Quick zebras vex my jaw").result().stats.tokens_per_pass > 4
    head = zoo.engine("llama", "paged", drafter="eagle3", draft_tokens=2)
    assert head.add_request("Go", regex="[#$%]{90}", temperature=5, seed=0).result().stats.tokens_per_pass > 1.3


def test_a_schedule_that_falls_to_zero_and_rises(tiny):
    engine = ovspec.Engine(tiny, drafter="eagle3", draft_schedule={1: 3, 2: 1})
    patterns = [f"[a-m ]{{{length}}}!" for length in (90, 50, 20, 5)]
    requests = []
    for pattern in patterns:
        requests.append(engine.add_request("Go", regex=pattern))
        for _ in range(3):
            engine.step()
    unguided = engine.add_request("Go", max_new_tokens=5, ignore_eos=True)
    assert all(
        re.fullmatch(pattern, request.result().text) for pattern, request in zip(patterns, requests, strict=True)
    )
    assert len(unguided.result().token_ids) == 5
    first, last = requests[0].result().stats, requests[-1].result().stats
    assert 9 < first.drafted < 3 * first.target_passes and last.drafted == 0


def test_lark_and_the_limit(zoo):
    engine, grammar = zoo.engine("llama", "paged"), 'start: "(" ("a" | "b") ~ 30 ")"'
    assert re.fullmatch(r"\([ab]{30}\)", engine.add_request("Go", grammar=grammar).result().text)
    assert engine.add_request("Go", grammar=grammar, max_new_tokens=3).result().finish_reason == "length"


@pytest.mark.parametrize(
    "bad", [{"regex": "(a"}, {"grammar": "start: nothing"}, {"json_schema": {"type": "banana"}}, {"json_schema": "{"}]
)
def test_a_bad_grammar_is_refused_when_it_is_added(zoo, bad):
    engine = zoo.engine("llama", "paged")
    with pytest.raises(InputError, match=r"cannot be used: \S"):
        engine.add_request("Go", **bad)
    assert not engine.has_pending_requests()


def test_the_grammar_starts_after_the_reasoning(zoo):
    engine = zoo.engine("qwen3", "paged")
    start, end = engine.tokenizer.token_id("<think>"), engine.tokenizer.token_id("</think>")
    length = len(engine.tokenizer.encode_chat([{"role": "user", "content": "Go"}]))

    def think_briefly(tokens, logits):
        logits[start] += 100 if start not in tokens else -100
        logits[end] += 100 if len(tokens) == length + 8 else -100
        return logits

    thought, _, answer = (
        engine.add_request("Go", regex="yes|no", logit_processors=[think_briefly]).result().text.partition("</think>")
    )
    assert thought.startswith("<think>") and len(thought) > 10 and answer in ("yes", "no")
    assert engine.add_request("Go", regex="yes|no", think=False, logit_bias={start: 100}).result().text in ("yes", "no")


def test_a_stop_string_never_leaves_a_guided_answer_incomplete(zoo):
    engine = zoo.engine("llama", "paged")
    assert engine.add_request("Go", json_schema={"const": [1, 2]}, stop=[","]).result().text == "[1, 2]"
    assert engine.add_request("Go", regex="ab,cd(,e)*", stop=[","]).result().text == "ab,cd"


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "n", "strict": True, "schema": ONE_FIELD},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": ONE_FIELD}},
        {"type": "function", "function": {"name": "n", "description": "d", "parameters": ONE_FIELD}},
    ],
)
def test_a_wrapped_schema_is_obeyed(zoo, wrapped):
    result = zoo.engine("llama", "paged").add_request("Go", json_schema=wrapped, max_new_tokens=30).result()
    jsonschema.validate(json.loads(result.text), ONE_FIELD)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"json_schema": {"name": "string", "age": "integer"}}, "no keyword"),
        ({"json_schema": support.chained_schema(1100)}, "levels deep"),
        ({"json_schema": support.chained_schema(1100, lambda link: {"anyOf": [link]})}, "levels deep"),
        ({"grammar": "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(999))}, "levels deep"),
        ({"grammar": "start: " + "(" * 999 + '"a"' + ")" * 999}, "levels deep"),
        ({"regex": "a" * 300_000}, "limit"),
    ],
    ids=range(6),
)
def test_a_constraint_past_a_limit_is_refused(zoo, bad, message):
    with pytest.raises(InputError, match=message):
        zoo.engine("llama", "paged").add_request("Go", **bad)


def test_recursion_and_a_modest_chain_are_within_the_limits(zoo):
    tree = {"type": "array", "maxItems": 1, "items": {"$ref": "#/$defs/tree"}}
    for schema in ({"$ref": "#/$defs/tree", "$defs": {"tree": tree}}, support.chained_schema(50)):
        assert zoo.engine("llama", "paged").add_request("Go", json_schema=schema, max_new_tokens=3).result().text


def test_no_constraint_can_end_the_process(zoo):
    fuzzer = Path(__file__).with_name("fuzz_grammars.py")
    done = subprocess.run([sys.executable, fuzzer, zoo.source("llama")], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-300:]
    assert done.stdout.count("taken") > 10 and done.stdout.count("refused") > 10
