"""Chunks to the Messages API's content blocks and events."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto

from ovspec.pipelines.results import Chunk
from ovspec.serve.errors import CONTEXT_LENGTH_EXCEEDED, ApiError
from ovspec.serve.interface import Json, Writer, new_id, server_sent

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
NO_THREADS = "thread_unsupported_request"  # on this code, the SDK's tool runner sends whole conversations
_SIGNATURE = "ovspec:"  # clients want one for each thought, and send it back. It proves nothing here


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # There is no code for this, so agents compact their history on these words.
    lead = "prompt is too long: " if error.code == CONTEXT_LENGTH_EXCEEDED else ""
    details = {"details": {"error_code": NO_THREADS}} if error.code == NO_THREADS else {}
    return {"type": "error", "error": {"type": kind, "message": lead + str(error)} | details, "request_id": None}


class Thoughts(Enum):
    SHOWN = auto()
    SEALED = auto()  # in the signature alone, so that the next turn's prompt still has them
    DROPPED = auto()  # for a client that did not ask for any, and takes the first block for the text


def _sealed(thought: str) -> str:
    return _SIGNATURE + base64.b64encode(thought.encode("utf-8")).decode("ascii")


def unsealed(signature: str) -> str:
    """Another server's signature holds no thought."""
    try:
        return (
            base64.b64decode(signature[len(_SIGNATURE) :]).decode("utf-8") if signature.startswith(_SIGNATURE) else ""
        )
    except ValueError:
        return ""


class MessageWriter(Writer):
    def __init__(self, model_name: str, thoughts: Thoughts, max_tokens: int | None) -> None:
        self._envelope = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model_name}
        self._thoughts = thoughts
        self._max_tokens = max_tokens
        self._blocks: list[Json] = []
        self._sealed_thought = ""
        self._num_thinking_tokens = 0

    def whole(self, chunks: Sequence[list[Chunk]]) -> Json:
        """What the events would have built. A call that the limit cut off is left out."""
        for _ in (*self._events(chunks[0]), *self._last_events()):
            pass
        arguments = {call.id: call.arguments for call in self.results[0].tool_calls}
        content = [
            block | {"input": arguments[block["id"]]} if block["type"] == "tool_use" else block
            for block in self._blocks
            if block["type"] != "tool_use" or block["id"] in arguments
        ]
        return self._envelope | {"content": content, "usage": self._usage()} | self._ending()

    def start(self) -> bytes:
        """How much of the prompt was cached is known only later. The usage at the end replaces this one."""
        usage = _usage(self.sequences[0].prompt_length, 0, 0)
        message: Json = self._envelope | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _encode([{"type": "message_start", "message": message}])

    def delta(self, index: int, chunks: list[Chunk]) -> bytes:
        return _encode(self._events(chunks))

    def end(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return _encode([*self._last_events(), ending, {"type": "message_stop"}])

    def failure(self, error: ApiError) -> bytes:
        return _encode([error_body(error)])

    def keep_alive(self) -> bytes:
        return _encode([{"type": "ping"}]) if self.sequences else super().keep_alive()

    def _events(self, chunks: list[Chunk]) -> Iterator[Json]:
        for chunk in chunks:
            self._num_thinking_tokens += bool(chunk.reasoning)
            if chunk.reasoning and self._thoughts is not Thoughts.DROPPED:
                yield from self._continue({"type": "thinking", "thinking": "", "signature": ""})
                if self._thoughts is Thoughts.SHOWN:
                    yield self._add("thinking", chunk.reasoning)
                else:
                    self._sealed_thought += chunk.reasoning
            if chunk.content:
                yield from self._continue({"type": "text", "text": ""})
                yield self._add("text", chunk.content)
            for call in chunk.tool_calls:
                if call.name:
                    yield from self._begin({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
                if call.arguments:
                    yield self._event("delta", delta={"type": "input_json_delta", "partial_json": call.arguments})

    def _last_events(self) -> Iterator[Json]:
        if not self._blocks:
            yield from self._begin({"type": "text", "text": ""})
        yield from self._close()

    def _continue(self, block: Json) -> Iterator[Json]:
        if not self._blocks or self._blocks[-1]["type"] != block["type"]:
            yield from self._begin(block)

    def _begin(self, block: Json) -> Iterator[Json]:
        if self._blocks:
            yield from self._close()
        self._blocks.append(dict(block))
        yield self._event("start", content_block=block)

    def _close(self) -> Iterator[Json]:
        if self._blocks[-1]["type"] == "thinking":
            yield self._add("signature", _sealed(self._sealed_thought))
            self._sealed_thought = ""
        yield self._event("stop")

    def _add(self, key: str, text: str) -> Json:
        self._blocks[-1][key] += text
        return self._event("delta", delta={"type": f"{key}_delta", key: text})

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}

    def _ending(self) -> Json:
        (result,) = self.results
        reason = "stop_sequence" if result.stop_string else "end_turn"
        if result.finish_reason == "tool_calls":
            reason = "tool_use"
        elif result.finish_reason == "length":
            is_as_asked = self.sequences[0].is_prefill_only or len(result.token_ids) == self._max_tokens
            reason = "max_tokens" if is_as_asked else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": result.stop_string if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        (result,) = self.results
        usage = _usage(result.prompt_tokens, result.stats.cached_prompt_tokens, len(result.token_ids))
        return usage | {"output_tokens_details": {"thinking_tokens": self._num_thinking_tokens}}


def _usage(num_prompt: int, num_cached: int, num_output: int) -> Json:
    """The three counts of input add up to the prompt."""
    return {
        "input_tokens": num_prompt - num_cached,
        "cache_read_input_tokens": num_cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": num_output,
    }


def _encode(events: Iterable[Json]) -> bytes:
    return b"".join(server_sent(event, event["type"]) for event in events)
