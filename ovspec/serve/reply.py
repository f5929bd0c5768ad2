"""The response to one request: JSON, or server-sent events that are kept alive."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Message, Send

from ovspec.serve.errors import ApiError
from ovspec.serve.interface import Dialect, Writer, encode_json

KEEP_ALIVE_SECONDS = 3.0  # below the 5 s for which httpx waits by default
STALLED_SECONDS = 60.0  # as nginx's send_timeout

_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}

_Result = TypeVar("_Result")


class Reply:
    def __init__(self, send: Send, dialect: Dialect) -> None:
        self.outcome = ""  # a summary for the log
        self._send = send
        self._dialect = dialect
        self._writer: Writer | None = None
        self._has_started = False
        self._last_sent = time.monotonic()

    async def json(self, body: bytes, status: int = 200) -> None:
        headers = {"content-type": "application/json", "content-length": str(len(body))}
        if status == 429:
            headers["retry-after"] = "1"
        await self._start(status, headers)
        await self._send({"type": "http.response.body", "body": body})

    def stream_with(self, writer: Writer) -> None:
        """The headers wait for the first event, so that a refusal until then has its own status."""
        self._writer = writer
        self._last_sent = time.monotonic()

    async def events(self, data: bytes, *, is_last: bool = False) -> None:
        if not self._has_started:
            await self._start(200, _STREAM_HEADERS)
        if data or is_last:
            self._last_sent = time.monotonic()
            await self._send_in_time({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def wait_for(self, work: Awaitable[_Result]) -> _Result:
        """During a load, a long prefill or a wait in the queue, clients and proxies must see that a stream is alive."""
        if self._writer is None:
            return await work
        waiting = asyncio.ensure_future(work)
        try:
            while not waiting.done():
                silence = time.monotonic() - self._last_sent
                if silence >= KEEP_ALIVE_SECONDS:
                    await self.events(self._writer.keep_alive())
                else:
                    await asyncio.wait([waiting], timeout=KEEP_ALIVE_SECONDS - silence)
            return waiting.result()
        finally:
            waiting.cancel()

    async def fail(self, error: ApiError) -> None:
        if self._writer and self._has_started:
            with suppress(ClientDisconnect):
                await self.events(self._writer.failure(error), is_last=True)
        else:
            await self.json(encode_json(self._dialect.error_body(error)), error.status)

    async def _send_in_time(self, message: Message) -> None:
        """A client that stops reading would keep its model in memory, and so hold up every load that needs the room."""
        sending = asyncio.ensure_future(self._send(message))
        try:
            await asyncio.wait([sending], timeout=STALLED_SECONDS)
            if not sending.done():
                raise ClientDisconnect
            sending.result()
        finally:
            sending.cancel()

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self._has_started = True
        encoded = [(name.encode("ascii"), value.encode("ascii")) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
