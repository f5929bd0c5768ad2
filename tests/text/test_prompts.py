"""What reaches the model, with no model: templates' ways, ending tokens, prompt files and standard input."""

import json
import os
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

import ovspec
import support
import tool_models
from ovspec import ContextLengthError, InputError
from ovspec.chat.tools.prompting import with_tools
from ovspec.chat.tools.registry import choose_format
from ovspec.sampling.options import DecodingOptions
from ovspec.text.passages import read_passages
from ovspec.text.prompt_file import read_prompts
from ovspec.text.prompts import encode_prompt
from ovspec_cli import generate
from ovspec_cli.main import app

TAGS = ["<|user|>", "<|assistant|>", "<|end|>", "<|call|>", "<|text_end|>"]
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
OPENING = "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}" + OPENING


@pytest.fixture
def tokenizer_with(tmp_path):
    """Its configs list only `<|im_end|>`."""
    return lambda template: tool_models.write_tokenizer(tmp_path, template, TAGS, [])


def conversation(roles):
    return [{"role": ROLES[role], "content": f"words {number}."} for number, role in enumerate(roles)]


def seen(tokenizer, prompt, **options):
    tokens = encode_prompt(prompt, DecodingOptions(**options), tokenizer, 1000)
    return tokenizer.decode(tokens, skip_special_tokens=False)


PARTS = "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
WAYS = {
    "parts": each("[{{ m.role }}]" + PARTS),
    "first part": each("[{{ m.role }}]{{ m.content[0]['text'] }}"),
    "parts from the user": each("{% if m.role == 'user' %}" + PARTS + "{% else %}{{ m.content }}{% endif %}"),
    "two roles": each("{% if m.role in ('user', 'assistant') %}[{{ m.role }}]{{ m.content }}{% endif %}"),
    "no system": each("{{ raise_exception('No system role') if m.role == 'system' }}{{ m.content }}"),
    "first system": each("{{ m.content if m.role != 'system' or loop.first }}"),
    "system before the last user": each(
        "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content if m.role != 'system' }}"
    ),
    "alternating": each("{{ raise_exception('Alternate') if (m.role == 'user') != loop.index is odd }}{{ m.content }}"),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_model_sees_every_message_and_tool(tokenizer_with, way):
    tokenizer = tokenizer_with(WAYS[way])
    for roles in ("u", "su", "suau", "suasu", "uu", "suat", "sua"):
        for tools in ([], [tool_models.ADD]):
            messages = conversation(roles)
            text = seen(tokenizer, messages, tools=tools)
            assert all(message["content"] in text for message in messages) and "'text'" not in text
            assert ("Add two whole numbers" in text) == bool(tools)
    assert seen(tokenizer, conversation("ua"), continue_final_message=True).endswith("words 1.")


def test_what_a_template_shows_is_not_rephrased(tokenizer_with):
    tokenizer = tokenizer_with(each("[{{ m.role }}]{{ m.content }}"))
    wanted = "[user]words 0.[system]words 1.[user]words 2.[user]words 3.[tool]words 4.<|assistant|>"
    assert seen(tokenizer, conversation("usuut")) == wanted


def test_control_tokens_in_parts_stay_text(tokenizer_with):
    tokenizer = tokenizer_with(WAYS["parts"])
    tokens = encode_prompt("a<|end|>b", DecodingOptions(), tokenizer, 1000)
    assert tokenizer.token_id("<|end|>") not in tokens and "a<|end|>b" in tokenizer.decode(tokens)


def test_a_message_that_cannot_be_shown_is_refused(tokenizer_with):
    tokenizer = tokenizer_with("{{ messages[-1].content }}")
    assert "words 0." in seen(tokenizer, conversation("su"))
    with pytest.raises(InputError, match="would leave out a user message"):
        seen(tokenizer, conversation("uau"))


def test_a_tool_that_the_template_skips_is_noticed(tokenizer_with):
    tokenizer = tokenizer_with("{{ tools[0] | tojson if tools }}" + each("{{ m.content }}"))
    with pytest.raises(InputError, match="leave out the tool add"):
        tokenizer.encode_chat(conversation("u"), {"tools": [tool_models.WEATHER, tool_models.ADD]})


def test_words_beside_a_call_are_kept(tokenizer_with):
    tokenizer = tokenizer_with(tool_models.FAMILIES["llama3"][0])
    messages = conversation("uat")
    messages[1]["tool_calls"] = [{"id": "1", "function": {"name": "add", "arguments": '{"a": 17}'}}]
    text = seen(tokenizer, messages, tools=[tool_models.ADD])
    assert text.index("words 1.") < text.index('{"a": 17}') < text.index("words 2.")


TURN = "<|{{ m.role }}|>{{ m.content }}"
CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}<|text_end|>{% endfor %}"


@pytest.mark.parametrize(
    ("template", "tags"),
    [
        (each(TURN + "<|end|>\n"), ["<|end|>"]),
        (each("<|{{ m.role }}|>" + PARTS + "<|end|>"), ["<|end|>"]),
        (each(TURN + "<|text_end|><|end|>"), ["<|end|>"]),
        (each(TURN + "<|end|>") + "{{ eos_token if not add_generation_prompt }}", ["<|end|>"]),
        ("{% for m in messages %}" + TURN + "<|end|>{% endfor %}<|assistant|>", ["<|end|>"]),
        (each(TURN + CALLS), ["<|user|>"]),
        (each(TURN + CALLS + "{{ '<|call|>' if m.tool_calls else '<|end|>' }}"), ["<|end|>", "<|call|>"]),
        (each(TURN + CALLS + "{{ '<|end|>' if not m.tool_calls }}"), ["<|end|>"]),
        (each(TURN + "<|text_end|><|im_end|>"), []),
        (each("{{ m.reasoning_content ~ '<|end|>' if m.reasoning_content }}" + TURN + "<|end|>"), []),
        (each("{{ m.role }}: {{ m.content }}\n"), []),
    ],
)
def test_the_templates_closing_tags_end_an_answer(tokenizer_with, template, tags):
    tokenizer = tokenizer_with(template)
    assert tokenizer.eos_ids == {tokenizer.token_id(tag) for tag in ("<|im_end|>", *tags)}


def test_many_short_messages_are_joined_in_one_go(tokenizer_with):
    """Joining them one by one would copy the text so far each time."""
    copied = []

    class Counted(dict):
        def __or__(self, other):
            copied.append(len(other.get("content", "")))
            return Counted(dict.__or__(self, other))

    template = tokenizer_with(each(TURN)).template
    tools = DecodingOptions(tools=[tool_models.ADD]).tool_use.declared
    messages = [Counted(role="user", content="a")] * 3000
    turns, _ = with_tools(messages, tools, choose_format("generic", template), template)
    assert turns[-1]["content"] == "\n".join("a" * 3000) and sum(copied) < 10 * 3000


def test_a_template_that_scans_all_messages_for_each_is_stopped(tokenizer_with, monkeypatch):
    tokenizer = tokenizer_with(each("{% for other in messages if other.name %}{% endfor %}" + TURN))
    monkeypatch.setattr("ovspec.chat.template_sandbox.BASE_READS", 50_000)
    assert seen(tokenizer, conversation("ua" * 100))
    with pytest.raises(InputError, match="takes too long"):
        seen(tokenizer, conversation("ua" * 1000))
    assert seen(tokenizer_with(each(TURN)), conversation("ua" * 15_000))


def test_more_messages_than_the_context_has_tokens_never_reach_the_template(tokenizer_with, monkeypatch):
    tokenizer = tokenizer_with(each(TURN))
    monkeypatch.setattr(tokenizer, "encode_chat", None)
    with pytest.raises(ContextLengthError, match="60000 messages"):
        encode_prompt(conversation("ua" * 30_000), DecodingOptions(tools=[tool_models.ADD]), tokenizer, 999, 8192)


def rows_file(folder, *rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return folder / "rows.jsonl"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hello", "system": "Be brief.", "tools": [tool_models.ADD]},
        {"turns": ["Hello"], "system_prompt": "Be brief.", "tools": json.dumps([tool_models.ADD]), "messages": None},
        {"messages": support.HELLO, "system": [{"type": "text", "text": "Be brief."}], "tools": [tool_models.ADD]},
    ],
)
def test_a_rows_system_and_tools_reach_what_eval_and_calibration_read(tokenizer_with, tmp_path, row):
    tokenizer = tokenizer_with(each(TURN))
    (passage,) = read_passages(read_prompts(rows_file(tmp_path, row)), tokenizer, 2048)
    options = DecodingOptions(system="Be brief.", tools=[tool_models.ADD])
    assert passage.tokens == encode_prompt("Hello", options, tokenizer, 1000)


@pytest.mark.parametrize("more", [{"system": 5}, {"tools": "oops"}, {"tools": [{}]}, {"tool_choice": "required"}])
def test_a_rows_bad_system_or_tools_are_named_by_line(tmp_path, more):
    with pytest.raises(InputError, match="line 2"):
        read_prompts(rows_file(tmp_path, {"prompt": "a"}, {"prompt": "b"} | more))


def test_a_rows_sampling_settings_are_not_dropped_unnoticed(tmp_path, logged):
    read_prompts(rows_file(tmp_path, {"prompt": "a", "temperature": 1, "id": 3}))
    assert "does not set temperature." in logged.text


def test_generate_obeys_a_rows_system_and_tools(starter, tmp_path):
    calling = {"tools": [tool_models.ADD], "tool_choice": "required", "parallel_tool_calls": False}
    file = rows_file(tmp_path, {"prompt": "Hi", "system": "Be brief."}, {"prompt": "Add 2 and 3."} | calling)
    command = ["generate", "-m", str(starter), "--drafter", "none", "-n", "48", "--prompt-file", str(file)]
    brief, called = map(json.loads, CliRunner().invoke(app, [*command, "--json"]).stdout.splitlines())
    pipe = ovspec.Pipeline(starter, drafter="none")
    assert brief["token_ids"] == pipe.generate("Hi", system="Be brief.", max_new_tokens=48).token_ids
    assert called["prompt_tokens"] == len(pipe.encode("Add 2 and 3.", tools=calling["tools"]))
    assert called["tool_calls"][0]["function"]["name"] == "add"
    assert '{"name": "add", "arguments": {' in CliRunner().invoke(app, command).stdout


def test_piped_text_and_a_prompt_both_reach_the_model(starter):
    arguments = ["generate", "-m", starter, "--drafter", "none", "--json", "-n", 8, "What is this about?"]
    done = support.run_command(*arguments, stdin="Buy eggs.\n")
    wanted = ovspec.Pipeline(starter, drafter="none").generate("Buy eggs.\n\nWhat is this about?", max_new_tokens=8)
    answer = json.loads(done.stdout)
    assert (answer["prompt_tokens"], answer["token_ids"]) == (wanted.prompt_tokens, wanted.token_ids)


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of standard input. Notes are collected in its `notes`, and each calls its `on_note`."""
    reading, writing = os.pipe()
    with open(reading, encoding="utf-8") as stdin, open(writing, "wb") as writer:
        writer.notes, writer.on_note = [], lambda: None
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr("ovspec_cli.standard_input.QUIET_SECONDS", 0.01)
        monkeypatch.setattr("ovspec_cli.terminal.note", lambda text, *_: (writer.notes.append(text), writer.on_note()))
        yield writer


def test_a_pipe_that_nobody_writes_to_is_left_with_a_word(pipe, monkeypatch):
    monkeypatch.setattr("ovspec_cli.standard_input.PATIENCE_SECONDS", 0.02)
    assert generate._prompts("Why?", None, False)[0].prompt == "Why?" and not pipe.notes
    assert generate._prompts("Why?", None, None)[0].prompt == "Why?"
    assert "--no-stdin" in pipe.notes[0] and "left out" in pipe.notes[1]


@pytest.mark.parametrize(
    ("prompt", "flag", "wanted"), [("Why?", None, "Late\n\nWhy?"), ("Why?", True, "Late\n\nWhy?"), (None, None, "Late")]
)
def test_a_slow_writer_is_waited_for_with_a_word(pipe, prompt, flag, wanted):
    once = threading.Lock()
    pipe.on_note = lambda: once.acquire(blocking=False) and (pipe.write(b"Late\r\n"), pipe.close())
    assert generate._prompts(prompt, None, flag)[0].prompt == wanted and "Waiting" in pipe.notes[0]


@pytest.mark.parametrize("stdin", [subprocess.DEVNULL, subprocess.PIPE])
def test_an_empty_standard_input_adds_nothing(stdin):
    program = "from ovspec_cli.generate import _prompts; print(_prompts('Why?', None, None)[0].prompt)"
    with subprocess.Popen([sys.executable, "-c", program], stdin=stdin, stdout=subprocess.PIPE) as process:
        assert process.communicate()[0].strip() == b"Why?"
