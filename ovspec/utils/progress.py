"""Says what a slow stage is doing. The library logs it; a front end may show it its own way."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

log = logging.getLogger("ovspec")

Display = Callable[[str], AbstractContextManager[object]]


@contextmanager
def _log_stage(description: str) -> Iterator[None]:
    log.info("%s", description)
    yield


_display: Display = _log_stage


def stage(description: str) -> AbstractContextManager[object]:
    return _display(description)


def show_stages_with(display: Display) -> None:
    global _display
    _display = display
