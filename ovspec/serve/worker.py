"""The one thread that runs the models, so that inference never blocks the event loop.

Each model uses every core. Two at once would stall each other's threads, so busy models take turns, a pass at a time.
"""

import asyncio
import logging
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ovspec.errors import OvspecError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.results import Chunk
from ovspec.pipelines.sequence import Sequence
from ovspec.serve.metrics import Metrics

log = logging.getLogger("ovspec")

Event = tuple[int, list[Chunk] | OvspecError]  # an answer's index, and its news

_RETRIES = 2


@dataclass(frozen=True)
class _Listener:
    index: int
    events: "asyncio.Queue[Event]"
    streams: bool


class _Lane(ABC):
    """One model's work."""

    seconds = 0.0  # that it has had. The lane with the fewest goes next

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def step(self) -> None: ...


class _Answers(_Lane):
    def __init__(self, engine: EngineCore, metrics: Metrics, loop: asyncio.AbstractEventLoop) -> None:
        self._engine = engine
        self._metrics = metrics
        self._loop = loop
        self._listeners: dict[Sequence, _Listener] = {}

    def __len__(self) -> int:
        return len(self._listeners)

    def add(self, sequence: Sequence, listener: _Listener) -> None:
        self._listeners[self._engine.submit(sequence)] = listener

    def cancel(self, sequences: list[Sequence]) -> None:
        for sequence in self._listeners.keys() & sequences:
            self._engine.cancel(sequence)
        self._deliver()

    def step(self) -> None:
        for attempt in range(_RETRIES + 1):
            try:
                self._engine.step()
                break
            except Exception as error:  # the server must outlive whatever one step does
                log.warning("A step failed: %s", error)
                if attempt == _RETRIES:
                    self._engine.fail_batch(error)
        self._deliver()

    def _deliver(self) -> None:
        news: list[tuple[asyncio.Queue[Event], Event]] = []
        for sequence, listener in list(self._listeners.items()):
            if sequence.error:
                news.append((listener.events, (listener.index, sequence.error)))
            elif sequence.chunks and (listener.streams or sequence.finish_reason):
                news.append((listener.events, (listener.index, sequence.take_chunks())))
            if sequence.finish_reason:
                self._metrics.record(sequence.result)
                del self._listeners[sequence]

        def post() -> None:
            for events, event in news:
                events.put_nowait(event)

        if news:
            self._loop.call_soon_threadsafe(post)


@dataclass
class _Task:
    steps: Iterator[Any]
    future: "Future[Any]"  # pending until the last step, so that it can be cancelled between any two
    last: Any = None


class _Tasks(_Lane):
    """They take turns, so that a query need not wait until a long list of documents is done."""

    def __init__(self) -> None:
        self.waiting: deque[_Task] = deque()

    def __len__(self) -> int:
        return len(self.waiting)

    def step(self) -> None:
        task = self.waiting.popleft()
        if task.future.cancelled():
            return
        try:
            task.last = next(task.steps)
            self.waiting.append(task)
        except StopIteration:
            if task.future.set_running_or_notify_cancel():
                task.future.set_result(task.last)
        except Exception as error:
            if task.future.set_running_or_notify_cancel():
                task.future.set_exception(error)


class Worker:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._lanes: dict[Hashable, Any] = {}  # those that have work
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="ovspec engine", daemon=True)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def num_pending(self) -> int:
        return sum(map(len, list(self._lanes.values())))

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def submit(self, engine: EngineCore, sequences: list[Sequence], streams: bool) -> "asyncio.Queue[Event]":
        events: asyncio.Queue[Event] = asyncio.Queue()

        def add() -> None:
            lane = self._lane(engine, lambda: _Answers(engine, self._metrics, self._loop))
            for index, sequence in enumerate(sequences):
                lane.add(sequence, _Listener(index, events, streams))

        self._inbox.put(add)
        return events

    def cancel(self, engine: EngineCore, sequences: list[Sequence]) -> None:
        def drop() -> None:
            if engine in self._lanes:
                self._lanes[engine].cancel(sequences)

        self._inbox.put(drop)

    async def run(self, steps: Iterator[Any], lane: Hashable = None) -> Any:
        """Takes its steps between other lanes' passes, and returns the last. Cancelling it drops the steps to come."""
        task = _Task(steps, Future())
        self._inbox.put(lambda: self._lane(lane, _Tasks).waiting.append(task))
        return await asyncio.wrap_future(task.future)

    def _lane(self, key: Hashable, new: Callable[[], _Lane]) -> Any:
        if key not in self._lanes:
            lane = new()
            lane.seconds = min((other.seconds for other in self._lanes.values()), default=0.0)  # idling earns nothing
            self._lanes[key] = lane
        return self._lanes[key]

    def _run(self) -> None:
        while True:
            self._lanes = {key: lane for key, lane in self._lanes.items() if len(lane)}
            if self._lanes and self._inbox.empty():
                self._step()
            elif command := self._inbox.get():
                command()
                del command  # it may hold the last reference to a model, which must not outlast the next wait
            else:
                return

    def _step(self) -> None:
        lane = min(self._lanes.values(), key=lambda lane: lane.seconds)
        started = time.perf_counter()
        lane.step()
        lane.seconds += time.perf_counter() - started
