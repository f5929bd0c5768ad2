"""Says what a slow stage is doing. The library logs it; a front end may show it its own way."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

log = logging.getLogger("ovspec")

Report = Callable[[float], None]  # takes the share that is done, from 0 to 1
Display = Callable[[str], AbstractContextManager[Report | None]]


@contextmanager
def _log_stage(description: str) -> Iterator[None]:
    log.info("%s", description)
    yield


_display: Display = _log_stage
_bar: ContextVar[Report | None] = ContextVar("bar", default=None)


@contextmanager
def stage(description: str) -> Iterator[Report]:
    """Yields `report`. A stage that gets no bar of its own moves that of the stage around it."""
    with _display(description) as bar:
        token = _bar.set(bar or _bar.get())
        try:
            yield report
        finally:
            _bar.reset(token)


def report(share: float) -> None:
    """Move the bar of the stage that is under way, if it has one."""
    if bar := _bar.get():
        bar(share)


def show_stages_with(display: Display) -> None:
    global _display
    _display = display
