"""Chunks to the choices of a chat completion or a completion, whole or as stream deltas."""

import time
from collections import abc
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ovspec.pipelines.results import Chunk, Result
from ovspec.pipelines.sequence import Sequence
from ovspec.serve.dialects.openai.logprobs import Share, Shares, chat_logprobs, completion_logprobs, prompt_shares
from ovspec.serve.errors import ApiError
from ovspec.serve.interface import Json, Writer, new_id, server_sent
from ovspec.serve.models import ChatModel
from ovspec.text.tokenizer import Tokenizer

_DONE = b"data: [DONE]\n\n"


def error_body(error: ApiError) -> Json:
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


@dataclass(frozen=True)
class Shape:
    """What a request says about its response."""

    is_chat: bool
    choices: int  # for each prompt
    stream: bool
    include_usage: bool


class Choice:
    """Each call renders the chunks that have come since the last."""

    def __init__(self, index: int, sequence: Sequence, tokenizer: Tokenizer, echo: str | list[int]) -> None:
        self._index = index
        self._sequence = sequence
        self._tokenizer = tokenizer
        self._echo = echo
        self._echo_length = 0  # in characters
        self._is_first = True
        self._prompt = sequence.tokens[: sequence.prompt_length]
        options = sequence.options
        self._shares = None if options.logprobs is None else Shares(tokenizer, options, self._prompt)

    def chat(self, chunks: list[Chunk], *, as_delta: bool) -> Json:
        content = "".join(chunk.content for chunk in chunks)
        logprobs = chat_logprobs(self._shares.add(chunks, content), self._tokenizer) if self._shares else None
        message: Json = {"role": "assistant"} if self._is_first else {}
        message["content"] = self._echoed() + content if self._is_first else content
        if reasoning := "".join(chunk.reasoning for chunk in chunks):
            message["reasoning_content"] = reasoning
        if calls := _call_deltas(chunks) if as_delta else _whole_calls(chunks[-1].result):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return self._choice(chunks, logprobs) | {"delta" if as_delta else "message": message}

    def completion(self, chunks: list[Chunk]) -> Json:
        sequence = self._sequence
        text = "".join(chunk.text for chunk in chunks)
        echoed = ""
        shares: list[Share] = []
        if self._is_first and sequence.wants_prompt_logprobs:
            given = self._echo if isinstance(self._echo, str) else None
            shares = prompt_shares(self._tokenizer, self._prompt, sequence.prompt_logprobs, given)
            echoed = "".join(share.text for share in shares)
        elif self._is_first:
            echoed = self._echoed()
        self._echo_length += len(echoed)
        if self._shares is None:
            return self._choice(chunks, None) | {"text": echoed + text}
        # lm-eval takes the last entry for the answer's, and drops it. So after an echo, EOS has an entry too.
        ending = sequence.eos_logprob if sequence.wants_prompt_logprobs and chunks[-1].finish_reason else None
        shares += [share.moved_by(self._echo_length) for share in self._shares.add(chunks, text, ending)]
        return self._choice(chunks, completion_logprobs(shares, self._tokenizer)) | {"text": echoed + text}

    def _echoed(self) -> str:
        echo = self._echo
        return echo if isinstance(echo, str) else self._tokenizer.decode(echo, skip_special_tokens=False)

    def _choice(self, chunks: list[Chunk], logprobs: Json | None) -> Json:
        self._is_first = False
        return {"index": self._index, "finish_reason": chunks[-1].finish_reason, "logprobs": logprobs}


def _whole_calls(result: Result | None) -> list[Json]:
    return [call.to_openai() for call in result.tool_calls] if result else []


def _call_deltas(chunks: list[Chunk]) -> list[Json]:
    """One entry for each call, since clients merge deltas by their index."""
    calls: dict[int, Json] = {}
    for delta in (delta for chunk in chunks for delta in chunk.tool_calls):
        call = calls.setdefault(delta.index, {"index": delta.index, "function": {"arguments": ""}})
        if delta.name:
            call |= {"id": delta.id, "type": "function"}
            call["function"]["name"] = delta.name
        call["function"]["arguments"] += delta.arguments
    return list(calls.values())


class ChoicesWriter(Writer):
    def __init__(self, model: ChatModel, shape: Shape, echoes: list[Any] | None) -> None:
        """`echoes` has the text or the ids that go before each prompt's answers."""
        self._tokenizer = model.tokenizer
        self._shape = shape
        self._echoes = echoes
        prefix, kind = "cmpl-", "text_completion"
        if shape.is_chat:
            prefix, kind = "chatcmpl-", "chat.completion.chunk" if shape.stream else "chat.completion"
        self._envelope = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": model.name}

    def whole(self, chunks: abc.Sequence[list[Chunk]]) -> Json:
        choices = [self._render(index, own) for index, own in enumerate(chunks)]
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def delta(self, index: int, chunks: list[Chunk]) -> bytes:
        return server_sent(self._envelope | {"choices": [self._render(index, chunks)]})

    def end(self) -> bytes:
        if not self._shape.include_usage:
            return _DONE
        return server_sent(self._envelope | {"choices": [], "usage": self._usage()}) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return server_sent(error_body(error)) + _DONE

    @cached_property
    def _choices(self) -> list[Choice]:
        echoes = self._echoes
        return [
            Choice(index, sequence, self._tokenizer, echoes[index // self._shape.choices] if echoes else "")
            for index, sequence in enumerate(self.sequences)
        ]

    def _render(self, index: int, chunks: list[Chunk]) -> Json:
        choice = self._choices[index]
        return choice.chat(chunks, as_delta=self._shape.stream) if self._shape.is_chat else choice.completion(chunks)

    def _usage(self) -> Json:
        results = self.results
        firsts = results[:: self._shape.choices]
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
