"""A thought's markers come from the template. What is inside is reasoning, unless it ends in calls."""

import pytest

from ovspec import ToolCall
from support import HELLO
from tool_models import ADD, FAMILIES, Family, calling, write_tokenizer

CALL = ToolCall("add", {"a": 1, "b": 2})
_TURNS = """{% for m in messages %}<|im_start|>{{ m.role }}:BODY<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:{% endif %}"""
_IN_PARTS = """{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{{- '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"""


def in_field(start, end):
    return _TURNS.replace("BODY", f"{{{{ '{start}' + m.thinking + '{end}' if m.thinking }}}}{{{{ m.content }}}}")


# The template, its special tokens, and how its model opens and closes a thought.
THINKERS = {
    "parts": (_TURNS.replace("BODY", _IN_PARTS), ["[THINK]", "[/THINK]"], "[THINK]", "[/THINK]"),
    "channel": (*FAMILIES["gemma4"][:2], "<|channel>thought\n", "<channel|>"),
    "unheard of": (in_field("<muse>", "<speak>"), ["<muse>", "<speak>"], "<muse>", "<speak>\n"),
    "line break first": (in_field("\\n<think>", "</think>"), [], "\n<think>", "</think>\n"),
    "only cut": (_TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}"), [], "<think>\n", "</think>\n\n"),
}


@pytest.fixture(scope="module", params=list(THINKERS))
def thinker(request, tmp_path_factory):
    template, special, start, end = THINKERS[request.param]
    return Family(write_tokenizer(tmp_path_factory.mktemp("thinker"), template, special, [])), start, end


@pytest.mark.parametrize("options", [{}, {"regex": "[0-9]"}, {"tools": [ADD]}, {"skip_special_tokens": False}])
def test_a_thought_is_reasoning_under_the_templates_markers(thinker, options):
    family, start, end = thinker
    for seed in range(4):
        assert family.read(f"{start}thought: 1 + 2{end}3", seed, **options) == ("thought: 1 + 2", "3", [])


def test_the_text_keeps_its_markers_and_a_stop_may_name_them(thinker):
    family, start, end = thinker
    for stop, wanted in (([], f"{start}a{end}b"), ([end.strip()], f"{start}a"), (["a"], f"{start}a{end}b")):
        _, stream = family.start(stop=stop)
        tokens = family.tokenizer.encode(f"{start}a{end}b")
        assert "".join(stream.add(token).text for token in tokens if not stream.is_stopped) == wanted


def test_a_model_whose_template_has_no_markers_has_no_thoughts(family_of):
    family = family_of("generic")
    assert family.read("<think>a</think>b") == ("", "<think>a</think>b", [])
    assert not family.allows("<think>a</think>3", regex="[0-9]")


@pytest.mark.parametrize("options", [{}, {"regex": "[0-9]"}])
def test_a_continued_message_goes_on_inside_its_thought(thinker, options):
    family, start, end = thinker
    messages = [*HELLO, {"role": "assistant", "content": f"{start}Let me see. One and two and so on make"}]
    reply = family.read(f" three{end}3", messages=messages, continue_final_message=True, **options)
    assert reply == (" three", "3", [])


def test_a_thought_that_an_earlier_turn_left_open_or_that_a_user_wrote_opens_none(thinker):
    family, start, _ = thinker
    messages = [*HELLO, {"role": "assistant", "content": f"Hm. {start}Let me"}, {"role": "user", "content": start}]
    assert family.read("3", messages=messages) == ("", "3", [])


@pytest.fixture(scope="module", params=["hermes", "qwen-xml", "glm", "gemma4", "generic"])
def caller(request, family_of, tmp_path_factory):
    if request.param == "generic":  # whose opener is no token
        return (
            Family(write_tokenizer(tmp_path_factory.mktemp("caller"), THINKERS["only cut"][0], [], [])),
            "<think>",
            "</think>",
        )
    markers = THINKERS["channel"][2:] if request.param == "gemma4" else ("<think>", "</think>")
    return family_of(request.param), *markers


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_that_end_an_open_thought_are_calls(caller, choice):
    family, start, _ = caller
    calls = family.written(calling([CALL, CALL]))
    thought = f"Use {family.format.opener} now."
    for seed in range(4):
        reasoning, content, found = family.read(start + thought + calls, seed, tools=[ADD], tool_choice=choice)
        assert (content, found) == ("", [CALL, CALL])
        assert reasoning.startswith("Use ") and reasoning.endswith(" now.")


def test_a_call_may_follow_a_thought_at_once(caller):
    family, start, end = caller
    for gap in ("", "\n", "\n\n"):
        text = f"{start}Add.{end}{gap}{family.written(calling([CALL]))}"
        assert family.read(text, tools=[ADD], tool_choice="required") == ("Add.", "", [CALL])


def test_a_call_in_a_thought_that_goes_on_is_reasoning(caller):
    family, start, end = caller
    call = family.written(calling([CALL]))
    for rest in ("", " No."):
        reasoning, content, found = family.read(f"{start}Maybe{call}{rest}{end}3", tools=[ADD])
        assert (content, found) == ("3", []) and "add" in reasoning and reasoning.endswith(rest)
    assert not family.allows(f"{start}{call} No.", tools=[ADD])
    assert not family.allows(start + call[: call.index("2")], tools=[ADD])
