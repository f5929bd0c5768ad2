"""The routes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ovspec.errors import InputError, OvspecError, last_line
from ovspec.pipelines.engine import EngineCore
from ovspec.serve.completion import json_response
from ovspec.serve.errors import ApiError
from ovspec.serve.openai.protocol import parse_chat, parse_completion
from ovspec.serve.openai.responses_protocol import parse_response
from ovspec.serve.request_log import RequestLog
from ovspec.serve.service import Service, Settings

_PREFIXES = ("/v1", "/v3")  # OpenAI's, and OpenVINO Model Server's


async def _refuse(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    elif isinstance(error, InputError):
        error = ApiError.of(error)
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, str(error))
    refusal = error if isinstance(error, ApiError) else ApiError(500, f"The server failed: {last_line(error)}")
    return json_response(refusal.body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None)


def create_app(engine: EngineCore, settings: Settings) -> FastAPI:
    service = Service(engine, settings)
    guarded = [Depends(service.admit)]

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
    app.add_middleware(RequestLog)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not service.worker.is_alive:
            raise ApiError(503, "The engine has stopped.")
        return {"status": "ok"}

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        return Response(service.worker.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    for prefix in _PREFIXES:
        app.include_router(_openai_routes(service, settings.model_name, engine.max_context), prefix=prefix)
    for prefix in ("", *_PREFIXES):
        app.add_api_route(f"{prefix}/tokenize", service.tokenize, methods=["POST"], dependencies=guarded)
        app.add_api_route(f"{prefix}/detokenize", service.detokenize, methods=["POST"], dependencies=guarded)
    return app


def _openai_routes(service: Service, model_name: str, max_context: int) -> APIRouter:
    router = APIRouter(dependencies=[Depends(service.admit)])
    card = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "ovspec"}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card | {"max_model_len": max_context}]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != model_name:
            raise ApiError(404, f"This server has one model, {model_name}.", "model", "model_not_found")
        return card

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await service.complete(request, parse_chat)

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return await service.complete(request, parse_completion)

    @router.post("/responses")
    async def responses(request: Request) -> Response:
        return await service.complete(request, parse_response)

    return router
