"""The response to one request for answers. However it ends, its sequences are cancelled and its place is given back."""

import asyncio
import json
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ovspec.errors import OvspecError
from ovspec.pipelines.results import Chunk, Result
from ovspec.pipelines.sequence import Sequence
from ovspec.serve import request_log
from ovspec.serve.errors import ApiError
from ovspec.serve.events import Writer
from ovspec.serve.worker import Event, Worker

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which clients skip
KEEP_ALIVE_SECONDS = 3.0  # below the 5 s for which httpx waits by default


class Completion(Response):
    def __init__(
        self, sequences: list[Sequence], writer: Writer, worker: Worker, on_end: Callable[[], None], *, streams: bool
    ) -> None:
        super().__init__()
        self._sequences = sequences
        self._writer = writer
        self._worker = worker
        self._on_end = on_end
        self._streams = streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._events = self._worker.submit(self._sequences, self._streams)
        answering = asyncio.ensure_future(self._stream(send) if self._streams else self._whole(scope, receive, send))
        leaving = asyncio.ensure_future(_disconnect(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            scope[request_log.OUTCOME] = self._outcome()
            self._worker.cancel(self._sequences)
            self._on_end()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunks: dict[int, list[Chunk]] = {}
        while len(chunks) < len(self._sequences):
            index, news = await self._events.get()
            if isinstance(news, OvspecError):
                error = ApiError.of(news)
                return await json_response(error.body, error.status)(scope, receive, send)
            chunks[index] = news
        body = self._writer.whole([chunks[index] for index in sorted(chunks)], self._results())
        return await json_response(body)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": self._writer.start(), "more_body": True})
        unfinished = len(self._sequences)
        while unfinished:
            index, news = await self._next_event(send)
            if isinstance(news, OvspecError):
                return await send({"type": "http.response.body", "body": self._writer.failure(ApiError.of(news))})
            unfinished -= bool(news[-1].finish_reason)
            await send({"type": "http.response.body", "body": self._writer.delta(index, news), "more_body": True})
        return await send({"type": "http.response.body", "body": self._writer.end(self._results())})

    async def _next_event(self, send: Send) -> Event:
        """During a long prefill or a wait in the queue, clients and proxies must see that the stream is alive."""
        waiting = asyncio.ensure_future(self._events.get())
        try:
            while True:
                await asyncio.wait([waiting], timeout=KEEP_ALIVE_SECONDS)
                if waiting.done():
                    return waiting.result()
                await send({"type": "http.response.body", "body": _KEEP_ALIVE, "more_body": True})
        finally:
            waiting.cancel()

    def _results(self) -> list[Result]:
        return [sequence.result for sequence in self._sequences if sequence.result]

    def _outcome(self) -> str:
        if len(results := self._results()) == len(self._sequences):
            return request_log.outcome(results)
        reason = "failed" if any(sequence.error for sequence in self._sequences) else "the client left"
        return f": {sum(sequence.num_generated for sequence in self._sequences)} tokens out, {reason}"


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a body may repeat text of the request's that is not valid Unicode."""
    return Response(json.dumps(body), status, headers, "application/json")


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue
