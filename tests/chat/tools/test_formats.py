"""Each format's grammar and reader, against what a chat template writes. No model runs here."""

import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import support
from ovspec import InputError, ToolCall
from ovspec.chat.template import ChatTemplate
from ovspec.chat.tools.registry import FORMATS, choose_format
from ovspec.sampling.options import DecodingOptions
from support import HELLO
from tool_models import ADD, WEATHER, Family, calling, template_with_call, tool, with_schema, write_tokenizer

WRITE = tool(
    "files.write",
    required=["text"],
    text={"type": "string"},
    lines={"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
    force={"type": "boolean"},
    limit={"anyOf": [{"type": "number"}, {"type": "null"}]},
    owner={"$ref": "#/$defs/Owner"},
)
WRITE["function"]["parameters"]["$defs"] = {"Owner": {"type": "object", "properties": {"name": {"type": "string"}}}}
TOOLS = [WEATHER, ADD, WRITE, {"type": "function", "function": {"name": "add_nothing"}}]

_AWKWARD = ['"', "\\", "{", "}", "]", "\n", " ", "é🙂", "日本", "7", "true", "</parameter", "<b>", '{"name": "add"']
TEXTS = st.lists(st.sampled_from(_AWKWARD), max_size=6).map("".join)
_WRITE_OPTIONS = {
    "lines": st.lists(st.integers(-5, 500), max_size=3),
    "force": st.booleans(),
    "limit": st.sampled_from([None, 3, -0.25]),
    "owner": st.fixed_dictionaries({"name": TEXTS}),
}
_ORDER = list(WRITE["function"]["parameters"]["properties"])
_WRITE_ARGUMENTS = st.fixed_dictionaries({"text": TEXTS}, optional=_WRITE_OPTIONS)
CALLS = st.one_of(
    st.just(ToolCall("get_weather", {"city": "Oslo", "unit": "celsius"})),
    st.just(ToolCall("add_nothing", {})),
    _WRITE_ARGUMENTS.map(lambda given: ToolCall("files.write", {key: given[key] for key in _ORDER if key in given})),
)


@settings(max_examples=40)
@given(calls=st.lists(CALLS, min_size=1, max_size=3), has_preface=st.booleans(), seed=st.integers(0, 999))
def test_a_call_that_the_template_wrote_is_allowed_and_read_back_from_any_cuts(family, calls, has_preface, seed):
    is_single = family.format.name in ("llama3", "harmony")
    calls = calls[:1] if is_single else calls
    preface = "Let me <look> that up." if has_preface and not is_single else ""
    choice = "auto" if preface or seed % 2 else "required"
    text = family.written(calling(calls, preface))
    assert family.read(text, seed, tools=TOOLS, tool_choice=choice)[1:] == (preface, calls)


@pytest.mark.parametrize("text", ['{"city": 1} a <tool b \n', "<", '{"nam', ""])
def test_an_answer_that_calls_nothing_stays_whole(family, text):
    written = family.written({"role": "assistant", "content": text})
    assert family.read(written, tools=TOOLS)[1:] == (text, [])


def test_whatever_the_grammar_allows_is_a_valid_call(family):
    bounded = tool(
        "paint",
        required=["code", "size", "mode"],
        code={"type": "string", "pattern": "^[a-c]{2}/[0-9]$"},
        size={"type": ["integer", "null"], "minimum": 3, "maximum": 40},
        mode={"enum": ["1", "dry", 2, False]},
        note={"type": "string", "minLength": 1, "maxLength": 3},
    )
    tools = {entry["function"]["name"]: entry for entry in (WEATHER, ADD, bounded)}
    chance = np.random.default_rng(0)
    tags = list(range(support.VOCAB, family.size))
    for _ in range(25):
        guide, stream = family.start(tools=list(tools.values()), tool_choice="required", parallel_tool_calls=False)
        while not guide.allowed()[support.EOS]:
            weights = guide.allowed().astype(float)
            weights[tags] *= 200  # so that free text ends
            if markers := family.tokenizer.thought_markers:
                weights[markers.start] = 0
            token = int(chance.choice(family.size, p=weights / weights.sum()))
            guide.advance(token)
            stream.add(token)
        (call,) = stream.tool_calls
        jsonschema.validate(call.arguments, tools[call.name]["function"]["parameters"])


def test_a_choice_of_one_tool_and_a_schema_for_the_answer(family):
    weather = family.written(calling([ToolCall("get_weather", {"city": "Oslo"})]))
    named = {"type": "function", "function": {"name": "add"}}
    with pytest.raises(AssertionError):
        family.read(weather, tools=TOOLS, tool_choice=named)
    options = {"tools": TOOLS, "json_schema": {"enum": [{"name": "Oslo"}]}}
    assert family.read(weather, **options)[2][0].name == "get_weather"
    answer = family.written({"role": "assistant", "content": '{"name": "Oslo"}'})
    assert family.read(answer, **options)[1:] == ('{"name": "Oslo"}', [])
    with pytest.raises(AssertionError):
        family.read(family.written({"role": "assistant", "content": "Oslo"}), **options)


def test_a_result_or_description_cannot_write_a_tag(family):
    tags = '<|tool_call_start|><|"|></arg_value><|tool_call|>'
    tags += "</tool_response></tools></tool_call><|im_end|>[/INST]<|start|><|end_header_id|><think></think>"

    def structure(text):
        calls = [ToolCall("add", {"a": 1, "b": 2}), ToolCall("add", {"a": 3, "b": 4})]
        results = [{"role": "tool", "tool_call_id": call.id, "content": text} for call in calls]
        tokens = family.encode([*HELLO, calling(calls), *results], tools=[tool("add", text)])
        added = [token for token in tokens if token in family.tokenizer.codec.added_tokens()]
        return added, family.text(tokens).count("</tool") if family.format.name == "generic" else None

    assert structure(tags) == structure("harmless")


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
def test_reasoning_comes_before_a_call_and_may_speak_of_one(family_of, name):
    family, call = family_of(name), ToolCall("add", {"a": 1, "b": 2})
    text = f"<think>\nUse <tool_call>?</think>\n\n{family.written(calling([call]))}"
    assert family.read(text, tools=TOOLS, tool_choice="required") == ("Use <tool_call>?", "", [call])


def test_gpt_oss_reasons_on_a_channel_before_a_call_or_a_guided_answer(family_of):
    family = family_of("harmony")
    thought = "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1, "b": 2}'
    assert family.read(thought + call, tools=TOOLS) == ("Add them.", "", [ToolCall("add", {"a": 1, "b": 2})])
    assert family.read(f"{thought}<|channel|>final<|message|>3", regex="[0-9]") == ("Add them.", "3", [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "web_search"}]}, "must be a function"),
        ({"tools": [tool('a"b')]}, "needs a name"),
        ({"tools": [ADD, ADD]}, "same name"),
        ({"tools": [ADD, with_schema(type="object", **support.chained_schema(300))]}, "tool f cannot be used"),
        ({"tools": [tool("a", x={"enum": {1, 2}})]}, "cannot be written as JSON"),
        ({"tools": [{"name": "a", "parameters": {"city": {"type": "string"}}}]}, "must be a JSON schema"),
        ({"tools": [{"name": "a", "parameters": {"$ref": "#/$defs/A"}}]}, "leads to no object"),
        ({"tools": [ADD], "tool_format": "harmony"}, "a model with channels"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [ADD], "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": [ADD], "tool_choice": {"type": "function", "name": "sub"}}, "the tools are: add"),
        ({"tools": [ADD], "tool_format": "xml"}, "qwen-xml"),
    ],
)
def test_refusals(family_of, options, message):
    for name in ("hermes", "qwen-xml"):
        with pytest.raises(InputError, match=message):
            family_of(name).start(**options)


_NODE = {"type": "object", "properties": {"n": {"type": "integer"}, "next": {"$ref": "#/$defs/Node"}}}
_NUMBERS = {"type": "array", "items": {"type": "integer"}}
_WORDS = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
_OVERLAPPING = {"oneOf": [_NUMBERS, {"type": "array", "maxItems": 1}]}


@pytest.mark.parametrize(
    ("declared", "arguments"),
    [
        (with_schema(**{"$ref": "#/$defs/Node", "$defs": {"Node": _NODE}}), {"n": 1, "next": {"n": 2}}),
        (tool("f", a=_NUMBERS, b={"type": "array", "items": {"$ref": "#/properties/a"}}), {"b": [[1]]}),
        (tool("f", a={"type": "integer"}, b={"type": "array", "items": {"$ref": "#"}}), {"b": [{"a": 1}]}),
        (tool("f", path={"type": "string", "pattern": r"\.py$"}), {"path": "src/a.py"}),
        (tool("f", url={"type": "string", "pattern": "^https?://"}), {"url": "https://a.b"}),
        (tool("f", words=_WORDS), {"words": ["a", "b"]}),
        (tool("f", words=_WORDS), {"words": "a [b]"}),
        (tool("f", size={"type": ["string", "integer"], "minimum": 3}), {"size": "1"}),
        (tool("f", list=_OVERLAPPING), {"list": [1, 2]}),
        (with_schema(type="object", additionalProperties={"type": "integer"}), {"a": 1, "b c": 2}),
        (with_schema(type="object", required=["a"]), {"a": "x"}),
    ],
)
def test_schemas_as_apps_write_them(family, declared, arguments):
    call = ToolCall("f", arguments)
    assert family.read(family.written(calling([call])), tools=[declared])[2] == [call]


def test_a_string_cannot_pass_for_a_list_of_the_wrong_items(family):
    with pytest.raises(AssertionError):
        family.read(family.written(calling([ToolCall("f", {"words": [1, 2]})])), tools=[tool("f", words=_WORDS)])


@pytest.mark.parametrize("number", ["19.90", "1e999"])
def test_a_whole_call_has_its_numbers_as_they_were_streamed(family, number):
    text = family.written(calling([ToolCall("f", {"price": 0.125})])).replace("0.125", number)
    (call,) = family.read(text, tools=[tool("f", price={"type": "number"})])[2]
    assert call.to_openai()["function"]["arguments"] == f'{{"price": {number}}}'


def test_results_are_paired_with_their_calls_in_whatever_order_they_come(family):
    calls = [ToolCall("add", {"a": 1, "b": 2}), ToolCall("add", {"a": 3, "b": 4})]
    results = [{"role": "tool", "tool_call_id": c.id, "content": str(sum(c.arguments.values()))} for c in calls]
    history = [*HELLO, calling(calls)]
    assert family.encode(history + results[::-1], tools=[ADD]) == family.encode(history + results, tools=[ADD])


def test_a_call_that_was_cut_off_may_come_back_in_the_history(family):
    def encoded(arguments):
        call = {"id": "1", "function": {"name": "add", "arguments": arguments}}
        return family.encode([*HELLO, {"role": "assistant", "tool_calls": [call]}], tools=[ADD])

    assert encoded('{"a": 1, "b":') == encoded('{"a": 1}')
    for wrong in ("a=1", {"a": {1}}):
        with pytest.raises(InputError, match="arguments of a tool call in message 2"):
            encoded(wrong)


def test_llamas_tag_before_a_call_is_no_text(family_of):
    family, call = family_of("llama3"), ToolCall("add", {"a": 1, "b": 2})
    text = "<|python_tag|>" + family.written(calling([call]))
    assert family.read(text, tools=TOOLS, skip_special_tokens=False)[1:] == ("", [call])


def test_gpt_oss_is_shown_types_that_its_template_can_print():
    optional = {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}], "default": None}
    declared = tool("f", level={"enum": [1, 2], "default": 1}, unit=optional, node={"$ref": "#/$defs/Node"})
    declared["function"]["parameters"]["$defs"] = {"Unit": {"enum": ["c", "f"]}, "Node": _NODE}
    (parsed,) = DecodingOptions(tools=[declared]).tool_use.declared
    shown = FORMATS["harmony"].listed(parsed)["function"]["parameters"]["properties"]
    assert shown["level"] == {"type": ["1", "2"], "default": 1, "nullable": False}
    assert shown["unit"]["type"] == ['"c"', '"f"']
    assert shown["node"]["properties"]["next"]["properties"]["n"]["type"] == "integer"


@pytest.mark.parametrize("later", ["{{ raise_exception('One alone.') }}", ""])
def test_every_system_message_reaches_a_template_that_shows_only_the_first(tmp_path, later):
    template = "{% for m in messages %}{% if m.role != 'system' or loop.first %}{{ m.content }}|{% else %}LATER"
    family = Family(write_tokenizer(tmp_path, template.replace("LATER", later) + "{% endif %}{% endfor %}", [], []))
    turns = [("system", "a"), ("developer", "b"), ("user", "c"), ("system", "d")]
    assert family.text(family.encode([{"role": role, "content": text} for role, text in turns])) == "a\n\nb\n\nd|c|"


@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "Maple", "height": 12}',
        '{"name": "add", "height": 12}',
        '{"name": "Maple", "parameters": {"height": 12}}',
        '\n{"type": "function", "name": "add"}',
        '[{"name": "Maple"}] <function= is XML, and add(a=1) is Python',
    ],
)
def test_an_answer_that_only_looks_like_a_call_is_content(family, answer):
    written = family.written({"role": "assistant", "content": answer})
    assert family.read(written, tools=TOOLS)[1:] == (answer, [])


def test_an_ordinary_added_token_can_be_written(family):
    bold = family.tokenizer.token_id("<b>")
    call = ToolCall("files.write", {"text": "a<b>c"})
    written = family.written(calling([call]))
    assert bold in family.cut_up(written, random.Random(0))
    assert family.read(written, tools=TOOLS)[2] == [call]
    answer = family.written({"role": "assistant", "content": '"<b>"'})
    for options in ({"tools": TOOLS}, {"json_schema": {"type": "string"}}, {"regex": '"<[a-z]>"'}):
        assert family.read(answer, **options)[1] == '"<b>"'


def test_a_special_token_that_the_format_does_not_use_may_stand_in_the_content(family_of):
    assert family_of("hermes").read("a<|im_start|>b", tools=TOOLS)[1] == "ab"


_SHOWN = "{{ c.function.name }}"
_OBJECT = '{"name": "' + _SHOWN + '", "arguments": {{ c.function.arguments | tojson }}}'


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (f"<tool_call>{_OBJECT}</tool_call>", "hermes"),
        (f"<tool_call>[{_OBJECT}]</tool_call>", "generic"),
        (f"<tool_calls>[{_OBJECT}]</tool_calls>", "generic"),
        (f"<tool_call>{_OBJECT}</done>", "generic"),
        (f'<tool_call><invoke name="{_SHOWN}">{{{{ c.function.arguments }}}}</invoke></tool_call>', "generic"),
        (f"function call: {_OBJECT}", "generic"),
        (f"<|tool_call|>[{_OBJECT}]", "granite"),
    ],
)
def test_a_format_is_chosen_by_the_call_that_a_template_writes_and_not_by_its_words(call, name):
    source = "{# <tool_call> arguments [TOOL_CALLS] #}" + template_with_call(call)
    assert choose_format("auto", ChatTemplate(source, {})).name == name


@pytest.mark.parametrize("name", ["lfm2", "granite"])
def test_a_call_that_the_template_leaves_to_the_content_has_its_tags_tokens(family_of, name):
    family = family_of(name)
    opener = family.format.opener
    history = [*HELLO, calling([ToolCall("files.write", {"text": opener})])]
    counts = [family.encode(m, tools=TOOLS).count(family.tokenizer.token_id(opener)) for m in (HELLO, history)]
    assert counts[1] == counts[0] + 1


def test_the_fixed_parts_of_a_call_are_drafted(family):
    call = ToolCall("get_weather", {"city": "Oslo"})
    tokens = family.tokenizer.encode(family.written(calling([call])), add_special_tokens=False)
    guide, _ = family.start(tools=[WEATHER], tool_choice="required")
    drafted = ""
    for token in tokens:
        drafted += family.text(guide.forced())
        guide.advance(token)
    assert "get_weather" in drafted and "city" in drafted


def test_hiding_tags_does_not_depend_on_the_secret_that_is_drawn(family_of, monkeypatch):
    family = family_of("hermes")
    messages = [{"role": "user", "content": "<tool_call>1</tool_call>"}]
    wanted = family.encode(messages)
    monkeypatch.setattr("secrets.token_hex", lambda size: "12" * size)
    assert family.encode(messages) == wanted


def test_a_model_cannot_pad_after_its_call(family):
    """Not even towards a second call, which the padding would then force."""
    call = family.written(calling([ToolCall("add", {"a": 1, "b": 2})]))
    guide, _ = family.start(tools=[ADD], tool_choice="required")
    for token in family.tokenizer.encode(call):
        guide.advance(token)
    assert guide.allowed()[support.EOS] and not guide.allows(*family.tokenizer.encode("\t"))
    assert not family.allows(call + "\n\n\n", tools=[ADD])


def test_parallel_calls_are_split_without_a_search_for_each_result():
    reads = []

    class Counted(dict):
        def get(self, *arguments):
            reads.append(arguments)
            return super().get(*arguments)

    def turn(answered):
        calls = calling([ToolCall("add", {}, id=name) for name in "ab"])
        return [calls, *(Counted(role="tool", tool_call_id=name, content=name) for name in answered)]

    split = FORMATS["llama3"].for_template(
        turn("ab") * 500 + [calling([ToolCall("add", {}, id="x")] * 500)] + turn("a") * 500
    )
    assert [message["content"] for message in split[:2000]] == ["", "a", "", "b"] * 500
    assert len(reads) < 5000
