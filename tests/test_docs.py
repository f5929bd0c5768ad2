"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from ovspec_cli.main import app
from serving import serving

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_python_examples_run(starter, capsys):
    exec("\n".join(blocks(ROOT / "README.md", "python") + blocks(ROOT / "docs" / "python.md", "python")), {})
    printed = capsys.readouterr().out
    assert "get_weather" in printed and "cancelled" in printed


def test_the_serving_examples_run(starter, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    code, names = "\n".join(blocks(ROOT / "docs" / "serving.md", "python")), {}
    with serving(starter, "--sampling", "greedy") as server:
        exec(code.replace(":8000", f":{server.port}").replace('"unused"', '"secret"'), names)
    assert names["asked"].tool_calls[0].function.name == "get_weather"
    assert names["reply"].usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_the_retrieval_examples_run():
    names = {}
    exec("\n".join(blocks(ROOT / "docs" / "retrieval.md", "python")), names)
    cat, kitten, tax = names["vectors"]
    assert cat @ kitten > 0.7 > 0.3 > cat @ tax and names["scores"][1] > 0 > names["scores"][0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_their_flags_and_links_their_targets(page):
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"^ovspec (.*)", "\n".join(blocks(page, "console")), re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        flags = {flag for parameter in commands[name].params for flag in parameter.opts + parameter.secondary_opts}
        assert {word for word in words if word.startswith("-")} <= flags, line
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / file if file else page).read_text(encoding="utf-8"), re.MULTILINE
        )
        assert anchor in ("", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings))
