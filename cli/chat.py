"""`ovspec chat`."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ovspec.errors import InputError, OvspecError

from . import terminal
from .options import DECODING, MODEL_ARGUMENT, RUN, Keywords, decoding_keywords, run_keywords, with_options

if TYPE_CHECKING:
    from .preflight import Preflight

_HELP = "/reset starts again, /system TEXT sets the system message, /exit leaves. Ctrl-C ends an answer."
_ANSWER_ROOM = 512


class Conversation:
    def __init__(self, system: str | None) -> None:
        self.system = system
        self.turns: list[dict[str, str]] = []

    def messages(self, words: str, dropped: int = 0) -> list[dict[str, str]]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.turns[2 * dropped :], {"role": "user", "content": words}]

    def make_room(self, words: str, preflight: "Preflight", answer_room: int) -> int:
        """Drop the oldest exchanges until an answer fits, and return how many went."""
        preflight.check(self.messages(words, len(self.turns)))  # too long on its own: refuse it, and lose nothing
        limit, dropped = preflight.max_context - min(answer_room, preflight.max_context // 4), 0
        while 2 * dropped < len(self.turns) and len(preflight.encode(self.messages(words, dropped))) > limit:
            dropped += 1
        del self.turns[: 2 * dropped]
        return dropped

    def command(self, line: str) -> str:
        name, _, argument = line.partition(" ")
        if name == "/reset":
            self.turns = []
            return "The conversation starts again."
        if name == "/system":
            self.system = argument.strip() or None
            return "The system message is set." if self.system else "The system message is removed."
        return _HELP if name in ("/help", "/?") else f"There is no command {name}. {_HELP}"


@with_options(without=["raw"], run=RUN, decoding=DECODING)
def chat(
    run: Keywords,
    decoding: Keywords,
    named: MODEL_ARGUMENT = None,
    show_drafts: Annotated[bool, Option("--show-drafts", help="Colour the tokens that came from drafts.")] = False,
) -> None:
    """Chat in the terminal."""
    from ovspec.api import open_engine

    from .answering import follow, summary
    from .preflight import Preflight

    (model, run), decoding = run_keywords(run, named), {"sampling": "model"} | decoding_keywords(decoding)
    conversation = Conversation(decoding.pop("system", None))
    preflight = Preflight(model, run, decoding)
    preflight.encode(conversation.messages("Hello"))  # a model with no chat template is refused here
    engine = open_engine(model, run, one_user=True)
    terminal.note(_HELP + (" Green text came from accepted drafts." if show_drafts else ""), "dim")
    for line in _lines():
        if line in ("/exit", "/quit"):
            return
        if line.startswith("/") and line.split()[0][1:].replace("?", "x").isalpha():
            terminal.note(conversation.command(line), "dim")
            continue
        try:
            if dropped := conversation.make_room(line, preflight, decoding.get("max_new_tokens", _ANSWER_ROOM)):
                terminal.note(
                    f"The context is full, so the oldest turns were dropped ({2 * dropped} messages).", "yellow"
                )
            options = engine.processor.parse(decoding)
            sequence = engine.processor.prepare(conversation.messages(line), options, engine.max_context)
            result = follow(engine, engine.submit(sequence), colours_drafts=show_drafts)
        except KeyboardInterrupt:
            continue
        except OvspecError as error:
            terminal.note(f"Error: {error}", "red")
            if not isinstance(error, InputError):
                raise SystemExit(1) from None
            continue
        conversation.turns += [{"role": "user", "content": line}, {"role": "assistant", "content": result.text}]
        terminal.note(summary([result], engine), "dim")


def _lines() -> Iterator[str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from filter(None, (line.decode("utf-8-sig", "replace").strip() for line in sys.stdin.buffer))
        return
    from prompt_toolkit import PromptSession

    session: PromptSession[str] = PromptSession()
    while True:
        try:
            if line := session.prompt(">>> ").strip():
                yield line
        except KeyboardInterrupt:
            terminal.note("To leave, type /exit or press Ctrl-D.", "dim")
        except EOFError:
            return
