"""An answer that its caller pulls chunk by chunk, with `for` or `async for`."""

import asyncio
import weakref

from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.results import Chunk
from ovspec.pipelines.sequence import Sequence


class Stream:
    """The model runs only while a chunk is awaited. A stream that is dropped frees its cache."""

    def __init__(self, engine: EngineCore, sequence: Sequence) -> None:
        self._engine: EngineCore | None = engine  # None once it has ended, so that it keeps no model alive
        self._sequence = sequence
        self._on_drop = weakref.finalize(self, engine.abandon, sequence)
        sequence.caller = weakref.ref(self)

    def cancel(self) -> None:
        """Any thread may call it, and it never waits. The last chunk then has the answer so far, as `cancelled`."""
        if engine := self._engine:
            engine.abandon(self._sequence)

    def close(self) -> None:
        """Cancel it, and hand out no more chunks."""
        self.cancel()
        self._engine = None
        self._on_drop.detach()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> "Stream":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Chunk:
        if (engine := self._engine) is None:
            raise StopIteration
        try:
            engine.pull(self._sequence, 1)
            chunk = self._sequence.chunks.popleft()
        except BaseException:
            self.close()
            raise
        if chunk.finish_reason:
            self.close()
        return chunk

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Chunk:
        try:
            chunk = await asyncio.to_thread(next, self, None)
        except asyncio.CancelledError:
            self.close()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return chunk
