"""Chunks to the Responses API's items and events. A whole response is what its events would have built."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ovspec.pipelines.results import Chunk, Result
from ovspec.serve.errors import ApiError
from ovspec.serve.events import server_sent

Event = dict[str, Any]

_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
# A response repeats these fields of its request, or else their defaults.
_REPEATED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class _Item:
    """One item of the output, while its text or its arguments grow."""

    def __init__(self, kind: str, index: int, **fields: Any) -> None:
        self.kind = kind
        self._id = f"{_ID_PREFIXES[kind]}_{secrets.token_hex(12)}"
        self._index = index
        self._fields = fields
        self._text = ""
        self._status = "in_progress"

    def to_json(self) -> dict[str, Any]:
        item = {"id": self._id, "type": self.kind, "status": self._status} | self._fields
        if self.kind == "function_call":
            return item | {"arguments": self._text}
        return item | {"content": [self._part()] if self._text else []}

    def open(self) -> Iterator[Event]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.to_json()}
        if self.kind != "function_call":
            yield self._event("content_part.added", part=self._part())

    def add(self, text: str) -> Event:
        self._text += text
        return self._event(f"{_PART_TYPES.get(self.kind, 'function_call_arguments')}.delta", delta=text)

    def close(self, status: str) -> Iterator[Event]:
        self._status = status
        if self.kind == "function_call":
            yield self._event("function_call_arguments.done", arguments=self._text, name=self._fields["name"])
        else:
            yield self._event(f"{_PART_TYPES[self.kind]}.done", text=self._text)
            yield self._event("content_part.done", part=self._part())
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.to_json()}

    def _part(self) -> dict[str, Any]:
        part: dict[str, Any] = {"type": _PART_TYPES[self.kind], "text": self._text}
        return part | {"annotations": [], "logprobs": []} if self.kind == "message" else part

    def _event(self, kind: str, **fields: Any) -> Event:
        event = {"type": f"response.{kind}", "item_id": self._id, "output_index": self._index} | fields
        if self.kind != "function_call":
            event["content_index"] = 0
        return event | {"logprobs": []} if kind.startswith("output_text") else event


class ResponseWriter:
    def __init__(self, model: str, body: dict[str, Any]) -> None:
        self._envelope = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
        } | {name: default if body.get(name) is None else body[name] for name, default in _REPEATED.items()}
        self._items: list[_Item] = []
        self._numbers = itertools.count()
        self._reasoning_tokens = 0

    def whole(self, chunks: Sequence[Sequence[Chunk]], results: Sequence[Result]) -> dict[str, Any]:
        events = [*self._events(chunks[0]), *self._last_events(results[0])]
        return events[-1]["response"]

    def start(self) -> bytes:
        response = self._response("in_progress")
        return self._encode({"type": f"response.{name}", "response": response} for name in ("created", "in_progress"))

    def delta(self, index: int, chunks: Sequence[Chunk]) -> bytes:
        return self._encode(self._events(chunks))

    def end(self, results: Sequence[Result]) -> bytes:
        return self._encode(self._last_events(results[0]))

    def failure(self, error: ApiError) -> bytes:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        reason = {"code": code, "message": str(error)}
        return self._encode([{"type": "response.failed", "response": self._response("failed", error=reason)}])

    def _encode(self, events: Iterable[Event]) -> bytes:
        encoded = (server_sent(event | {"sequence_number": next(self._numbers)}, event["type"]) for event in events)
        return b"".join(encoded)

    def _events(self, chunks: Sequence[Chunk]) -> Iterator[Event]:
        for chunk in chunks:
            self._reasoning_tokens += bool(chunk.reasoning)
            yield from self._add_text("reasoning", chunk.reasoning, summary=[])
            yield from self._add_text("message", chunk.content, role="assistant")
            for call in chunk.tool_calls:
                if call.name:
                    yield from self._begin("function_call", call_id=call.id, name=call.name)
                if call.arguments:
                    yield self._items[-1].add(call.arguments)

    def _add_text(self, kind: str, text: str, **fields: Any) -> Iterator[Event]:
        if not text:
            return
        if not self._items or self._items[-1].kind != kind:
            yield from self._begin(kind, **fields)
        yield self._items[-1].add(text)

    def _begin(self, kind: str, **fields: Any) -> Iterator[Event]:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(_Item(kind, len(self._items), **fields))
        yield from self._items[-1].open()

    def _last_events(self, result: Result) -> Iterator[Event]:
        status = "incomplete" if result.finish_reason == "length" else "completed"
        if not self._items:
            yield from self._begin("message", role="assistant")
        yield from self._items[-1].close(status)
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.stats.cached_prompt_tokens, "cache_write_tokens": 0},
            "output_tokens": len(result.token_ids),
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": result.prompt_tokens + len(result.token_ids),
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        yield {
            "type": f"response.{status}",
            "response": self._response(status, usage=usage, incomplete_details=details),
        }

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        output = [item.to_json() for item in self._items]
        return self._envelope | {"status": status, "output": output, "error": None, "incomplete_details": None} | fields
