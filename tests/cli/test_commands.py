import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import ovspec
import support
from ovspec import InputError
from ovspec.text.codec import JsonCodec
from ovspec.text.prompt_file import read_prompts
from ovspec_cli.main import app
from ovspec_cli.terminal import harmless
from support import run_command


def test_the_starter_pair_runs_offline_without_the_heavy_libraries(starter):
    """Whatever tries to import one of them fails, as in the slim install."""
    heavy = ["torch", "transformers", "optimum", "nncf", "huggingface_hub", "gguf"]
    program = f"import sys; sys.modules.update(dict.fromkeys({heavy})); from ovspec_cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "generate", "Why is the sky blue?", "-n", "24"],
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    assert "sky" in done.stdout and "tokens/s" not in done.stdout and "eagle3" in done.stderr


def test_nothing_can_send_telemetry():
    program = (
        "import ovspec, openvino, nncf, sys; assert not [m for m in sys.modules if m.startswith('openvino_telemetry.')]"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_prompt_file_answers_in_order_and_a_failure_keeps_its_place(tiny, tmp_path):
    lines = [
        {"prompt": "One"},
        {"turns": ["Two", "unused"]},
        {"prompt": "x " * 999},
        {"messages": [{"role": "user", "content": "Three"}]},
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)), encoding="utf-8")
    done = run_command("generate", "-m", tiny, "--prompt-file", tmp_path / "p.jsonl", "--json", "-n", 6, "--exact")
    one, two, failure, three = map(json.loads, done.stdout.splitlines())
    pipe = ovspec.Pipeline(tiny, exact=True)
    assert [r["token_ids"] for r in (one, two, three)] == [
        pipe.generate(p, max_new_tokens=6).token_ids for p in ("One", "Two", "Three")
    ]
    assert done.returncode == 2 and "line 3" in failure["error"]
    assert one.keys() == {"text", "token_ids", "prompt_tokens", "finish_reason", "stats"}
    assert one["stats"].keys() >= {
        "target_passes",
        "drafted",
        "accepted",
        "tokens_per_pass",
        "ttft_ms",
        "decode_tokens_per_s",
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_alike_however_they_were_saved(tmp_path, encoding, newline):
    lines = '{"prompt": "Grüße\u2028日本"}\n\n {"prompt": "b"} \n'
    (tmp_path / "p.txt").write_bytes(lines.replace("\n", newline).encode(encoding))
    assert [entry.prompt for entry in read_prompts(tmp_path / "p.txt")] == ["Grüße\u2028日本", "b"]


@pytest.mark.parametrize(
    "line", ["{oops", "[1]", '{"question": "x"}', '{"text": 5}', '{"prompt": 5}', '{"messages": [{"role": "user"}]}']
)
def test_a_bad_line_is_named_by_number(tmp_path, line):
    (tmp_path / "p.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}\n', encoding="utf-8")
    with pytest.raises(InputError, match="line 3"):
        read_prompts(tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "empty"),
        (["word " * 999], "no room"),
        (["Hi", "--regex", "(a"], "regex cannot be used"),
        (["Hi", "--json-schema", "absent.json"], "Cannot read"),
        (["Hi", "--draft-schedule", "4"], "SIZE:DRAFTS"),
        (["Hi", "--drafter", "none", "--draft-tokens", "3"], "would do nothing"),
        (["Hi", "--ov-config", "{bad"], "not valid JSON"),
        (["Hi", "--watermark-key", "31337"], "greedy"),
        (["Hi", "--watermark-key", "31337x"], "whole number"),
        (["Hi", "-d", "GPU.7"], "driver"),
    ],
)
def test_bad_input_is_refused_before_any_long_work(zoo, arguments, message):
    done = run_command("generate", "-m", zoo.source("llama"), *arguments)
    assert done.returncode == 2 and message in done.stderr
    assert not any(word in done.stderr for word in ("Traceback", "Exporting", "Compiling", "31337"))


@pytest.mark.skipif(sys.platform == "win32", reason="a child process cannot be sent Ctrl-C alone")
def test_ctrl_c_keeps_what_was_printed(starter):
    arguments = support.command("generate", "-m", starter, "Tell a story.", "--ignore-eos", "-n", 5000)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(20)
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == 130 and b"tokens/s" in errors and b"Traceback" not in errors


def test_a_schema_is_a_file_or_the_json_itself(tiny, tmp_path):
    (tmp_path / "s.json").write_text(schema := '{"enum": ["cat"]}', encoding="utf-16")
    for given in (schema, tmp_path / "s.json"):
        assert run_command("generate", "-m", tiny, "--json-schema", given, "Hi").stdout == '"cat"\n'


def test_watermarked_json_lines_are_detected(tiny, tmp_path):
    key = {"OVSPEC_WATERMARK_KEY": "31337"}
    done = run_command(
        "generate", "-m", tiny, "--temperature", 1, "--json", "--ignore-eos", "-n", 60, stdin="Hello\n", env=key
    )
    assert "31337" not in done.stderr
    assert json.loads(run_command("detect", "--json", stdin=done.stdout, env=key).stdout)["p_value"] < 1e-6
    assert "No watermark" in run_command("detect", "--watermark-key", 5, stdin=done.stdout).stdout


def test_chat_keeps_turns_obeys_commands_and_drops_the_oldest(tiny):
    pipe = ovspec.Pipeline(tiny, exact=True)
    script = [
        "One",
        "Two",
        "/reset",
        "/system Be brief.",
        "One",
        "/nonsense",
        "x " * 999,
        *["More " * 20] * 4,
        "/exit",
        "Never",
    ]
    done = run_command("chat", "-m", tiny, "--exact", "-n", 5, "--regex", "[a-z]+", stdin="\n".join(script))
    options = {"max_new_tokens": 5, "regex": "[a-z]+"}
    first = pipe.generate("One", **options).text
    turns = [{"role": role, "content": text} for role, text in (("user", "One"), ("assistant", first), ("user", "Two"))]
    answers = done.stdout.splitlines()
    assert answers[:3] == [
        first,
        pipe.generate(turns, **options).text,
        pipe.generate("One", system="Be brief.", **options).text,
    ]
    assert done.returncode == 0 and len(answers) == 7
    assert all(words in done.stderr for words in ("no command /nonsense", "no room", "oldest turns were dropped"))


def test_inspect_and_cache(tiny, starter):
    assert json.loads(run_command("inspect", tiny, "--json").stdout)["hidden_layers"] == [2, 3, 3]
    machine = json.loads(run_command("inspect", "--json").stdout)
    assert "CPU" in machine["devices"] and [pair["name"] for pair in machine["catalog"] if pair["tested"]] == [
        "smollm2-135m"
    ]
    (line,) = [line for line in run_command("cache", "list").stdout.splitlines() if starter.name in line]
    assert "starter, 2." in line
    assert "HuggingFaceTB/SmolLM2-135M-Instruct" in run_command("inspect").stdout
    assert run_command("cache", "remove", "..").returncode == 2


@pytest.mark.parametrize(
    "manifest", ["{", "{}", '{"draft": null}', '{"draft": {"source": "x", "tokens_per_pass": "?"}}']
)
def test_a_damaged_cache_entry_is_listed_and_can_be_removed(tmp_path, manifest):
    entry, env = tmp_path / "models" / "broken", {"OVSPEC_CACHE": str(tmp_path)}
    entry.mkdir(parents=True)
    (entry / "ovspec.json").write_text(manifest, encoding="utf-8")
    assert run_command("cache", "list", env=env).stdout.startswith("broken ")
    assert run_command("cache", "remove", "broken", env=env).returncode == 0 and not entry.exists()


def test_text_cannot_drive_the_terminal():
    assert harmless("a\x1b[2J\x07\tb\n") == "a\\x1b[2J\\x07\tb\n"


@pytest.mark.parametrize(
    "arguments",
    [["generat\x1b[2J"], ["genrate"], ["generate", "--temprature\x1b]0;x\x07"], ["generate", "a", "\x1b[2J"]],
)
def test_a_usage_error_is_plain_and_suggests_once(arguments):
    done = run_command(*arguments)
    assert done.returncode == 2 and "Error:" in done.stderr and "--help" in done.stderr
    assert not {"\x1b", "\x07"} & set(done.stderr) and done.stderr.count("Did you mean") <= 1
    assert arguments != ["genrate"] or "Did you mean 'generate'" in done.stderr


@pytest.mark.parametrize(
    ("document", "prompts"),
    [
        ([{"prompt": "a"}, {"turns": ["b", "c"]}], ["a", "b"]),
        (["a", "b"], ["a", "b"]),
        ({"prompt": "a"}, ["a"]),
        ([{"role": "user", "content": "a"}], [[{"role": "user", "content": "a"}]]),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_a_prompt_file_may_be_one_json_document(tmp_path, document, prompts, indent):
    (tmp_path / "p.json").write_text(json.dumps(document, indent=indent), encoding="utf-8-sig")
    assert [entry.prompt for entry in read_prompts(tmp_path / "p.json")] == prompts


def test_a_text_prompt_stays_whole_whatever_it_looks_like(tmp_path):
    """With work that grew as the square of the blank lines, this would take hours."""
    for text in ("[1, 2, 3]", "[INST] Hi", "a" + "\n" * 1_000_000 + "b"):
        (tmp_path / "p.txt").write_text(text, encoding="utf-8")
        assert [entry.prompt for entry in read_prompts(tmp_path / "p.txt")] == [text]


@pytest.mark.parametrize(
    ("command", "size"), [("generate", 50_000_000), ("generate", 4_000_000), ("detect", 4_000_000)]
)
def test_a_huge_input_is_refused_from_its_size(tiny, command, size):
    done = run_command(
        command,
        "-m",
        tiny,
        "--watermark-key",
        1,
        *["--temperature", 1] * (command == "generate"),
        stdin="ab " * (size // 3),
    )
    assert done.returncode == 2 and ("characters" in done.stderr or "16 MB" in done.stderr)


def test_a_prompt_is_encoded_once(tiny, monkeypatch):
    texts, encode = [], JsonCodec.encode
    monkeypatch.setattr(
        JsonCodec, "encode", lambda codec, text, **more: texts.append(text) or encode(codec, text, **more)
    )
    assert (
        CliRunner().invoke(app, ["generate", "-m", str(tiny), "-n", "1", "--system", "Be brief.", "Hello"]).exit_code
        == 0
    )
    assert len(texts) == 1
