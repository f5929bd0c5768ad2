"""Which models are in memory. Each loads on first use, and the least recently used goes when memory is short."""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from ovspec.errors import ModelError, OvspecError, last_line
from ovspec.serve.errors import ApiError
from ovspec.serve.metrics import Metrics
from ovspec.serve.models import ServedModel
from ovspec.serve.worker import Worker
from ovspec.utils.memory import available_memory

log = logging.getLogger("ovspec")

# A model needs its weights, and room for its KV cache, buffers and threads.
_BYTES_PER_WEIGHT_BYTE = 1.5
_WORKING_BYTES = 500_000_000
_LOW_BYTES = 250_000_000  # with less free, as when a KV cache has grown, an idle model goes though none is to load


@dataclass(eq=False)
class _Stay:
    """One model's time in memory, from when it is first asked for."""

    model: ServedModel
    loading: "asyncio.Task[ApiError | None]" = field(init=False)
    num_users: int = 0  # those that wait for it included
    last_used: float = 0.0


class Residency:
    """Only the event loop calls it."""

    def __init__(self, worker: Worker, metrics: Metrics, max_models: int | None) -> None:
        self._worker = worker
        self._metrics = metrics
        self._max_models = max_models
        self._free_at_start = available_memory()
        self._open: dict[ServedModel, _Stay] = {}  # the stays that take new requests
        self._loaded: list[_Stay] = []
        self._lock = asyncio.Lock()  # one model loads at a time, in the order that they were asked for
        self._released = asyncio.Event()
        # malloc keeps a heap for each thread. So only on the same thread does a model reuse what the last one freed.
        self._loader = ThreadPoolExecutor(1, "ovspec loader")

    @asynccontextmanager
    async def use(self, model: ServedModel) -> AsyncIterator[Awaitable[None]]:
        """Yields what to await until the model is loaded. It then stays until the block ends."""
        stay = self._open.get(model)
        if stay is None:
            stay = self._open[model] = _Stay(model)
            stay.loading = asyncio.create_task(self._load(stay))
        stay.num_users += 1
        ready = asyncio.create_task(self._ready(stay))
        try:
            yield ready
        finally:
            ready.cancel()
            stay.num_users -= 1
            stay.last_used = time.monotonic()
            self._released.set()

    async def _ready(self, stay: _Stay) -> None:
        if error := await asyncio.shield(stay.loading):  # a client that leaves must not stop the load for others
            raise error
        if not self._lock.locked() and self._is_crowded():
            await asyncio.shield(self._evict_one_if_idle())

    async def _load(self, stay: _Stay) -> ApiError | None:
        model = stay.model
        async with self._lock:
            while stay.num_users and self._loaded and not self._has_room_for(model):
                await self._evict(self._least_needed())
            error = await self._try_to_load(model) if stay.num_users else None
            # The estimate may have been too low, and a GPU's or NPU's memory is not in it.
            if error and self._loaded and not isinstance(error, ModelError):  # no room would mend a damaged model
                while self._loaded:
                    await self._evict(self._least_needed())
                error = await self._try_to_load(model)
            if model.is_loaded:
                self._loaded.append(stay)
            else:
                del self._open[model]  # the next request tries again
            return ApiError(500, f"{model.name} could not be loaded: {error}") if error else None

    async def _try_to_load(self, model: ServedModel) -> OvspecError | None:
        if model.is_loaded:  # before the server started
            return None
        started = time.perf_counter()
        try:
            description = await asyncio.get_running_loop().run_in_executor(self._loader, model.load)
        except Exception as error:
            reason = str(error) if isinstance(error, OvspecError) else last_line(error)
            log.warning("Loading %s failed: %s", model.name, reason)
            # A new error, since this one's traceback holds whatever the load has taken.
            return (ModelError if isinstance(error, ModelError) else OvspecError)(reason)
        log.info("Loaded %s in %.1f s (%s)", model.name, time.perf_counter() - started, description)
        return None

    def _has_room_for(self, model: ServedModel) -> bool:
        if self._max_models and len(self._loaded) >= self._max_models:
            return False
        # Weights are mapped from files. Linux counts those as free, and would read them again at every pass.
        taken = sum(stay.model.weight_bytes for stay in self._loaded)
        free = min(available_memory(), self._free_at_start - taken)
        return model.weight_bytes * _BYTES_PER_WEIGHT_BYTE + _WORKING_BYTES <= free

    def _is_crowded(self) -> bool:
        return len(self._loaded) > 1 and available_memory() < _LOW_BYTES

    def _least_needed(self) -> _Stay:
        return min(self._loaded, key=lambda stay: (stay.num_users > 0, stay.last_used))

    async def _evict_one_if_idle(self) -> None:
        async with self._lock:
            # Requests that came together have all seen the shortage, which the first may have ended.
            if self._is_crowded() and not (stay := self._least_needed()).num_users:
                await self._evict(stay)

    async def _evict(self, stay: _Stay) -> None:
        """A busy model first finishes its answers. Its new requests wait their turn, or it might never be idle."""
        del self._open[stay.model]
        while stay.num_users:
            self._released.clear()
            await self._released.wait()
        self._loaded.remove(stay)
        await self._worker.run(_unloading(stay.model))
        self._metrics.record_eviction()
        log.info("Unloaded %s to make room", stay.model.name)


def _unloading(model: ServedModel) -> Iterator[None]:
    """One step for the worker."""
    model.unload()
    gc.collect()  # the next model needs the memory now
    yield
