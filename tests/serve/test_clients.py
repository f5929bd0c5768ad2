"""The protocol as real clients speak it, against the starter."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from serving import serving
from support import HELLO
from tool_models import WEATHER

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
FLAT_WEATHER = {"type": "function", **WEATHER["function"], "strict": False}


@pytest.fixture(scope="module")
def server(starter):
    with serving(starter, "--sampling", "greedy") as running:
        yield running


def text_of(server, messages=HELLO, max_tokens=24, **fields):
    return server.chat(messages, max_tokens=max_tokens, extra_body=fields).choices[0].message.content


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_by_chat_completions(server, streams):
    def turn(messages, **options):
        if not streams:
            return server.chat(messages, tools=[WEATHER], max_tokens=60, **options).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in server.chat(messages, tools=[WEATHER], max_tokens=60, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    first = turn(QUESTION, tool_choice="required", parallel_tool_calls=False)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather") and not first.message.content
    assert "Paris" in json.loads(call.function.arguments)["city"]
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees and sunny."}
    second = turn([*QUESTION, first.message, result], tool_choice="none")
    assert "23" in second.message.content and not second.message.tool_calls


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_by_responses(server, streams):
    def turn(items, **options):
        options |= {"model": "any", "input": items, "tools": [FLAT_WEATHER], "max_output_tokens": 60}
        if not streams:
            return server.client.responses.create(**options)
        with server.client.responses.stream(**options) as stream:
            events = list(stream)
        response = events[-1].response
        deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
        assert deltas == (response.output_text or response.output[0].arguments)
        return response

    first = turn(QUESTION, tool_choice={"type": "function", "name": "get_weather"})
    (call,) = first.output
    assert first.status == "completed" and "Paris" in json.loads(call.arguments)["city"]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is 23 degrees and sunny."}
    assert "23" in turn([*QUESTION, call, result], tool_choice="none").output_text


@pytest.mark.parametrize("fields", [{}, {"tools": [FLAT_WEATHER], "tool_choice": "required"}])
def test_responses_and_their_events_fit_the_clients_own_models(server, fields):
    body = {"input": "Hello", "instructions": "Be brief.", "max_output_tokens": 20, "store": True} | fields
    whole = Response.model_validate_json(server.send("/v1/responses", body)[1])
    lines = server.send("/v3/responses", body | {"stream": True})[1].splitlines()
    events = [pydantic.TypeAdapter(ResponseStreamEvent).validate_json(x[6:]) for x in lines if x.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].type, events[-1].response.output_text) == (f"response.{whole.status}", whole.output_text)


def test_structured_output_with_pydantics_lists_and_sets(server):
    class Colours(pydantic.BaseModel):
        names: list[pydantic.constr(max_length=8)] = pydantic.Field(min_length=1, max_length=2)

    class Distinct(pydantic.BaseModel):
        names: set[str]

    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.client.responses.parse(model="any", input="Name colours.", text_format=Distinct)
    assert server.client.responses.parse(model="any", input="Name colours.", text_format=Colours).output_parsed.names


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "(a b|c-d)"},
        {"guided_choice": ["a b", "c-d"]},
        {"guided_grammar": 'root ::= "a b" | "c-d"'},
        {"grammar": 'start: "a b" | "c-d"'},
        {"structured_outputs": {"choice": ["a b", "c-d"], "disable_fallback": False}},
        {"structured_outputs": {"regex": "(a b|c-d)"}},
    ],
)
def test_constraints_as_other_servers_spell_them(server, fields):
    assert text_of(server, **fields) in ("a b", "c-d")


def test_fields_that_take_effect(server):
    short = server.chat(max_tokens=60)
    assert short.choices[0].finish_reason == "stop"
    least = short.usage.completion_tokens + 5
    assert server.chat(max_tokens=least, extra_body={"min_tokens": least}).usage.completion_tokens == least
    assert text_of(server, stop=" ", include_stop_str_in_output=True) == text_of(server, stop=" ") + " "
    assert text_of(server, stop=" ", min_tokens=4).count(" ") >= 1
    assert text_of(server, repeat_penalty=3) == text_of(server, repetition_penalty=3) != text_of(server)
    assert "<|im_end|>" in text_of(server, max_tokens=least, ignore_eos=True, skip_special_tokens=False)

    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    continued = text_of(server, begun, continue_final_message=True, add_generation_prompt=False)
    assert continued.startswith(" Paris")
    assert text_of(server, begun, continue_final_message=True, echo=True) == begun[1]["content"] + continued
    assert text_of(server, add_generation_prompt=False).startswith("assistant")
    echoed = server.client.completions.create(model="any", prompt="One, two,", echo=True, max_tokens=1)
    assert echoed.choices[0].text == "One, two, three"

    drafted = server.metric("drafted_tokens_total")
    text_of(server, num_assistant_tokens=0)
    assert server.metric("drafted_tokens_total") == drafted


def test_values_that_mean_no_limit_and_fields_that_mean_nothing(server):
    plain = server.chat().choices[0].message.content
    extras = {"keep_alive": "5m", "chat_id": "x", "cache_prompt": True, "reasoning_effort": "low", "\x1b[2J\ud800": 1}
    for meant in ({"top_k": -1, "stop": ""}, {"top_p": 0, "temperature": 1}):
        status, body = server.send("/v3/chat/completions", {"messages": HELLO, "max_tokens": -1} | meant | extras)
        assert status == 200 and json.loads(body)["choices"][0]["message"]["content"] == plain
    assert text_of(server, [*HELLO, {"role": "assistant", "content": None}, *HELLO])
    lines = server.logged(r"POST /v3/chat/completions 200 .* tokens in .* out, \d+/s, \d+/\d+ drafts accepted")
    assert lines and len(server.logged("'keep_alive'")) == 1 and server.logged("'reasoning_effort'")
    assert not any("Hello" in line or "\x1b" in line for line in server.log)


def test_all_that_cannot_be_done_is_one_refusal(server):
    picture = [{"role": "user", "content": [{"type": "file"}, {"type": "input_audio"}]}]
    with pytest.raises(openai.BadRequestError, match=r"file.*input_audio.*best_of.*modalities"):
        text_of(server, picture, modalities=["audio"], best_of=2)
    status, body = server.send("/v1/responses", {"input": [{"type": "computer_call"}], "conversation": "x"})
    assert status == 400 and "computer_call" in body and "conversation" in body
    assert server.logged("POST /v1/responses 400")


def test_a_prediction_is_counted(server):
    answer = text_of(server, QUESTION)
    predicted = server.chat(QUESTION, max_tokens=24, prediction={"type": "content", "content": f"{answer} And more"})
    counts = predicted.usage.completion_tokens_details
    assert predicted.choices[0].message.content == answer
    assert (counts.accepted_prediction_tokens, counts.rejected_prediction_tokens) == (
        predicted.usage.completion_tokens,
        2,
    )


def test_tokenize(server):
    counted = json.loads(server.send("/tokenize", {"messages": QUESTION, "tools": [WEATHER]})[1])
    assert counted["count"] == server.chat(QUESTION, tools=[WEATHER], max_tokens=1).usage.prompt_tokens
    tokens = json.loads(server.send("/v3/tokenize", {"text": "añ 🙂"})[1])["tokens"]
    assert json.loads(server.send("/detokenize", {"tokens": tokens})[1])["prompt"] == "añ 🙂"
    assert server.send("/tokenize", {"prompt": "x"}, Authorization="")[0] == 401
