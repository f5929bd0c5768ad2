"""Text that is piped in. A script's command may also inherit a pipe that nobody will ever write to."""

import select
import sys
import threading
import time

from ovspec.errors import InputError
from ovspec.utils.files import decode_text, format_size

from . import terminal

MAX_BYTES = 16_000_000
QUIET_SECONDS = 1.0  # of waiting, before a note says what for
PATIENCE_SECONDS = 10.0  # for the first byte, when the command has a prompt without it
_POLL_SECONDS = 0.02


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def arrives_soon() -> bool:
    """Whether standard input begins or ends while a user would still wait for it."""
    if _is_ready_within(QUIET_SECONDS):
        return True
    terminal.note(f"Waiting up to {PATIENCE_SECONDS:.0f} s for text on standard input. --no-stdin skips this.")
    if _is_ready_within(PATIENCE_SECONDS - QUIET_SECONDS):
        return True
    terminal.note("Warning: Nothing came on standard input, so it is left out. --stdin waits for it.", "yellow")
    return False


def read() -> str:
    """All of it, however long that takes."""
    if sys.stdin is None:
        raise InputError("Standard input is closed. Give the text as an argument or a file.")
    reminder = threading.Timer(QUIET_SECONDS, terminal.note, ["Waiting for standard input to end..."])
    if is_piped():
        reminder.start()
    try:
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    finally:
        reminder.cancel()
    if len(data) > MAX_BYTES:
        raise InputError(f"Standard input is over the limit of {format_size(MAX_BYTES)}. Shorten it.")
    return decode_text(data, "Standard input")


def _is_ready_within(seconds: float) -> bool:
    # Polled, and not read by a thread: on Windows, a read that is left waiting can block the loading of libraries.
    deadline = time.monotonic() + seconds
    while not _is_ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _is_ready() -> bool:
    """Whether a read would return at once."""
    try:
        if sys.platform == "win32":  # its `select` takes only sockets
            import _winapi
            import msvcrt

            return _winapi.PeekNamedPipe(msvcrt.get_osfhandle(sys.stdin.fileno()))[0] > 0
        return bool(select.select([sys.stdin], [], [], 0)[0])
    except OSError:  # a pipe that has ended, or no pipe at all
        return True
