"""The thread that steps the engine, so that inference never blocks the event loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass

from ovspec.errors import OvspecError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.results import Chunk
from ovspec.pipelines.sequence import Sequence
from ovspec.serve.metrics import Metrics

log = logging.getLogger("ovspec")

Event = tuple[int, list[Chunk] | OvspecError]  # a choice's index, and its news

_RETRIES = 2


@dataclass(frozen=True)
class _Listener:
    index: int
    events: "asyncio.Queue[Event]"
    streams: bool


class Worker:
    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        self._listeners: dict[Sequence, _Listener] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="ovspec engine", daemon=True)
        self.metrics = Metrics(engine, lambda: len(self._listeners))

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def submit(self, sequences: list[Sequence], streams: bool) -> "asyncio.Queue[Event]":
        events: asyncio.Queue[Event] = asyncio.Queue()

        def add() -> None:
            for index, sequence in enumerate(sequences):
                self._listeners[self._engine.submit(sequence)] = _Listener(index, events, streams)

        self._inbox.put(add)
        return events

    def cancel(self, sequences: list[Sequence]) -> None:
        def drop() -> None:
            for sequence in self._listeners.keys() & sequences:
                self._engine.cancel(sequence)

        self._inbox.put(drop)

    def _run(self) -> None:
        while True:
            while not (self._inbox.empty() and self._listeners):
                if (command := self._inbox.get()) is None:
                    return
                command()
            self._step()
            self._deliver()

    def _step(self) -> None:
        for attempt in range(_RETRIES + 1):
            try:
                self._engine.step()
                return
            except Exception as error:  # the server must outlive whatever one step does
                log.warning("A step failed: %s", error)
                if attempt == _RETRIES:
                    self._engine.fail_batch(error)

    def _deliver(self) -> None:
        news: list[tuple[asyncio.Queue[Event], Event]] = []
        for sequence, listener in list(self._listeners.items()):
            if sequence.error:
                news.append((listener.events, (listener.index, sequence.error)))
            elif sequence.chunks and (listener.streams or sequence.finish_reason):
                news.append((listener.events, (listener.index, sequence.take_chunks())))
            if sequence.finish_reason:
                self.metrics.record(sequence.result)
                del self._listeners[sequence]

        def post() -> None:
            for events, event in news:
                events.put_nowait(event)

        if news:
            self._loop.call_soon_threadsafe(post)
