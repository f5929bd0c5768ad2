"""Lets many threads use one engine, finalisers cancel requests, and Ctrl-C come at any moment.

An interrupt can land between any two lines of a change, so no change tries to undo itself. One
that did not reach its end leaves the engine marked as torn, and it is repaired before any other.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from ovspec.errors import InputError, OvspecError

_Result = TypeVar("_Result")


class StepLock:
    """Whoever holds it may change the engine. Its own thread cannot take it again, as from inside a step."""

    def __init__(self, repair: Callable[[], None]) -> None:
        """`repair` is a method of the engine, which must work from any state. It does not keep the engine alive."""
        self._lock = threading.RLock()
        self._repair = weakref.WeakMethod(repair)
        self._is_torn = False
        self._deferred: deque[Callable[[], None]] = deque()

    @property
    def is_held(self) -> bool:
        """By this thread. The lock itself is asked, since a flag could not be set in the same instant."""
        return self._lock._is_owned()  # type: ignore[attr-defined]  # noqa: SLF001

    def run(self, change: Callable[[], _Result]) -> _Result:
        """Make a change. One that raises an `OvspecError` does so on purpose, and must leave the engine whole."""
        if self.is_held:
            raise InputError("The engine cannot be changed from inside its own step, as from a logit processor.")
        try:
            try:
                self._lock.acquire()
                self._settle()
                return self._make(change)
            finally:
                self._leave()
        finally:
            self._leave()  # again, in case the interrupt came while it was leaving
            self._settle_if_free()

    def defer(self, change: Callable[[], None]) -> None:
        """Make a change now if the lock is free, and otherwise when it is next released. This never waits.

        If it is interrupted it is made again, so making it twice must do no harm.
        """
        self._deferred.append(change)
        self._settle_if_free()

    def _settle_if_free(self) -> None:
        """Otherwise the thread that holds the lock will, on its way out."""
        is_free = not self.is_held
        while is_free and (self._deferred or self._is_torn):
            try:
                is_free = self._lock.acquire(blocking=False)
                self._leave()
            finally:
                self._leave()

    def _make(self, change: Callable[[], _Result]) -> _Result:
        self._is_torn = True
        try:
            result = change()
        except OvspecError:
            self._is_torn = False
            raise
        self._is_torn = False
        return result

    def _settle(self) -> None:
        if self._is_torn and (repair := self._repair()):
            repair()
        self._is_torn = False
        while self._deferred:
            try:
                self._make(self._deferred[0])
            except Exception:  # a failure, unlike an interrupt, would only happen again
                self._deferred.popleft()
                raise
            self._deferred.popleft()

    def _leave(self) -> None:
        if not self.is_held:
            return
        try:
            self._settle()
        finally:
            self._lock.release()
