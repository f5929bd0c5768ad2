"""`ovspec chat`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ovspec.errors import ContextLengthError, InputError, OvspecError

from . import terminal
from .options import DECODING, MODEL_ARGUMENT, RUN, Keywords, decoding_keywords, run_keywords, with_options

if TYPE_CHECKING:
    from .preflight import Preflight

_HELP = (
    "/reset starts again, /system TEXT sets the system message, /image FILE adds a picture to the next message, "
    "/exit leaves. Ctrl-C ends an answer."
)
_ANSWER_ROOM = 512


class Conversation:
    def __init__(self, system: str | None) -> None:
        self.system = system
        self.turns: list[dict[str, Any]] = []
        self.images: list[dict[str, Any]] = []  # for the next message

    def question(self, words: str) -> dict[str, Any]:
        return {"role": "user", "content": [*self.images, {"type": "text", "text": words}] if self.images else words}

    def messages(self, words: str, dropped: int = 0) -> list[dict[str, Any]]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.turns[2 * dropped :], self.question(words)]

    def make_room(self, words: str, preflight: "Preflight", answer_room: int) -> int:
        """Drop the oldest exchanges until an answer fits, and return how many went."""
        preflight.check(self.messages(words, len(self.turns)))  # too long on its own: refuse it, and lose nothing
        limit, dropped = preflight.max_context - min(answer_room, preflight.max_context // 4), 0
        while 2 * dropped < len(self.turns) and not _fits(self.messages(words, dropped), preflight, limit):
            dropped += 1
        del self.turns[: 2 * dropped]
        return dropped

    def add_image(self, argument: str, preflight: "Preflight") -> str:
        from .answering import open_images

        if not argument:
            raise InputError("Name the picture's file, as in /image photo.jpg")
        file = Path(argument.strip("\"'"))  # a terminal quotes a file that is dropped on it, or escapes its spaces
        parts = [*self.images, *open_images([file if os.path.exists(file) else Path(str(file).replace("\\ ", " "))])]
        preflight.check([{"role": "user", "content": parts}])
        self.images = parts
        return "The picture goes with your next message."

    def command(self, line: str, preflight: "Preflight") -> str:
        name, _, argument = line.partition(" ")
        if name == "/image":
            return self.add_image(argument.strip(), preflight)
        if name == "/reset":
            self.turns = []
            self.images = []
            return "The conversation starts again."
        if name == "/system":
            self.system = argument.strip() or None
            return "The system message is set." if self.system else "The system message is removed."
        return _HELP if name in ("/help", "/?") else f"There is no command {name}. {_HELP}"


def _fits(messages: list[dict[str, Any]], preflight: "Preflight", limit: int) -> bool:
    try:
        return len(preflight.encode(messages)) <= limit
    except ContextLengthError:  # it has too many images
        return False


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
    preflight.follow(engine)
    terminal.note(_HELP + (" Green text came from accepted drafts." if show_drafts else ""), "dim")
    for line in _lines():
        if line in ("/exit", "/quit"):
            return
        try:
            if line.startswith("/") and line.split()[0][1:].replace("?", "x").isalpha():
                terminal.note(conversation.command(line, preflight), "dim")
                continue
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
        conversation.turns += [conversation.question(line), {"role": "assistant", "content": result.text}]
        conversation.images = []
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
