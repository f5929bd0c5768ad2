"""The response to one completion request. However it ends, its sequences are cancelled and its place is given back."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ovspec.errors import InputError, OvspecError
from ovspec.pipelines.sequence import Sequence
from ovspec.serve.answers import Choice, usage
from ovspec.serve.protocol import ApiError, CompletionRequest
from ovspec.serve.worker import Worker
from ovspec.text.tokenizer import Tokenizer

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Completion(Response):
    def __init__(
        self,
        parsed: CompletionRequest,
        sequences: list[Sequence],
        worker: Worker,
        tokenizer: Tokenizer,
        model: str,
        on_end: Callable[[], None],
    ) -> None:
        super().__init__()
        self._request, self._sequences, self._worker, self._on_end = parsed, sequences, worker, on_end
        logprobs = parsed.options["logprobs"] is not None
        self._choices = [
            Choice(i, parsed.is_chat, tokenizer, sequence.tokens, logprobs) for i, sequence in enumerate(sequences)
        ]
        kind = (
            "text_completion" if not parsed.is_chat else "chat.completion.chunk" if parsed.stream else "chat.completion"
        )
        identifier = f"{'chatcmpl' if parsed.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._envelope = {"id": identifier, "object": kind, "created": int(time.time()), "model": model}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._events = self._worker.submit(self._sequences, self._request.stream)
        answering = asyncio.ensure_future(
            self._stream(send) if self._request.stream else self._whole(scope, receive, send)
        )
        leaving = asyncio.ensure_future(_disconnect(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            self._worker.cancel(self._sequences)
            self._on_end()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        choices: dict[int, dict[str, Any]] = {}
        while len(choices) < len(self._sequences):
            index, news = await self._events.get()
            if isinstance(news, OvspecError):
                error = _api_error(news)
                return await JSONResponse(error.body, error.status)(scope, receive, send)
            choices[index] = self._choices[index].render(news, as_delta=False)
        body = self._envelope | {"choices": [choices[index] for index in sorted(choices)], "usage": self._usage()}
        return await JSONResponse(body)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        unfinished, last = len(self._sequences), b""
        while unfinished:
            index, news = await self._events.get()
            if isinstance(news, OvspecError):
                last = _event(_api_error(news).body)
                break
            unfinished -= bool(news[-1].finish_reason)
            delta = _event(self._envelope | {"choices": [self._choices[index].render(news, as_delta=True)]})
            await send({"type": "http.response.body", "body": delta, "more_body": True})
        if self._request.include_usage and not unfinished:
            last = _event(self._envelope | {"choices": [], "usage": self._usage()})
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    def _usage(self) -> dict[str, Any]:
        return usage([sequence.result for sequence in self._sequences if sequence.result], self._request.choices)


def _api_error(error: OvspecError) -> ApiError:
    return ApiError(400 if isinstance(error, InputError) else 500, str(error))


def _event(body: object) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode("ascii")


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue
