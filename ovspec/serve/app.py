"""The routes, and the checks that come before a request reaches the engine."""

import hmac
import json
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ovspec.errors import InputError, OvspecError, last_line
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.sequence import Sequence
from ovspec.serve.completion import Completion
from ovspec.serve.protocol import MAX_BODY_BYTES, ApiError, CompletionRequest, parse_body
from ovspec.serve.watermarking import marked
from ovspec.serve.worker import Worker


@dataclass(frozen=True)
class Settings:
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    watermark_key: int | None = field(default=None, repr=False)
    sampling: str = "model"
    cors_origins: Collection[str] = ()
    max_queue: int = 256


class _Service:
    def __init__(self, engine: EngineCore, settings: Settings) -> None:
        self.worker = Worker(engine)
        self._engine, self._settings = engine, settings
        self._pending = 0

    async def admit(self, request: Request) -> None:
        settings, origin = self._settings, request.headers.get("origin")
        # CORS only hides the reply. Without this, any web page could still make this machine generate.
        if origin and not {origin, "*"} & set(settings.cors_origins):
            raise ApiError(403, "Requests from web pages are off. Start the server with --cors-origin to allow one.")
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        key = (settings.api_key or "").encode("utf-8")
        if key and not (hmac.compare_digest(given.encode("latin-1"), key) and scheme.lower() == "bearer"):
            raise ApiError(401, "The API key is wrong or missing.", code="invalid_api_key")

    async def complete(self, request: Request, *, is_chat: bool) -> Response:
        body = await _read_body(request)
        self._check_queue(1)
        parsed, sequences = await run_in_threadpool(self._prepare, body, is_chat)
        self._check_queue(len(sequences))
        self._pending += len(sequences)

        def release() -> None:
            self._pending -= len(sequences)

        return Completion(parsed, sequences, self.worker, self._engine.tokenizer, self._settings.model_name, release)

    def _check_queue(self, count: int) -> None:
        if self._pending + count > self._settings.max_queue:
            raise ApiError(429, f"The queue of {self._settings.max_queue} answers is full. Try again shortly.")

    def _prepare(self, body: bytes, is_chat: bool) -> tuple[CompletionRequest, list[Sequence]]:
        settings, engine, parsed = self._settings, self._engine, parse_body(body, is_chat=is_chat)
        options = engine.processor.parse(parsed.options | {"sampling": settings.sampling})
        if settings.watermark_key is not None:
            if parsed.choices > 1:
                raise ApiError(400, "This server watermarks, so every choice would be the same. Use n=1.", "n")
            options = marked(options, parsed.options, settings.watermark_key)
        seeds = [None if options.seed is None else (options.seed + i) % 2**64 for i in range(parsed.choices)]
        choices = [options.replace(seed=seed) for seed in seeds]
        prompts = [engine.processor.encode(prompt, options) for prompt in parsed.prompts]
        return parsed, [
            engine.processor.prepare(prompt, choice, engine.max_context) for prompt in prompts for choice in choices
        ]


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    too_large = ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _refuse(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    elif isinstance(error, InputError | ClientDisconnect):
        error = ApiError(400, str(error))
    refusal = error if isinstance(error, ApiError) else ApiError(500, f"The server failed: {last_line(error)}")
    headers = {"Retry-After": "1"} if refusal.status == 429 else None
    return Response(json.dumps(refusal.body), refusal.status, headers, "application/json")


def create_app(engine: EngineCore, settings: Settings) -> FastAPI:
    service = _Service(engine, settings)
    guarded = [Depends(service.admit)]
    card = {"id": settings.model_name, "object": "model", "created": int(time.time()), "owned_by": "ovspec"}

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        service.worker.start()
        yield
        await run_in_threadpool(service.worker.stop)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (ApiError, OvspecError, MemoryError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=list(settings.cors_origins), allow_methods=["*"], allow_headers=["*"]
        )

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not service.worker.is_alive:
            raise ApiError(503, "The engine has stopped.")
        return {"status": "ok"}

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        return Response(service.worker.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card | {"max_model_len": engine.max_context}]}

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def model(name: str) -> dict[str, Any]:
        if name != settings.model_name:
            raise ApiError(404, f"This server has one model, {settings.model_name}.", "model", "model_not_found")
        return card

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat(request: Request) -> Response:
        return await service.complete(request, is_chat=True)

    @app.post("/v1/completions", dependencies=guarded)
    async def completions(request: Request) -> Response:
        return await service.complete(request, is_chat=False)

    return app
