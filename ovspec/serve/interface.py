"""What a dialect is: routes that read a request into a `Generation` or a `Retrieval`, and writers for the answers."""

import json
import secrets
from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovspec.embedding.processor import Job
from ovspec.pipelines.results import Chunk, Result
from ovspec.pipelines.sequence import Sequence
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields
from ovspec.serve.models import Catalog, ChatModel, Retriever
from ovspec.text.prompts import Prompt

Json = dict[str, Any]

PREFIXES = ("/v1", "/v3")  # OpenAI's, and OpenVINO Model Server's


@dataclass(frozen=True)
class Incoming:
    """A request that has passed the guards. Without a body, its query stands for one."""

    body: Json
    fields: Fields
    path_params: Mapping[str, str]
    scope: str  # whatever is kept of a request serves only those with the same
    catalog: Catalog

    def chat_model(self) -> ChatModel:
        return self.catalog.find(self.body.get("model"), ChatModel)


class Writer(ABC):
    """Writes a request's answers, each of which has an index. It gets `whole`, or else `start`, `delta` and `end`."""

    sequences: abc.Sequence[Sequence] = ()  # set once the model is loaded. `keep_alive` and `failure` may come before

    @property
    def results(self) -> list[Result]:
        return [sequence.result for sequence in self.sequences if sequence.result]

    @abstractmethod
    def whole(self, chunks: abc.Sequence[list[Chunk]]) -> Json: ...

    def start(self) -> bytes:
        return b""

    @abstractmethod
    def delta(self, index: int, chunks: list[Chunk]) -> bytes: ...

    @abstractmethod
    def end(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"  # a comment, which clients skip


@dataclass(frozen=True)
class Generation:
    """The one request for answers, whichever dialect it came in."""

    model: ChatModel
    prompts: list[Prompt]
    options: Json  # decoding options. With a `max_new_tokens` of 0, the prompts are only read
    writer: Writer
    stream: bool
    choices: int = 1  # for each prompt
    most_tokens: int | None = None  # as `max_new_tokens`, but a cache with less room lowers it and refuses nothing
    scores_prompts: bool = False
    is_enough: Callable[[str], bool] | None = None  # gets each token's text, and may end the answer there
    user: str | None = None  # narrows the scope


@dataclass(frozen=True)
class Retrieval:
    """The one request for vectors or scores."""

    model: Retriever
    job: Job
    write: Callable[[np.ndarray], object]  # from those to the response's body


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    read: Callable[[Incoming], Generation | Retrieval | Json]  # runs in a thread, and needs no model to be loaded
    prefixes: tuple[str, ...] = PREFIXES


@dataclass(frozen=True)
class Dialect:
    routes: list[Route]
    error_body: Callable[[ApiError], Json]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def encode_json(body: object) -> bytes:
    """In ASCII, since a body may repeat text that is not valid Unicode. With no blanks, as llama.vim expects."""
    return json.dumps(body, separators=(",", ":")).encode("ascii")


def server_sent(body: object, name: str | None = None) -> bytes:
    head = f"event: {name}\n" if name else ""
    return head.encode("ascii") + b"data: " + encode_json(body) + b"\n\n"
