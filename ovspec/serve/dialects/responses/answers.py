"""Chunks to the Responses API's items and events. A whole response is what its events would have built."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from ovspec.chat.tools.definitions import ToolCallDelta
from ovspec.pipelines.results import Chunk
from ovspec.serve.dialects.responses.tools import INPUT, Callee
from ovspec.serve.errors import ApiError
from ovspec.serve.interface import Json, Writer, new_id, server_sent

# A response repeats these fields of its request, or else their defaults.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}


class _Item:
    """One item of the output, while its text grows."""

    type: str
    id_prefix: str

    def __init__(self, index: int, **fields: Any) -> None:
        self._id = new_id(self.id_prefix)
        self._index = index
        self._fields = fields
        self._text = ""
        self._status = "in_progress"

    def to_json(self) -> Json:
        return {"id": self._id, "type": self.type, "status": self._status} | self._fields | self._content()

    def open(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.to_json()}

    def add(self, text: str) -> Iterator[Json]:
        self._text += text
        yield from ()

    def close(self, status: str) -> Iterator[Json]:
        self._status = status
        yield from self._done()
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.to_json()}

    def _content(self) -> Json:
        raise NotImplementedError

    def _done(self) -> Iterator[Json]:
        yield from ()

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "item_id": self._id, "output_index": self._index} | fields


class _Text(_Item):
    part_type: str

    def open(self) -> Iterator[Json]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part=self._part())

    def add(self, text: str) -> Iterator[Json]:
        self._text += text
        yield self._text_event("delta", delta=text)

    def _done(self) -> Iterator[Json]:
        yield self._text_event("done", text=self._text)
        yield self._event("content_part.done", content_index=0, part=self._part())

    def _content(self) -> Json:
        return {"content": [self._part()] if self._text else []}

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text}

    def _text_event(self, kind: str, **fields: Any) -> Json:
        return self._event(f"{self.part_type}.{kind}", content_index=0, **fields)


class _Reasoning(_Text):
    type = "reasoning"
    id_prefix = "rs_"
    part_type = "reasoning_text"

    def _content(self) -> Json:
        return super()._content() | {"summary": []}


class _Message(_Text):
    type = "message"
    id_prefix = "msg_"
    part_type = "output_text"

    def _content(self) -> Json:
        return super()._content() | {"role": "assistant"}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": []}

    def _text_event(self, kind: str, **fields: Any) -> Json:
        return super()._text_event(kind, logprobs=[], **fields)


class _FunctionCall(_Item):
    type = "function_call"
    id_prefix = "fc_"

    def add(self, text: str) -> Iterator[Json]:
        self._text += text
        yield self._event("function_call_arguments.delta", delta=text)

    def _done(self) -> Iterator[Json]:
        yield self._event("function_call_arguments.done", arguments=self._text, name=self._fields["name"])

    def _content(self) -> Json:
        return {"arguments": self._text}


class _CustomToolCall(_Item):
    """The model writes arguments as for any function, and the client gets the one string in them."""

    type = "custom_tool_call"
    id_prefix = "ctc_"
    _input = ""

    def add(self, text: str) -> Iterator[Json]:
        self._text += text
        new = _arguments_so_far(self._text).get(INPUT, "")[len(self._input) :]
        if new:
            self._input += new
            yield self._event("custom_tool_call_input.delta", delta=new)

    def _done(self) -> Iterator[Json]:
        yield self._event("custom_tool_call_input.done", input=self._input)

    def _content(self) -> Json:
        return {"input": self._input}


class _ToolSearchCall(_Item):
    type = "tool_search_call"
    id_prefix = "tsc_"

    def _content(self) -> Json:
        return {"execution": "client", "arguments": _arguments_so_far(self._text)}


_CALL_ITEMS = {kind.type: kind for kind in (_FunctionCall, _CustomToolCall, _ToolSearchCall)}


def _arguments_so_far(text: str) -> Json:
    try:
        return from_json(text, allow_partial="trailing-strings")
    except ValueError:  # nothing has come yet
        return {}


class ResponseWriter(Writer):
    def __init__(
        self, model_name: str, body: Json, callees: Mapping[str, Callee], keep: Callable[[Json], None] | None
    ) -> None:
        """`keep` gets the finished response before the client does."""
        self._envelope = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._envelope["model"] = model_name
        self._envelope |= {
            name: default if body.get(name) is None else body[name] for name, default in _REPEATED.items()
        }
        self._callees = callees
        self._keep = keep
        self._items: list[_Item] = []
        self._numbers = itertools.count()
        self._reasoning_tokens = 0

    def whole(self, chunks: Sequence[list[Chunk]]) -> Json:
        *_, last = itertools.chain(self._events(chunks[0]), self._last_events())
        return last["response"]

    def start(self) -> bytes:
        return self._encode([self._progress("created"), self._progress("in_progress")])

    def delta(self, index: int, chunks: list[Chunk]) -> bytes:
        return self._encode(self._events(chunks))

    def end(self) -> bytes:
        return self._encode(self._last_events())

    def failure(self, error: ApiError) -> bytes:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        reason = {"code": code, "message": str(error)}
        return self._encode([{"type": "response.failed", "response": self._response("failed", error=reason)}])

    def keep_alive(self) -> bytes:
        """An event too, since a client that times its wait for events never sees a comment."""
        is_prefilling = self.sequences and not self._items
        return super().keep_alive() + self._encode([self._progress("in_progress")] if is_prefilling else [])

    def _encode(self, events: Iterable[Json]) -> bytes:
        encoded = (server_sent(event | {"sequence_number": next(self._numbers)}, event["type"]) for event in events)
        return b"".join(encoded)

    def _events(self, chunks: list[Chunk]) -> Iterator[Json]:
        for chunk in chunks:
            self._reasoning_tokens += bool(chunk.reasoning)
            yield from self._add_text(_Reasoning, chunk.reasoning)
            yield from self._add_text(_Message, chunk.content)
            for call in chunk.tool_calls:
                yield from self._add_call(call)

    def _add_text(self, kind: type[_Text], text: str) -> Iterator[Json]:
        if not text:
            return
        if not (self._items and isinstance(self._items[-1], kind)):
            yield from self._begin(kind)
        yield from self._items[-1].add(text)

    def _add_call(self, call: ToolCallDelta) -> Iterator[Json]:
        if call.name:
            callee = self._callees[call.name]
            namespace = {"namespace": callee.namespace} if callee.namespace else {}
            yield from self._begin(_CALL_ITEMS[callee.item_type], call_id=call.id, name=callee.name, **namespace)
        if call.arguments:
            yield from self._items[-1].add(call.arguments)

    def _begin(self, kind: type[_Item], **fields: Any) -> Iterator[Json]:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(kind(len(self._items), **fields))
        yield from self._items[-1].open()

    def _last_events(self) -> Iterator[Json]:
        (result,) = self.results
        status = "incomplete" if result.finish_reason == "length" else "completed"
        if not self._items:
            yield from self._begin(_Message)
        yield from self._items[-1].close(status)
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.stats.cached_prompt_tokens, "cache_write_tokens": 0},
            "output_tokens": len(result.token_ids),
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": result.prompt_tokens + len(result.token_ids),
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        response = self._response(status, usage=usage, incomplete_details=details)
        if self._keep:
            self._keep(response)
        yield {"type": f"response.{status}", "response": response}

    def _progress(self, kind: str) -> Json:
        return {"type": f"response.{kind}", "response": self._response("in_progress")}

    def _response(self, status: str, **fields: Any) -> Json:
        output = [item.to_json() for item in self._items]
        return self._envelope | {"status": status, "output": output, "error": None, "incomplete_details": None} | fields
