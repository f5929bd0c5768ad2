"""Text goes to standard output, and everything else to standard error. Users' text stays text in both."""

import contextlib
import logging
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from ovspec.utils import progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

notes = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
output = Console(markup=False, highlight=False, emoji=False)


def harmless(text: str) -> str:
    """Without the control characters by which text could drive a terminal."""
    return _CONTROL.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


def write(text: str, style: str | None = None) -> None:
    if style and output.is_terminal:
        output.print(harmless(text), style=style, end="", soft_wrap=True)
    else:
        sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def note(text: str, style: str | None = None) -> None:
    notes.print(harmless(text), style=style)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        note(f"Warning: {record.getMessage()}" if is_warning else record.getMessage(), "yellow" if is_warning else None)


def set_up() -> None:
    for stream in (sys.stdout, sys.stderr):  # a pipe on Windows would otherwise get a legacy code page
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="replace")
    logger = logging.getLogger("ovspec")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
    if notes.is_terminal:
        notes.file = sys.stderr  # so that the spinner shows while a library's own output is diverted
    progress.show_stages_with(_stage)


_is_showing = False


@contextlib.contextmanager
def _stage(description: str) -> Iterator[progress.Report | None]:
    global _is_showing
    if _is_showing:  # a part of a larger stage
        yield None
        return
    _is_showing = True
    try:
        if notes.is_terminal:
            with _bar(
                SpinnerColumn("line"), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
            ) as bar:
                task = bar.add_task(harmless(description), total=None)
                # Just short of full, since rich would stop the clock there, and a stage may have more to do.
                yield lambda share: bar.update(task, total=1.001, completed=share)
        else:
            note(f"{description}...")
            yield None
    finally:
        _is_showing = False


def _bar(*columns: ProgressColumn) -> Progress:
    # Rarely redrawn, since a benchmark may be running on the same cores.
    return Progress(
        *columns, console=notes, transient=True, refresh_per_second=2, redirect_stdout=False, redirect_stderr=False
    )


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Yields a function that takes the share done and a line of text. A log file gets a line for every 5%."""
    bar = _bar(BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
    task, logged = bar.add_task("", total=1), -1

    def update(share: float, text: str) -> None:
        nonlocal logged
        if notes.is_terminal:
            bar.start()
            bar.update(task, completed=share, description=harmless(text))
        elif int(share * 20) > logged:
            logged = int(share * 20)
            note(f"{share:4.0%} {text}")

    try:
        yield update
    finally:
        if notes.is_terminal:
            bar.stop()


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[threading.Event]:
    """Ctrl-C sets the event, so that the step under way can finish. A second one interrupts at once."""
    pressed = threading.Event()

    def handle(*_: object) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)
