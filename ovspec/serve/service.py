"""The life of a request in any dialect: it is guarded, read, queued and answered, or cancelled if its client leaves."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from ovspec.errors import OvspecError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.results import Chunk
from ovspec.pipelines.sequence import Sequence
from ovspec.sampling.options import DecodingOptions
from ovspec.serve import guards, request_log
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields, ignored
from ovspec.serve.interface import Dialect, Generation, Incoming, Json, Retrieval, Route, Writer, encode_json
from ovspec.serve.metrics import Metrics
from ovspec.serve.models import Catalog, ChatModel, ServedModel
from ovspec.serve.reply import Reply
from ovspec.serve.residency import Residency
from ovspec.serve.watermarking import marked
from ovspec.serve.worker import Event, Worker

log = logging.getLogger("ovspec")

MAX_PROMPT_LOGPROBS = 1_000_000  # in one request, rivals included. Each takes a few hundred bytes


@dataclass(frozen=True)
class Settings:
    api_keys: Collection[str] = field(default=(), repr=False)  # with none, the server is open
    watermark_key: int | None = field(default=None, repr=False)
    cors_origins: Collection[str] = ()
    max_queue: int = 256
    max_models: int | None = None  # in memory at once


@dataclass(frozen=True)
class _Checked:
    """A generation that has passed every check that needs no weights."""

    generation: Generation
    prompts: list[Any]  # encoded
    options: DecodingOptions
    is_prefill_only: bool


class Service:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        # After its client has left, an answer is the worker's until that has cancelled it.
        self.metrics: Metrics = Metrics(catalog, lambda: max(self._num_pending, self.worker.num_pending))
        self.worker: Worker = Worker(self.metrics)
        self._catalog = catalog
        self._settings = settings
        self._residency = Residency(self.worker, self.metrics, settings.max_models)
        self._notes = request_log.Notes()
        self._num_pending = 0
        takes_images = any(isinstance(model, ChatModel) and model.may_see for model in catalog.models)
        self._body_limit = guards.MAX_BYTES_WITH_IMAGES if takes_images else guards.MAX_BODY_BYTES

    def admit(self, request: Request) -> str | None:
        """Returns the request's API key."""
        guards.check_origin(request, self._settings.cors_origins)
        return guards.api_key_of(request, self._settings.api_keys)

    async def handle(self, dialect: Dialect, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        reply = Reply(send, dialect)
        try:
            api_key = self.admit(request)
            data = await guards.read_body(request, self._body_limit)
            answering = asyncio.create_task(self._answer(route, request, data, api_key, reply))
            await _until_the_client_leaves(answering, receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, ApiError | OvspecError | MemoryError):
                log.exception("A request failed. Please report this.")
            await reply.fail(ApiError.of(error))
        finally:
            scope[request_log.OUTCOME] = reply.outcome

    async def _answer(self, route: Route, request: Request, data: bytes, api_key: str | None, reply: Reply) -> None:
        if route.method == "POST":
            self._check_queue(1)
        work = await asyncio.to_thread(self._read, route, request, data, api_key)
        if isinstance(work, _Checked):
            await self._generate(work, reply)
        elif isinstance(work, Retrieval):
            await self._retrieve(work, reply)
        else:
            await reply.json(await asyncio.to_thread(encode_json, work))

    def _read(self, route: Route, request: Request, data: bytes, api_key: str | None) -> _Checked | Retrieval | Json:
        body = guards.parse_body(data) if route.method == "POST" else dict(request.query_params)
        fields = Fields(body)
        scope = guards.take_scope(fields, api_key)
        work = route.read(Incoming(body, fields, request.path_params, scope, self._catalog))
        self._notes.log_once(fields.finish())
        return self._check(work, scope) if isinstance(work, Generation) else work

    def _check(self, generation: Generation, scope: str) -> _Checked:
        settings = self._settings
        asked = generation.options | {"cache_salt": scope + (generation.user or "")}
        is_prefill_only = asked.get("max_new_tokens") == 0
        options = generation.model.parse(asked | {"max_new_tokens": 1} if is_prefill_only else asked)
        if settings.watermark_key is not None and not is_prefill_only:
            if generation.choices > 1:
                raise ApiError(400, "This server watermarks, so every choice would be the same. Use n=1.", "n")
            options = marked(options, asked, settings.watermark_key)
        if len(generation.prompts) * generation.choices > settings.max_queue:  # so a 429 would never end
            raise ApiError(400, f"A request may ask for at most {settings.max_queue} answers (--max-queue).", "prompt")
        prompts = [generation.model.encode(prompt, options) for prompt in generation.prompts]
        if generation.scores_prompts:
            count = sum(map(len, prompts)) * generation.choices * (1 + (options.logprobs or 0))
            if count > MAX_PROMPT_LOGPROBS:
                message = f"These prompts have {count} logprobs, and the limit is {MAX_PROMPT_LOGPROBS}."
                raise ApiError(400, f"{message} Send fewer at a time, or lower logprobs.", "logprobs")
        return _Checked(generation, prompts, options, is_prefill_only)

    def _check_queue(self, count: int) -> None:
        if self._num_pending + count > self._settings.max_queue:
            raise ApiError(429, f"The queue of {self._settings.max_queue} answers is full. Try again shortly.")

    @asynccontextmanager
    async def _turn(self, model: ServedModel, count: int, reply: Reply) -> AsyncIterator[None]:
        """Holds `count` places in the queue, and the model in memory."""
        self._check_queue(count)
        self._num_pending += count
        try:
            async with self._residency.use(model) as loaded:
                await reply.wait_for(loaded)
                yield
        finally:
            self._num_pending -= count

    async def _generate(self, checked: _Checked, reply: Reply) -> None:
        generation = checked.generation
        writer = generation.writer
        if generation.stream:
            reply.stream_with(writer)
        async with self._turn(generation.model, len(checked.prompts) * generation.choices, reply):
            engine = generation.model.engine
            assert engine is not None
            writer.sequences = sequences = await asyncio.to_thread(self._sequences, engine, checked)
            events = self.worker.submit(engine, sequences, generation.stream)
            try:
                await (_stream if generation.stream else _whole)(writer, events, reply)
            finally:
                reply.outcome = request_log.outcome(generation.model.name, sequences)
                self.worker.cancel(engine, sequences)

    async def _retrieve(self, retrieval: Retrieval, reply: Reply) -> None:
        model = retrieval.model
        job = retrieval.job
        async with self._turn(model, 1, reply):
            assert model.runner is not None
            result = await self.worker.run(model.runner.steps(job), lane=model)
        self.metrics.record_retrieval(job.num_tokens)
        reply.outcome = f": {len(result)} texts, {job.num_tokens} tokens in ({model.name})"
        await reply.json(await asyncio.to_thread(lambda: encode_json(retrieval.write(result))))

    def _sequences(self, engine: EngineCore, checked: _Checked) -> list[Sequence]:
        generation = checked.generation
        options = checked.options
        if options.prediction and not engine.max_drafts:
            self._notes.log_once([ignored("prediction")])
            options = options.replace(prediction=None)
        length = generation.most_tokens or engine.max_context
        sequences = engine.processor.prepare_choices(checked.prompts, options, generation.choices, length)
        for sequence in sequences:
            sequence.is_prefill_only = checked.is_prefill_only
            sequence.wants_prompt_logprobs = generation.scores_prompts
            sequence.is_enough = generation.is_enough
        return sequences


async def _whole(writer: Writer, events: "asyncio.Queue[Event]", reply: Reply) -> None:
    chunks: dict[int, list[Chunk]] = {}
    while len(chunks) < len(writer.sequences):
        index, news = await events.get()
        if isinstance(news, OvspecError):
            raise news
        chunks[index] = news
    in_order = [chunks[index] for index in sorted(chunks)]
    await reply.json(await asyncio.to_thread(lambda: encode_json(writer.whole(in_order))))


async def _stream(writer: Writer, events: "asyncio.Queue[Event]", reply: Reply) -> None:
    await reply.events(writer.start())
    num_unfinished = len(writer.sequences)
    while num_unfinished:
        index, news = await reply.wait_for(events.get())
        if isinstance(news, OvspecError):
            raise news
        num_unfinished -= bool(news[-1].finish_reason)
        if writer.sequences[index].wants_prompt_logprobs:  # writing those would hold up every other stream
            await reply.events(await asyncio.to_thread(writer.delta, index, news))
        else:
            await reply.events(writer.delta(index, news))
    await reply.events(writer.end(), is_last=True)


async def _until_the_client_leaves(answering: "asyncio.Task[None]", receive: Receive) -> None:
    """However this ends, the answer has given back all that it held."""

    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            continue
        answering.cancel()

    watching = asyncio.create_task(cancel_on_disconnect())
    try:
        await asyncio.wait([answering])
    finally:
        watching.cancel()
        answering.cancel()
    if not answering.cancelled():
        answering.result()
