"""The thread that steps the engine, so that inference never blocks the event loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ovspec.errors import InferenceError, OvspecError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.request import Job, Request
from ovspec.pipelines.results import Chunk
from ovspec.serve.metrics import Metrics

log = logging.getLogger("ovspec")

Event = tuple[int, list[Chunk] | OvspecError]  # a choice's index, and its news

_RETRIES = 2


@dataclass(frozen=True)
class _Listener:
    request: Request
    index: int
    events: "asyncio.Queue[Event]"
    streams: bool


class Worker:
    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        self._listeners: dict[Job, _Listener] = {}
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

    def submit(self, jobs: Sequence[Job], streams: bool) -> "asyncio.Queue[Event]":
        events: asyncio.Queue[Event] = asyncio.Queue()

        def add() -> None:
            for index, job in enumerate(jobs):
                self._listeners[job] = _Listener(self._engine._submit(job), index, events, streams)

        self._inbox.put(add)
        return events

    def cancel(self, jobs: Sequence[Job]) -> None:
        def drop() -> None:
            for job in self._listeners.keys() & jobs:
                self._listeners[job].request.cancel()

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
                    scheduler = self._engine._scheduler
                    for job in list(scheduler.running or scheduler.waiting):
                        job.fail(InferenceError(str(error)))
                        scheduler.remove(job)

    def _deliver(self) -> None:
        news: list[tuple[asyncio.Queue[Event], Event]] = []
        for job, listener in list(self._listeners.items()):
            if job.error:
                news.append((listener.events, (listener.index, job.error)))
            elif job.chunks and (listener.streams or job.finish_reason):
                news.append((listener.events, (listener.index, listener.request.take_chunks())))
            if job.finish_reason:
                self.metrics.record(job.result)
                del self._listeners[job]

        def post() -> None:
            for events, event in news:
                events.put_nowait(event)

        if news:
            self._loop.call_soon_threadsafe(post)
