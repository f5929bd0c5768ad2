"""Chunks to the choices of a chat completion or a completion, whole or as stream deltas."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from ovspec.chat.messages import parse_messages
from ovspec.pipelines.results import Chunk, Result
from ovspec.sampling.options import DecodingOptions
from ovspec.serve.errors import ApiError
from ovspec.serve.events import server_sent
from ovspec.serve.openai.logprobs import Share, Shares
from ovspec.serve.openai.protocol import CompletionRequest
from ovspec.text.tokenizer import Tokenizer

_DONE = b"data: [DONE]\n\n"


class Choice:
    """Each call renders the chunks that have come since the last."""

    def __init__(
        self, index: int, tokenizer: Tokenizer, options: DecodingOptions, prompt: Sequence[int], echo: str = ""
    ) -> None:
        self._index = index
        self._is_chat = not options.raw
        self._tokenizer = tokenizer
        self._shares = None if options.logprobs is None else Shares(tokenizer, options, prompt)
        self._echo = echo
        self._is_first = True

    def render(self, chunks: Sequence[Chunk], *, as_delta: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": self._index, "finish_reason": chunks[-1].finish_reason, "logprobs": None}
        text = "".join(chunk.content if self._is_chat else chunk.text for chunk in chunks)
        if self._shares:
            shares = self._shares.add(chunks, text)
            choice["logprobs"] = self._chat_logprobs(shares) if self._is_chat else self._completion_logprobs(shares)
        if self._is_first:
            text = self._echo + text
        if self._is_chat:
            choice["delta" if as_delta else "message"] = self._message(chunks, text, as_delta)
        else:
            choice["text"] = text
        self._is_first = False
        return choice

    def _message(self, chunks: Sequence[Chunk], content: str, as_delta: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if self._is_first else {}
        message["content"] = content
        if reasoning := "".join(chunk.reasoning for chunk in chunks):
            message["reasoning_content"] = reasoning
        calls = _call_deltas(chunks) if as_delta else _whole_calls(chunks[-1].result)
        if calls:
            message |= {"content": content or None, "tool_calls": calls}
        return message

    def _rivals(self, share: Share) -> list[dict[str, Any]]:
        rivals = []
        for token, logprob in share.picked.top:
            data = self._tokenizer.token_bytes(token)
            rivals.append({"token": data.decode("utf-8", "backslashreplace"), "logprob": logprob, "bytes": list(data)})
        return rivals

    def _chat_logprobs(self, shares: Sequence[Share]) -> dict[str, list[Any]]:
        entries = []
        for share in shares:
            own = {"token": share.text, "logprob": share.picked.logprob, "bytes": list(share.data)}
            entries.append(own | {"top_logprobs": self._rivals(share)})
        return {"content": entries}

    def _completion_logprobs(self, shares: Sequence[Share]) -> dict[str, list[Any]]:
        return {
            "tokens": [share.text for share in shares],
            "token_logprobs": [share.picked.logprob for share in shares],
            "top_logprobs": [{rival["token"]: rival["logprob"] for rival in self._rivals(share)} for share in shares],
            "text_offset": [share.offset for share in shares],
        }


def _whole_calls(result: Result | None) -> list[dict[str, Any]]:
    return [call.to_openai() for call in result.tool_calls] if result else []


def _call_deltas(chunks: Sequence[Chunk]) -> list[dict[str, Any]]:
    """One entry for each call, since clients merge deltas by their index."""
    calls: dict[int, dict[str, Any]] = {}
    for delta in (delta for chunk in chunks for delta in chunk.tool_calls):
        call = calls.setdefault(delta.index, {"index": delta.index, "function": {"arguments": ""}})
        if delta.name:
            call |= {"id": delta.id, "type": "function"}
            call["function"]["name"] = delta.name
        call["function"]["arguments"] += delta.arguments
    return list(calls.values())


def echo_of(request: CompletionRequest, prompt: Any, tokenizer: Tokenizer) -> str:
    """What goes before the answer: a completion's prompt, or as in vLLM, a last message that is the assistant's."""
    if not request.echo:
        return ""
    if request.kind == "completion":
        return prompt if isinstance(prompt, str) else tokenizer.decode(prompt, skip_special_tokens=False)
    (last,) = parse_messages(prompt[-1:])
    return last["content"] if last["role"] == "assistant" else ""


class ChoicesWriter:
    def __init__(self, model: str, request: CompletionRequest, choices: list[Choice]) -> None:
        self._request = request
        self._choices = choices
        prefix, kind = "cmpl", "text_completion"
        if request.kind == "chat":
            prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
        identifier = f"{prefix}-{secrets.token_hex(12)}"
        self._envelope = {"id": identifier, "object": kind, "created": int(time.time()), "model": model}

    def whole(self, chunks: Sequence[Sequence[Chunk]], results: Sequence[Result]) -> dict[str, Any]:
        choices = [choice.render(own, as_delta=False) for choice, own in zip(self._choices, chunks, strict=True)]
        return self._envelope | {"choices": choices, "usage": self._usage(results)}

    def start(self) -> bytes:
        return b""

    def delta(self, index: int, chunks: Sequence[Chunk]) -> bytes:
        return server_sent(self._envelope | {"choices": [self._choices[index].render(chunks, as_delta=True)]})

    def end(self, results: Sequence[Result]) -> bytes:
        if not self._request.include_usage:
            return _DONE
        return server_sent(self._envelope | {"choices": [], "usage": self._usage(results)}) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return server_sent(error.body) + _DONE

    def _usage(self, results: Sequence[Result]) -> dict[str, Any]:
        firsts = results[:: self._request.choices]
        prompt = sum(result.prompt_tokens for result in firsts)
        completion = sum(len(result.token_ids) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.stats.cached_prompt_tokens for result in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(result.stats.accepted_prediction_tokens for result in results),
                "rejected_prediction_tokens": sum(result.stats.rejected_prediction_tokens for result in results),
            },
        }
