"""What turns an answer's chunks into a response's body, whole or as server-sent events."""

import json
from collections.abc import Sequence
from typing import Any, Protocol

from ovspec.pipelines.results import Chunk, Result
from ovspec.serve.errors import ApiError


class Writer(Protocol):
    """A request has one answer or several, each with an index. It gets `whole`, or else the other four."""

    def whole(self, chunks: Sequence[Sequence[Chunk]], results: Sequence[Result]) -> dict[str, Any]: ...

    def start(self) -> bytes: ...

    def delta(self, index: int, chunks: Sequence[Chunk]) -> bytes: ...

    def end(self, results: Sequence[Result]) -> bytes: ...

    def failure(self, error: ApiError) -> bytes: ...


def server_sent(body: object, name: str | None = None) -> bytes:
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(body)}\n\n".encode("ascii")
