"""Lets many threads use one engine, and finalisers cancel requests at any moment."""

import threading
from collections import deque
from collections.abc import Callable

from ovspec.errors import InputError


class StepLock:
    """Whoever holds it may change the engine. Its own thread cannot take it again, as from inside a step."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_held = False
        self._deferred: deque[Callable[[], None]] = deque()

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._is_held:
            self._lock.release()
            raise InputError("The engine cannot be changed from inside its own step, as from a logit processor.")
        self._is_held = True

    def __exit__(self, *_: object) -> None:
        try:
            while self._deferred:
                self._deferred.popleft()()
        finally:
            self._is_held = False
            self._lock.release()

    def defer(self, change: Callable[[], None]) -> None:
        """Make a change now if the lock is free, and otherwise when it is next released. This never waits."""
        self._deferred.append(change)
        if self._lock.acquire(blocking=False):
            try:
                if not self._is_held:
                    with self:
                        pass
            finally:
                self._lock.release()
