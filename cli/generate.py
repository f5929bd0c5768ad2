"""`ovspec generate`."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ovspec.errors import InputError, OvspecError
from ovspec.text.prompt_file import FilePrompt, read_prompts
from ovspec.utils.files import read_standard_input

from . import terminal
from .options import DECODING, RUN, Keywords, decoding_keywords, run_keywords, with_options

if TYPE_CHECKING:
    from ovspec.pipelines.engine import EngineCore
    from ovspec.pipelines.results import Result
    from ovspec.pipelines.sequence import Sequence


@with_options(run=RUN, decoding=DECODING)
def generate(
    run: Keywords,
    decoding: Keywords,
    prompt: Annotated[str | None, Argument(help="The prompt. It may also come on standard input.")] = None,
    prompt_file: Annotated[Path | None, Option(metavar="FILE", help="JSON Lines of prompts, or one as text.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each prompt.")] = False,
    show_drafts: Annotated[bool, Option("--show-drafts", help="Colour the tokens that came from drafts.")] = False,
) -> None:
    """Answer a prompt, or a file of them."""
    prompts = _prompts(prompt, prompt_file)
    if show_drafts and (as_json or len(prompts) > 1):
        raise InputError(
            "--show-drafts colours a single answer as it streams. Drop it, or --json and the other prompts."
        )
    (model, run), decoding = run_keywords(run), decoding_keywords(decoding)

    from ovspec.api import open_engine

    from .answering import follow, summary
    from .preflight import Preflight

    preflight = Preflight(model, run, decoding)
    encoded: list[list[int] | OvspecError] = []
    for entry in prompts:
        try:
            encoded.append(preflight.check(entry.prompt))
        except InputError as error:
            encoded.append(error)
    refusals = [found for found in encoded if isinstance(found, OvspecError)]
    if len(refusals) == len(prompts):
        raise Exit(max(_print_failure(entry, error, as_json) for entry, error in zip(prompts, refusals, strict=True)))
    if len(prompts) > 1:
        raise Exit(_answer_all(open_engine(model, run, one_user=False), prompts, encoded, decoding, as_json))
    engine = open_engine(model, run, one_user=True)
    try:
        assert not isinstance(encoded[0], OvspecError)
        sequence = engine.add(encoded[0], **decoding)
        result = follow(engine, sequence, prints=not as_json, colours_drafts=show_drafts)
    except OvspecError as error:
        raise Exit(_print_failure(prompts[0], error, as_json)) from None
    if as_json:
        print(json.dumps(result.to_json()))
    terminal.note(summary([result], engine), "dim")
    raise Exit(130 if result.finish_reason == "cancelled" else 0)


def _prompts(prompt: str | None, file: Path | None) -> list[FilePrompt]:
    if file and prompt is not None:
        raise InputError("Give a prompt or --prompt-file, not both.")
    if file:
        return read_prompts(file)
    if prompt is None and sys.stdin.isatty():
        raise InputError('There is no prompt. Try: ovspec generate "Why is the sky blue?"')
    if prompt is None or prompt == "-":
        prompt = read_standard_input().removesuffix("\n")
    return [FilePrompt(prompt, "")]


def _answer_all(
    engine: "EngineCore",
    prompts: list[FilePrompt],
    encoded: list[list[int] | OvspecError],
    decoding: Keywords,
    as_json: bool,
) -> int:
    """Prints in the file's order, each answer as soon as those before it are out. Returns the exit status."""
    from .answering import summary

    sequences: list[Sequence | OvspecError] = []
    for tokens in encoded:
        try:
            sequences.append(tokens if isinstance(tokens, OvspecError) else engine.add(tokens, **decoding))
        except InputError as error:
            sequences.append(error)
    results: list[Result] = []
    status, started = 0, time.perf_counter()
    with terminal.deferring_interrupts() as interrupted:
        for entry, sequence in zip(prompts, sequences, strict=True):
            if not isinstance(sequence, OvspecError):
                while not (sequence.finish_reason or interrupted.is_set()):
                    engine.step()
                engine.cancel(sequence)
                if sequence.error is None:
                    results.append(result := engine.result(sequence))
                    terminal.write(f"{json.dumps(result.to_json())}\n" if as_json else f"{result.text}\n\n")
                    continue
                sequence = sequence.error
            status = max(status, _print_failure(entry, sequence, as_json))
    terminal.note(summary(results, engine, time.perf_counter() - started), "dim")
    return 130 if interrupted.is_set() else status


def _print_failure(entry: FilePrompt, error: OvspecError, as_json: bool) -> int:
    message = f"{entry.origin}: {error}" if entry.origin else str(error)
    if as_json:
        terminal.write(json.dumps({"error": message}) + "\n")
    terminal.note(f"Error: {message}", "red")
    return 2 if isinstance(error, InputError) else 1
