"""`ovspec generate`."""

import json
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ovspec.errors import InputError, OvspecError
from ovspec.text.prompt_file import FilePrompt, read_prompts

from . import standard_input, terminal
from .options import DECODING, RUN, Keywords, decoding_keywords, run_keywords, with_options

if TYPE_CHECKING:
    from ovspec.pipelines.engine import EngineCore
    from ovspec.pipelines.results import Result
    from ovspec.pipelines.sequence import Sequence


@with_options(run=RUN, decoding=DECODING)
def generate(
    run: Keywords,
    decoding: Keywords,
    prompt: Annotated[str | None, Argument(help="The prompt. Text that is piped in goes before it.")] = None,
    prompt_file: Annotated[Path | None, Option(metavar="FILE", help="JSON Lines of prompts, or one as text.")] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A picture to go before the prompt. Repeat it for more.")
    ] = None,
    stdin: Annotated[
        bool | None,
        Option("--stdin/--no-stdin", help="Wait for standard input however long it takes, or leave it unread."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each prompt.")] = False,
    show_drafts: Annotated[bool, Option("--show-drafts", help="Colour the tokens that came from drafts.")] = False,
) -> None:
    """Answer a prompt, or a file of them."""
    prompts = _prompts(prompt, prompt_file, stdin)
    if show_drafts and (as_json or len(prompts) > 1):
        raise InputError(
            "--show-drafts colours a single answer as it streams. Drop it, or --json and the other prompts."
        )
    (model, run), decoding = run_keywords(run), decoding_keywords(decoding)

    from ovspec.api import open_engine

    from .answering import call_lines, follow, open_images, summary
    from .preflight import Preflight

    if image:
        parts = open_images(image)
        prompts = [replace(entry, prompt=_with_images(entry.prompt, parts)) for entry in prompts]
    load = cache(partial(open_engine, model, run, one_user=len(prompts) == 1, expects_images=bool(image)))
    preflight = Preflight(model, run, decoding)
    if image and not preflight.knows_images:
        preflight.follow(load())
    encoded: list[list[int] | OvspecError] = []
    for entry in prompts:
        try:
            encoded.append(preflight.check(entry.prompt, entry.options))
        except InputError as error:
            encoded.append(error)
    refusals = [found for found in encoded if isinstance(found, OvspecError)]
    if len(refusals) == len(prompts):
        raise Exit(max(_print_failure(entry, error, as_json) for entry, error in zip(prompts, refusals, strict=True)))
    if len(prompts) > 1:
        raise Exit(_answer_all(load(), prompts, encoded, decoding, as_json))
    engine = load()
    try:
        assert not isinstance(encoded[0], OvspecError)
        sequence = engine.add(encoded[0], **decoding | prompts[0].options)
        result = follow(engine, sequence, prints=not as_json, colours_drafts=show_drafts)
    except OvspecError as error:
        raise Exit(_print_failure(prompts[0], error, as_json)) from None
    terminal.write(f"{json.dumps(result.to_json())}\n" if as_json else call_lines(result))
    terminal.note(summary([result], engine), "dim")
    raise Exit(130 if result.finish_reason == "cancelled" else 0)


def _prompts(prompt: str | None, file: Path | None, reads_stdin: bool | None) -> list[FilePrompt]:
    if file and (prompt is not None or reads_stdin):
        raise InputError("Give a prompt or --prompt-file, not both.")
    if file:
        return read_prompts(file)
    if prompt == "-":
        prompt, reads_stdin = None, reads_stdin is not False
    if reads_stdin is None and standard_input.is_piped():
        reads_stdin = prompt is None or standard_input.arrives_soon()
    if prompt is None and not reads_stdin:
        raise InputError('There is no prompt. Try: ovspec generate "Why is the sky blue?"')
    piped = standard_input.read().removesuffix("\n") if reads_stdin else ""
    if prompt is None:
        return [FilePrompt(piped, "")]
    return [FilePrompt(f"{piped}\n\n{prompt}" if piped.strip() else prompt, "")]


def _with_images(prompt: str | list[dict[str, Any]], parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """They go at the start of the last user message."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
    if last is None:
        raise InputError("A prompt has no user message for --image to go in. Add one.")
    messages[last] = {"role": "user", "content": [*parts, {"type": "text", "text": messages[last]["content"]}]}
    return messages


def _answer_all(
    engine: "EngineCore",
    prompts: list[FilePrompt],
    encoded: list[list[int] | OvspecError],
    decoding: Keywords,
    as_json: bool,
) -> int:
    """Prints in the file's order, each answer as soon as those before it are out. Returns the exit status."""
    from .answering import call_lines, summary

    sequences: list[Sequence | OvspecError] = []
    for entry, tokens in zip(prompts, encoded, strict=True):
        try:
            options = decoding | entry.options
            sequences.append(tokens if isinstance(tokens, OvspecError) else engine.add(tokens, **options))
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
                    printed = json.dumps(result.to_json()) if as_json else f"{result.text}\n{call_lines(result)}"
                    terminal.write(f"{printed}\n")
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
