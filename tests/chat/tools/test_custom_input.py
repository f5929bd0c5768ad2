"""A Lark grammar as a pattern, and a call's string held to that in every format."""

import itertools
import re

import pytest

from ovspec.chat.tools.definitions import Tool, ToolCall
from ovspec.sampling.lark_regex import MAX_NESTING, lark_to_regex

PATCH = """
start: "*** Begin" LF hunk+ "*** End" LF?  // a comment
?hunk: "@@ " name LF line* -> changed
     | "Delete " name LF
name: /[\\w.]+/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""


@pytest.mark.parametrize(
    ("grammar", "same_texts"),
    [
        ('start: "a" ["b"] ("." | "A"i)*', r"ab?[.aA]*"),
        ('start: X~2 "b"~0..1 | "."{2,}\nX.2: "a".."b"', r"[ab]{2}b?|\.{2,}"),
        ('start: start "b" | "." start | "a"', r"\.*ab*"),
        ('start: WORD ("." W)?\n%import common (WORD)\n%import common.LETTER -> W', r"[abA]+(\.[abA])?"),
        ('start: "a" PAIR\nPAIR: "b" "b"\n%ignore "."', r"\.*a\.*bb\.*"),
        ('start: /a|b/i "\\x2e" |', r"([abA]\.)?"),
    ],
)
def test_the_pattern_takes_exactly_the_grammars_texts(grammar, same_texts):
    pattern = re.compile(lark_to_regex(grammar))
    for text in ("".join(letters) for size in range(6) for letters in itertools.product("abA.", repeat=size)):
        assert bool(pattern.fullmatch(text)) == bool(re.fullmatch(same_texts, text)), text


def test_an_x_after_an_escaped_backslash_is_no_escape():
    assert re.fullmatch(lark_to_regex(r'start: "\\x41" "\x41"'), r"\x41A")


def test_a_rule_within_itself_is_followed_some_levels_deep():
    pattern = re.compile(lark_to_regex('start: "x" | list\nlist: "[" start "]"'))
    assert all(pattern.fullmatch("[" * depth + "x" + "]" * depth) for depth in range(MAX_NESTING + 1))
    assert not pattern.fullmatch("[[x]")


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("start: other", "does not define other"),
        ('start: ("a"', "not expected"),
        ('start: "a', "not expected"),
        ("%declare A", "not expected"),
        ('start: "(" start ")"', "no text"),
        ("start: " + "(" * 5000, "too deeply"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "a"', "more than"),
    ],
    ids=range(7),
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(ValueError, match=cause):
        lark_to_regex(grammar)


def test_every_format_holds_a_string_to_a_grammar_that_the_prompt_does_not_show(family):
    def taking(**keywords):
        return {"type": "object", "properties": {"input": {"type": "string", **keywords}}, "required": ["input"]}

    def written(text):
        return family.written({"role": "assistant", "tool_calls": [ToolCall("patch", {"input": text}).to_openai()]})

    tools = [Tool("patch", "", taking(), True, taking(pattern=f"^(?:{lark_to_regex(PATCH)})$"))]
    good = '*** Begin\n@@ a.py\n-print("é\\n")\n+\tpass\nDelete b\n*** End\n'
    *_, calls = family.read(written(good), tools=tools)
    assert calls == [ToolCall("patch", {"input": good})]
    assert not family.allows(written(good.replace("-print", "print")), tools=tools, tool_choice="required")
    assert "Begin" not in family.text(family.encode("Hi", tools=tools)).replace("Begin a call", "")
