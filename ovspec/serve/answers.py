"""Chunks to OpenAI's choices, whole or as stream deltas, with reasoning told apart from the answer."""

from collections.abc import Sequence
from typing import Any

from ovspec.pipelines.results import Chunk, Result
from ovspec.serve.logprobs import Share, Shares
from ovspec.text.reasoning import Reasoning
from ovspec.text.tokenizer import Tokenizer


class Choice:
    """Each call renders the chunks that have come since the last."""

    def __init__(self, index: int, is_chat: bool, tokenizer: Tokenizer, prompt: Sequence[int], logprobs: bool) -> None:
        self._index, self._is_chat, self._tokenizer = index, is_chat, tokenizer
        self._reasoning = Reasoning(tokenizer, prompt)
        self._shares = Shares(tokenizer, prompt, is_chat=is_chat) if logprobs else None
        self._is_first = True

    def render(self, chunks: Sequence[Chunk], *, as_delta: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": self._index, "finish_reason": chunks[-1].finish_reason, "logprobs": None}
        if not self._is_chat:
            text = "".join(chunk.text for chunk in chunks)
            logprobs = self._completion_logprobs(self._shares.add(chunks, text)) if self._shares else None
            return choice | {"text": text, "logprobs": logprobs}
        parts = [self._reasoning.split(chunk.token_id, chunk.text) for chunk in chunks]
        reasoning, content = map("".join, zip(*parts, strict=True))
        message = {"role": "assistant"} if self._is_first else {}
        message |= {"content": content} | ({"reasoning_content": reasoning} if reasoning else {})
        self._is_first = False
        if self._shares:
            choice["logprobs"] = {"content": [self._chat_logprob(share) for share in self._shares.add(chunks, content)]}
        return choice | {"delta" if as_delta else "message": message}

    def _rivals(self, share: Share) -> list[dict[str, Any]]:
        rivals = []
        for token, logprob in share.picked.top:
            data = self._tokenizer.token_bytes(token)
            rivals.append({"token": data.decode("utf-8", "backslashreplace"), "logprob": logprob, "bytes": list(data)})
        return rivals

    def _chat_logprob(self, share: Share) -> dict[str, Any]:
        own = {"token": share.text, "logprob": share.picked.logprob, "bytes": list(share.data)}
        return own | {"top_logprobs": self._rivals(share)}

    def _completion_logprobs(self, shares: Sequence[Share]) -> dict[str, list[Any]]:
        return {
            "tokens": [share.text for share in shares],
            "token_logprobs": [share.picked.logprob for share in shares],
            "top_logprobs": [{rival["token"]: rival["logprob"] for rival in self._rivals(share)} for share in shares],
            "text_offset": [share.offset for share in shares],
        }


def usage(results: Sequence[Result], choices_per_prompt: int) -> dict[str, Any]:
    firsts = results[::choices_per_prompt]
    prompt, completion = sum(r.prompt_tokens for r in firsts), sum(len(r.token_ids) for r in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(r.stats.cached_prompt_tokens for r in firsts)},
    }
