"""What happens to a request before it reaches the engine: the guards, the queue, and reading it."""

import hmac
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool

from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.sequence import Sequence
from ovspec.serve import tokenizing
from ovspec.serve.body import parse_body, read_body
from ovspec.serve.completion import Completion, json_response
from ovspec.serve.decoding import Abilities
from ovspec.serve.errors import ApiError
from ovspec.serve.events import Writer
from ovspec.serve.fields import Fields
from ovspec.serve.openai.answers import Choice, ChoicesWriter, echo_of
from ovspec.serve.openai.protocol import CompletionRequest
from ovspec.serve.openai.responses import ResponseWriter
from ovspec.serve.request_log import IgnoredFields
from ovspec.serve.watermarking import marked
from ovspec.serve.worker import Worker

Parser = Callable[[Fields, Abilities], CompletionRequest]

_USER_FIELDS = ("user", "safety_identifier", "prompt_cache_key")  # OpenAI has split the first into the other two


@dataclass(frozen=True)
class Settings:
    model_name: str
    api_keys: Collection[str] = field(default=(), repr=False)  # with none, the server is open
    watermark_key: int | None = field(default=None, repr=False)
    sampling: str = "model"
    cors_origins: Collection[str] = ()
    max_queue: int = 256
    tool_format: str = "auto"


class Service:
    def __init__(self, engine: EngineCore, settings: Settings) -> None:
        self.worker = Worker(engine)
        self._engine = engine
        self._settings = settings
        template = engine.tokenizer.template
        self._abilities = Abilities(template.switches if template else (), takes_drafts=engine.max_drafts > 0)
        self._ignored = IgnoredFields()
        self._pending = 0

    async def admit(self, request: Request) -> None:
        settings = self._settings
        origin = request.headers.get("origin")
        # CORS only hides the reply. Without this, any web page could still make this machine generate.
        if origin and not {origin, "*"} & set(settings.cors_origins):
            raise ApiError(403, "Requests from web pages are off. Start the server with --cors-origin to allow one.")
        request.state.api_key = self._api_key_of(request)

    def _api_key_of(self, request: Request) -> str | None:
        """None on an open server, where a client's key proves nothing."""
        if not self._settings.api_keys:
            return None
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        for key in self._settings.api_keys:
            if hmac.compare_digest(given.encode("latin-1"), key.encode("utf-8")) and scheme.lower() == "bearer":
                return key
        raise ApiError(401, "The API key is wrong or missing.", code="invalid_api_key")

    async def complete(self, request: Request, parse: Parser) -> Response:
        data = await read_body(request)
        self._check_queue(1)
        parsed, sequences, writer = await run_in_threadpool(self._prepare, data, parse, request.state.api_key)
        self._check_queue(len(sequences))
        self._pending += len(sequences)

        def release() -> None:
            self._pending -= len(sequences)

        return Completion(sequences, writer, self.worker, release, streams=parsed.stream)

    async def tokenize(self, request: Request) -> Response:
        tool_format = self._settings.tool_format
        return await self._reply(
            request, lambda fields: tokenizing.tokenize(fields, self._engine, self._abilities, tool_format)
        )

    async def detokenize(self, request: Request) -> Response:
        return await self._reply(request, lambda fields: tokenizing.detokenize(fields, self._engine))

    async def _reply(self, request: Request, work: Callable[[Fields], dict[str, Any]]) -> Response:
        fields = Fields(await run_in_threadpool(parse_body, await read_body(request)))
        body = await run_in_threadpool(work, fields)
        self._ignored.note(fields.finish())
        return json_response(body)

    def _check_queue(self, count: int) -> None:
        if self._pending + count > self._settings.max_queue:
            raise ApiError(429, f"The queue of {self._settings.max_queue} answers is full. Try again shortly.")

    def _prepare(
        self, data: bytes, parse: Parser, api_key: str | None
    ) -> tuple[CompletionRequest, list[Sequence], Writer]:
        body = parse_body(data)
        fields = Fields(body)
        cache_salt = _take_cache_salt(fields, api_key)
        parsed = parse(fields, self._abilities)
        self._ignored.note(fields.finish())
        sequences = self._sequences(parsed, cache_salt)
        if parsed.kind == "response":
            return parsed, sequences, ResponseWriter(self._settings.model_name, body)
        tokenizer = self._engine.tokenizer
        echoes = [echo_of(parsed, prompt, tokenizer) for prompt in parsed.prompts]
        choices = [
            Choice(index, tokenizer, sequence.options, sequence.tokens, echoes[index // parsed.choices])
            for index, sequence in enumerate(sequences)
        ]
        return parsed, sequences, ChoicesWriter(self._settings.model_name, parsed, choices)

    def _sequences(self, parsed: CompletionRequest, cache_salt: str) -> list[Sequence]:
        settings = self._settings
        processor = self._engine.processor
        our_options = {"sampling": settings.sampling, "tool_format": settings.tool_format, "cache_salt": cache_salt}
        options = processor.parse(parsed.options | our_options)
        if settings.watermark_key is not None:
            if parsed.choices > 1:
                raise ApiError(400, "This server watermarks, so every choice would be the same. Use n=1.", "n")
            options = marked(options, parsed.options, settings.watermark_key)
        return processor.prepare_choices(parsed.prompts, options, parsed.choices, self._engine.max_context)


def _take_cache_salt(fields: Fields, api_key: str | None) -> str:
    """Requests share caches only if they agree in the key and in all of these. So no salt reaches another key's."""
    salt = fields.take("cache_salt", kind=str)
    users = [fields.take(name) for name in _USER_FIELDS]
    return json.dumps([api_key, salt, *users], sort_keys=True)
