"""The ASGI app: every dialect's routes, and the server's own."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ovspec.serve.dialects import anthropic, llama_cpp, openai, responses
from ovspec.serve.errors import ApiError
from ovspec.serve.interface import Dialect, Route, encode_json
from ovspec.serve.models import Catalog
from ovspec.serve.request_log import RequestLog
from ovspec.serve.service import Service, Settings

DIALECTS = (openai.dialect, responses.dialect, anthropic.dialect, llama_cpp.dialect)

_READING_THREADS = 8  # a large grammar or a long prompt takes one for seconds, and others must get past


@dataclass(frozen=True)
class _Endpoint:
    service: Service
    dialect: Dialect
    route: Route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.service.handle(self.dialect, self.route, scope, receive, send)


def create_app(catalog: Catalog, settings: Settings) -> FastAPI:
    service = Service(catalog, settings)

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_READING_THREADS, "ovspec request"))
        service.worker.start()
        yield
        await asyncio.to_thread(service.worker.stop)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=list(settings.cors_origins), allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(RequestLog)

    dialects = [make() for make in DIALECTS]
    by_path: dict[str, Dialect] = {}
    for dialect in dialects:
        for route in dialect.routes:
            for path in (prefix + route.path for prefix in route.prefixes):
                by_path[path] = dialect
                app.add_route(path, _Endpoint(service, dialect, route), methods=[route.method])  # type: ignore[arg-type]

    async def refuse(request: Request, error: Exception) -> Response:
        """For the routes below, and for a path or method that no dialect has."""
        refusal = ApiError(error.status_code, error.detail) if isinstance(error, HTTPException) else ApiError.of(error)
        dialect = next((by_path[path] for path in by_path if request.scope["path"].startswith(path)), dialects[0])
        return Response(encode_json(dialect.error_body(refusal)), refusal.status, media_type="application/json")

    app.add_exception_handler(ApiError, refuse)
    app.add_exception_handler(HTTPException, refuse)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not service.worker.is_alive:
            raise ApiError(503, "The engine has stopped.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        service.admit(request)
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app
