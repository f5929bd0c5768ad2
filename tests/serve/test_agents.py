"""Anthropic's Messages API, the Responses API and completion for editors, against a model that follows a script."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

import scripted
from ovspec.serve.dialects.responses import store
from scripted import CODE, PATCH
from support import HELLO
from tool_models import WEATHER

ANSWER, THOUGHT = "".join(scripted.ANSWER), "".join(scripted.THOUGHT)
RULES = "Work in small steps, and say what you did. " * 30
WEATHER_TOOL = {"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}
FUNCTION = {"type": "function", **WEATHER["function"], "strict": False}
NOTE = {"type": "function", "name": "add", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
NOTES = {"type": "namespace", "name": "notes", "description": "The user's notes.", "tools": [NOTE]}
PATCH_GRAMMAR = 'start: "*** Begin" LF line+ "*** End" LF\nline: "+" /.*/ LF\n%import common.LF'
PATCHER = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR},
}


@pytest.fixture
def server(scripted_server):
    return scripted_server


def post(server, path, body, **headers):
    status, text = server.send(path, body, **headers)
    return status, json.loads(text)


def events_of(server, path, body):
    lines = server.send(path, body | {"stream": True})[1].splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def message(server, messages=HELLO, streams=False, **fields):
    fields = {"model": "any", "max_tokens": 32_000, "messages": messages} | fields
    if not streams:
        return server.anthropic.beta.messages.create(**fields)
    with server.anthropic.beta.messages.stream(**fields) as stream:
        return stream.get_final_message()


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def respond(server, items, streams=False, **fields):
    if not streams:
        return server.client.responses.create(model="any", input=items, **fields)
    *_, last = server.client.responses.create(model="any", input=items, stream=True, **fields)
    return last.response


@pytest.mark.parametrize("streams", [False, True])
def test_a_turn_in_claude_codes_shape_reuses_its_prompt(server, streams):
    def turn(messages, nonce):
        header = f"x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch={nonce};"
        rules = {"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}}
        return message(
            server,
            messages,
            streams,
            system=[{"type": "text", "text": header}, rules],
            tools=[WEATHER_TOOL, {"type": "web_search_20250305", "name": "web_search"}],
            metadata={"user_id": f"session {streams}"},
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )

    blocks = [{"type": "text", "text": text} for text in ("<reminder>Be kind.</reminder>", "Weather in Paris?")]
    asked = [{"role": "user", "content": blocks}, {"role": "system", "content": "Today is Monday."}]
    first = turn(asked, "1a2b3")
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})
    assert first.usage.cache_read_input_tokens == 0
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Sunny"}]}
    second = turn([*asked, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}], "f")
    thought, text = second.content
    assert (second.stop_reason, thought.thinking, text.text) == ("end_turn", THOUGHT, ANSWER) and thought.signature
    assert second.usage.cache_read_input_tokens >= 0.9 * prompt_tokens(second.usage)
    assert len(server.logged("tool 'web_search_20250305' out")) == 1


@pytest.mark.parametrize("streams", [False, True])
def test_the_sdks_tool_runner_finishes_without_threads(server, streams):
    cities = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        cities.append(city)
        return "Sunny"

    fields = {"model": "any", "max_tokens": 50, "messages": HELLO, "tools": [get_weather], "stream": streams}
    last = server.anthropic.beta.messages.tool_runner(**fields).until_done()
    assert (cities, last.content[0].text) == (["Paris"], ANSWER)


def test_a_system_message_for_one_turn_is_gone_in_the_next(server):
    def count(*messages):
        return post(server, "/v1/messages/count_tokens", {"messages": messages})[1]["input_tokens"]

    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    later = [{"role": "assistant", "content": "Yes"}, *HELLO]
    assert count(*HELLO, passing) > count(*HELLO) and count(*HELLO, passing, *later) == count(*HELLO, *later)


def test_messages_and_their_events_fit_the_clients_own_models(server):
    for fields in ({"tools": [WEATHER_TOOL]}, {"thinking": {"type": "adaptive"}}, {"max_tokens": 0}):
        body = {"messages": HELLO, "max_tokens": 50} | fields
        whole = Message.model_validate(post(server, "/v1/messages", body)[1])
        events = pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(
            events_of(server, "/v1/messages", body)
        )
        kinds = [event.type for event in events if event.type != "content_block_delta"]
        blocks = ["content_block_start", "content_block_stop"] * len(whole.content)
        assert kinds == ["message_start", *blocks, "message_delta", "message_stop"]
        assert events[-2].delta.stop_reason == whole.stop_reason
    (card,) = server.anthropic.models.list()
    assert ModelInfo.model_validate(card.to_dict()).id == "scripted"


@pytest.mark.parametrize("streams", [False, True])
def test_stop_reasons(server, streams):
    stopped = message(server, streams=streams, stop_sequences=["zz", " in"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        " in",
        "It is sunny",
    )
    cut = message(server, streams=streams, max_tokens=1)
    assert (cut.stop_reason, cut.stop_sequence, cut.content[0].text) == ("max_tokens", None, "It is")
    room = 4096 - prompt_tokens(message(server, [{"role": "user", "content": "~"}]).usage)
    full = message(server, [{"role": "user", "content": "~" * room}], streams)
    assert (full.stop_reason, full.usage.output_tokens) == ("model_context_window_exceeded", 1)


def test_thinking_has_a_budget_and_can_travel_unseen(server):
    assert [block.type for block in message(server).content] == ["text"]
    limited = message(server, thinking={"type": "enabled", "budget_tokens": 2})
    assert (limited.content[0].thinking, limited.content[1].text) == ("".join(scripted.THOUGHT[:2]), ANSWER)

    def next_prompt(display):
        answer = message(server, thinking={"type": "adaptive", "display": display})
        history = [*HELLO, {"role": "assistant", "content": answer.content}, *HELLO]
        return answer.content[0].thinking, server.anthropic.messages.count_tokens(
            model="a", messages=history
        ).input_tokens

    (shown, with_shown), (omitted, with_omitted) = next_prompt("summarized"), next_prompt("omitted")
    assert (shown, omitted) == (THOUGHT, "") and with_omitted == with_shown


def test_blocks_give_the_prompt_that_chat_messages_do(server):
    document = {
        "type": "document",
        "title": "Log",
        "source": {"type": "text", "media_type": "text/plain", "data": "Rain"},
    }
    call = {"type": "tool_use", "id": "1", "name": "get_weather", "input": {"city": "Oslo"}}
    failed = {"type": "tool_result", "tool_use_id": "1", "content": "No", "is_error": True}
    turns = [
        {"role": "user", "content": [document]},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
        {"role": "user", "content": [{"type": "text", "text": "Go on."}, failed]},
        {"role": "assistant", "content": "So"},
    ]
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Log\n\nRain\n\nWell?"},
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "function": {"name": call["name"], "arguments": call["input"]}}],
        },
        {"role": "tool", "content": "Error: No"},
        {"role": "user", "content": "Go on."},
        {"role": "assistant", "content": "So"},
    ]
    system = "x-anthropic-billing-header: cch=1;\nBe brief."
    counted = server.anthropic.messages.count_tokens(model="any", system=system, messages=turns).input_tokens
    assert counted == post(server, "/tokenize", {"messages": chat, "continue_final_message": True})[1]["count"]
    assert counted == prompt_tokens(message(server, turns, system=system).usage)


def test_tool_choice_and_a_format_for_the_answer(server):
    other = {"name": "wave", "input_schema": {"type": "object", "properties": {}}}
    assert message(server, tools=[WEATHER_TOOL], tool_choice={"type": "none"}).content[0].text == ANSWER
    chosen = message(server, tools=[other, WEATHER_TOOL], tool_choice={"type": "tool", "name": "get_weather"})
    assert chosen.content[0].name == "get_weather"
    with pytest.raises(anthropic.BadRequestError, match="nothing"):
        message(server, tools=[other], tool_choice={"type": "tool", "name": "nothing"})
    assert message(server, tools=[WEATHER_TOOL], max_tokens=3).content == []  # a call that was cut off
    listed = message(server, output_config={"format": {"type": "json_schema", "schema": {"enum": [[7]]}}})
    assert listed.content[0].text == "[7]"


def test_errors_in_anthropics_shape(server):
    def refusal(body, path="/v1/messages", **headers):
        status, error = post(server, path, body, **headers)
        assert error["type"] == "error"
        return status, error["error"]["type"], error["error"]["message"]

    hello = {"messages": HELLO, "max_tokens": 1}
    assert post(server, "/v1/messages", hello, Authorization="Bearer no", **{"x-api-key": "second"})[0] == 200
    assert refusal(hello, Authorization="", **{"x-api-key": "no"})[:2] == (401, "authentication_error")
    assert refusal(b"", **{"Content-Length": "5000000"})[:2] == (413, "request_too_large")
    assert refusal(hello, "/v1/messages/batches")[:2] == (404, "not_found_error")
    assert refusal(hello, Origin="http://page.invalid")[:2] == (403, "permission_error")
    long = {"messages": [{"role": "user", "content": "~" * 5000}], "stream": True}
    assert refusal(long)[2].startswith("prompt is too long")
    assert post(server, "/v1/messages/count_tokens", long)[1]["input_tokens"] > 5000
    picture = {"messages": [{"role": "user", "content": [{"type": "document"}]}], "mcp_servers": [{}]}
    status, kind, text = refusal(picture)
    assert (status, kind) == (400, "invalid_request_error") and "(document), mcp_servers" in text


@pytest.mark.parametrize("streams", [False, True])
def test_a_turn_in_codexs_shape_reuses_its_prompt(server, streams):
    def turn(items):
        common = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": f"thread {streams}"}
        fields = {"reasoning": {"effort": "low"}, "text": {"verbosity": "low"}, "extra_body": {"client_metadata": {}}}
        return respond(server, items, streams, tools=[{"type": "web_search"}], **common, **fields)

    def said(role, text):
        return {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]}

    namespace = {"type": "namespace", "name": "functions", "description": "", "tools": [PATCHER]}
    items = [{"type": "additional_tools", "role": "developer", "tools": [namespace]}]
    items += [said("developer", RULES), said("developer", "The sandbox is read-only."), said("user", "Greet me.")]
    (call,) = turn(items).output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "functions", "patch", PATCH)
    second = turn([*items, call, {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}])
    assert (second.output[0].content[0].text, second.output_text) == (THOUGHT, ANSWER)
    assert second.usage.input_tokens_details.cached_tokens >= 0.9 * second.usage.input_tokens
    assert len(server.logged("tool 'web_search' out")) == 1


def test_an_item_can_change_the_settings_or_tell_the_time(server):
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    plain, updated = (respond(server, items, reasoning={"effort": "none"}) for items in (HELLO, [update, *HELLO]))
    assert [response.output[0].type for response in (plain, updated)] == ["message", "reasoning"]
    reminder = {"type": "current_time_reminder", "id": "1", "current_time": "2030-01-01T00:00:00Z"}
    assert respond(server, [*HELLO, reminder]).usage.input_tokens > plain.usage.input_tokens + 20


def test_a_custom_tools_grammar_holds_its_input_and_the_input_streams(server):
    free = respond(server, "Hi", tools=[{"type": "custom", "name": "patch"}])
    assert free.output[0].input == "*** Begin\nno plus\n*** End\n"  # what the model would rather write
    by_regex = PATCHER | {"format": {"type": "grammar", "syntax": "regex", "definition": r"^\*.*\n\+.*\n.*\n$"}}
    for tool in (PATCHER, by_regex):
        body = {"input": "Hi", "tools": [FUNCTION, tool], "tool_choice": {"type": "custom", "name": "patch"}}
        events = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(
            events_of(server, "/v1/responses", body)
        )
        deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
        assert len(deltas) > 1 and "".join(deltas) == events[-1].response.output[0].input == PATCH
    for syntax, definition in (("lark", "start: missing"), ("regex", "(?=a)")):
        with pytest.raises(openai.BadRequestError, match="grammar of the tool patch"):
            respond(
                server,
                "Hi",
                tools=[PATCHER | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}],
            )


def test_tools_in_a_namespace_and_tools_that_a_search_finds(server):
    (call,) = respond(server, "Hi", tools=[NOTES, FUNCTION], tool_choice={"type": "function", "name": "add"}).output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("notes", "add", {"text": "milk"})
    with pytest.raises(openai.BadRequestError, match="cannot run"):
        respond(server, "Hi", tools=[{"type": "web_search"}], tool_choice={"type": "web_search_preview"})

    search = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}}
    first = respond(server, "Hi", tools=[search])
    (call,) = first.output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "weather"})
    found = [{"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [NOTES]}]
    choice = {"type": "function", "name": "add"}
    second = respond(
        server, found, tools=[search], previous_response_id=first.id, tool_choice=choice, max_output_tokens=40
    )
    assert second.output[0].namespace == "notes"


@pytest.mark.parametrize("streams", [False, True])
def test_a_stored_response_stands_for_its_conversation(server, streams):
    first = respond(server, HELLO, streams, tools=[FUNCTION], instructions="These are not carried over.")
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Sunny"}
    whole = respond(server, [*HELLO, *first.output, result], tools=[FUNCTION])
    chained = respond(server, [result], streams, tools=[FUNCTION], previous_response_id=first.id)
    referred = respond(server, [*HELLO, {"type": "item_reference", "id": first.output[0].id}, result], tools=[FUNCTION])
    assert chained.usage.input_tokens == referred.usage.input_tokens == whole.usage.input_tokens
    assert (chained.output_text, chained.previous_response_id) == (ANSWER, first.id)
    third = respond(server, HELLO, previous_response_id=chained.id)
    assert (
        third.usage.input_tokens
        == respond(server, [*HELLO, *first.output, result, *chained.output, *HELLO]).usage.input_tokens
    )
    assert server.client.responses.retrieve(first.id) == first


def test_the_store_keeps_to_its_scope_and_forgets_on_request(server):
    def is_found(response, key="secret", **fields):
        referring = [{"previous_response_id": response.id, "input": "Hi"}, {"input": [{"id": response.output[0].id}]}]
        statuses = [server.send("/v1/responses", body | fields, Authorization=f"Bearer {key}")[0] for body in referring]
        assert statuses in ([200, 200], [400, 404])
        return statuses[0] == 200

    mine = respond(server, "Hi", user="ann")
    assert is_found(mine, user="ann")
    assert not (is_found(mine) or is_found(mine, user="bob") or is_found(mine, "second", user="ann"))
    assert not is_found(respond(server, "Hi", store=False))
    with pytest.raises(openai.NotFoundError):
        server.client.responses.delete(mine.id)
    server.client.responses.delete(mine.id, extra_query={"user": "ann"})
    assert not is_found(mine, user="ann")


def test_the_store_is_bounded_and_keeps_what_is_used(monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 50_000)
    kept = store.Store()
    for number in range(100):
        kept.add("scope", {"id": str(number), "output": []}, [{"content": "x" * 10_000}])
        assert kept.conversation("scope", "0")
    assert [number for number in range(100) if kept.response("scope", str(number))] == [0, 97, 98, 99]


def test_truncation_drops_the_oldest_turns_and_keeps_the_task(server):
    def work(number):
        call = {"type": "function_call", "call_id": str(number), "name": "get_weather", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": str(number), "output": "~" * 900}]

    start = [{"role": "developer", "content": "Rules"}, {"role": "user", "content": "Old"}]
    task = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "The task"}]
    items = [*start, *task, *(item for number in range(8) for item in work(number))]
    with pytest.raises(openai.BadRequestError, match="no room"):
        respond(server, items)
    truncated = respond(server, items, truncation="auto")
    assert truncated.usage.input_tokens == respond(server, [start[0], task[1], *items[-6:]]).usage.input_tokens
    assert respond(server, "More", previous_response_id=truncated.id).output_text == ANSWER
    assert (
        respond(server, items[:6], truncation="auto").usage.input_tokens
        == respond(server, items[:6]).usage.input_tokens
    )


def test_a_suffix_is_filled_up_to_the_middles_own_ending(server):
    fields = {"model": "any", "prompt": "def add(a, b):", "suffix": "<|fim_middle|>"}
    whole = server.client.completions.create(**fields)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("".join(CODE), "stop")
    assert "".join(part.choices[0].text for part in server.client.completions.create(stream=True, **fields)) == "".join(
        CODE
    )
    assert post(server, "/v1/completions", fields | {"echo": True})[0] == 400


def test_infill_as_an_editor_asks(server):
    code = {"input_prefix": "def add(a, b):\n", "prompt": "    return ", "input_suffix": "\n", "n_predict": 64}
    extra = {"input_extra": [{"filename": "a.py", "text": RULES, "time": 1}], "samplers": ["top_k", "infill"]}
    warming = {"input_prefix": "", "input_suffix": "", "n_predict": 0, "response_fields": [""]}
    assert post(server, "/infill", warming | extra) == (200, {})
    status, text = server.send("/infill", code | extra | {"response_fields": ["content", "timings/cache_n"]})
    assert status == 200 and '"content":"' in text
    assert json.loads(text) == {"content": "".join(CODE), "timings/cache_n": json.loads(text)["timings/cache_n"]}
    assert json.loads(text)["timings/cache_n"] > 500

    in_block = post(server, "/infill", code | {"n_indent": 4})[1]
    assert (in_block["content"], in_block["stop_type"]) == ("a + b\n    done()\n", "limit")
    *parts, last = events_of(server, "/infill", code | {"n_indent": 4})
    assert "".join(part["content"] for part in parts) == in_block["content"] and last["stop"]
    stopped = post(server, "/infill", code | {"stop": ["done"]})[1]
    assert (stopped["stop_type"], stopped["stopping_word"], stopped["truncated"]) == ("word", "done", False)
    long = post(server, "/infill", code | {"input_prefix": "~" * 100_000})[1]
    assert (long["truncated"], long["tokens_evaluated"], long["content"]) == (True, 4096 - 64, "".join(CODE))
