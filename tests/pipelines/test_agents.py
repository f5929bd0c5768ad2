"""What agents and editors use: tool calls, predictions, and earlier answers as drafts."""

import json

import jsonschema
import pytest

import ovspec
from ovspec.speculation import answer_store
from support import HELLO
from tool_models import ADD, WEATHER

CALLS = 24
TOOLS = [WEATHER, ADD]
SCHEMAS = {entry["function"]["name"]: entry["function"]["parameters"] for entry in TOOLS}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


@pytest.fixture(scope="module")
def pipe(starter):
    return ovspec.Pipeline(starter)


def test_required_calls_are_valid_and_the_same_without_drafts(starter):
    def answers(**options):
        engine = ovspec.Engine(starter, **options)
        decoding = {"tools": TOOLS, "tool_choice": "required", "temperature": 0.9, "max_new_tokens": 48}
        requests = [engine.add_request(QUESTION, seed=seed, **decoding) for seed in range(CALLS)]
        return [request.result() for request in requests]

    drafted, plain = answers(draft_tokens=5, draft_shape="tree"), answers(drafter="none")
    finished = [result for result in drafted if result.finish_reason == "tool_calls"]
    assert len(finished) > CALLS / 2 and {result.finish_reason for result in drafted} <= {"tool_calls", "length"}
    for call in (call for result in drafted for call in result.tool_calls):
        jsonschema.validate(call.arguments, SCHEMAS[call.name])
    assert all(result.tool_calls and not result.text and result.stats.tokens_per_pass > 1.3 for result in finished)
    if "ovspec kernels" in ovspec.Engine(starter, drafter="none").description:
        assert [result.tool_calls for result in drafted] == [result.tool_calls for result in plain]


def test_a_turn_after_a_call_prefills_only_what_is_new(pipe):
    choice = {"type": "function", "function": {"name": "get_weather"}}
    chunks = list(pipe.stream(QUESTION, tools=TOOLS, tool_choice=choice))
    first = chunks[-1].result
    (call,) = first.tool_calls
    assert json.loads("".join(delta.arguments for chunk in chunks for delta in chunk.tool_calls)) == call.arguments
    messages = [*QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    second = pipe.generate(messages, tools=TOOLS, max_new_tokens=4)
    assert second.stats.cached_prompt_tokens > first.prompt_tokens + len(first.token_ids) - 32  # to a whole block


def test_no_call_is_made_when_none_is_allowed(pipe):
    assert pipe.encode(QUESTION, tools=TOOLS, tool_choice="none") == pipe.encode(QUESTION)
    with pytest.raises(ovspec.InputError, match="tool"):
        pipe.generate([5, 6], tools=TOOLS)


@pytest.fixture(scope="module")
def story(pipe):
    return pipe.generate("Tell a story about a lighthouse.", max_new_tokens=200, temperature=0.9, seed=3)


@pytest.mark.parametrize("options", [{"drafter": "none"}, {"draft_tokens": 15}])
def test_a_prediction_is_found_again_after_each_edit(starter, story, options):
    words = story.text.split(" ")
    edited = [*words[:30], "quite", "wrong", *words[30:70], *words[76:110], "Zebra", *words[111:]]
    decoding = {"max_new_tokens": 200, "temperature": 0.9, "seed": 3}
    pipe = ovspec.Pipeline(starter, **options)
    result = pipe.generate("Tell a story about a lighthouse.", prediction=" ".join(edited), **decoding)
    if "ovspec kernels" not in pipe.description:
        pytest.skip("Rounding can change a sampled story here.")
    assert result.token_ids == story.token_ids and result.stats.target_passes <= len(story.token_ids) / 5
    assert result.stats.accepted_prediction_tokens > 180 and 3 <= result.stats.rejected_prediction_tokens < 12


def test_a_wrong_prediction_is_hardly_drafted(starter, story):
    pipe = ovspec.Pipeline(starter, drafter="none")
    stats = pipe.generate("What is a prime number?", prediction=story.text, max_new_tokens=64, ignore_eos=True).stats
    assert stats.drafted <= 8 and stats.accepted_prediction_tokens == 0 and stats.rejected_prediction_tokens > 150
    with pytest.raises(ovspec.InputError, match="The prediction has"):
        pipe.generate("Hi", prediction="many words " * 100_000)


def test_lookup_drafts_from_earlier_answers_until_they_are_cleared(tiny):
    pipe = ovspec.Pipeline(tiny, exact=True, drafter="lookup", draft_tokens=7)

    def passes():
        return pipe.generate(HELLO, temperature=2, seed=1, max_new_tokens=80, ignore_eos=True).stats.target_passes

    first, second = passes(), passes()
    pipe.clear_cache()
    assert second < 20 < 60 < first == passes()


def test_the_store_of_answers_is_bounded_and_keeps_the_newest(monkeypatch):
    monkeypatch.setattr(answer_store, "MAX_TOKENS", 100)
    store = answer_store.AnswerStore()
    for first in range(0, 3000, 30):
        store.add(list(range(first, first + (300 if first == 600 else 30))))
        assert store.automaton.size <= 100
    automaton = store.automaton
    assert list(automaton.continuations(automaton.after((0, 0), 2980))) == [2981]
    assert automaton.after((0, 0), 5).length == 0
