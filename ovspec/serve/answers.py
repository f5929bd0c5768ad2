"""Chunks to OpenAI's choices, whole or as stream deltas, with reasoning told apart from the answer."""

from collections.abc import Sequence
from typing import Any

from ovspec.pipelines.results import Chunk, Result
from ovspec.tokenizer import THINK_END, THINK_START, Tokenizer


class Choice:
    """Each call renders the chunks that have come since the last."""

    def __init__(self, index: int, is_chat: bool, tokenizer: Tokenizer, prompt: Sequence[int], logprobs: bool) -> None:
        self._index, self._is_chat, self._tokenizer, self._logprobs = index, is_chat, tokenizer, logprobs
        self._think_start, self._think_end = tokenizer.token_id(THINK_START), tokenizer.token_id(THINK_END)
        self._is_thinking = self._think_end is not None and tokenizer.opens_thought(prompt)
        self._is_first, self._has_content, self._follows_tag = True, False, False
        self._offset = 0

    def render(self, chunks: Sequence[Chunk], *, as_delta: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": self._index, "finish_reason": chunks[-1].finish_reason, "logprobs": None}
        if not self._is_chat:
            logprobs = self._completion_logprobs(chunks) if self._logprobs else None
            return choice | {"text": "".join(chunk.text for chunk in chunks), "logprobs": logprobs}
        reasoning, content = self._split(chunks)
        message = {"role": "assistant"} if self._is_first else {}
        message |= {"content": content} | ({"reasoning_content": reasoning} if reasoning else {})
        self._is_first = False
        if self._logprobs:
            choice["logprobs"] = {
                "content": [
                    self._entry(p.token_id, p.logprob) | {"top_logprobs": [self._entry(*rival) for rival in p.top]}
                    for chunk in chunks
                    if (p := chunk.logprob)
                ]
            }
        return choice | {"delta" if as_delta else "message": message}

    def _split(self, chunks: Sequence[Chunk]) -> tuple[str, str]:
        reasoning = content = ""
        for chunk in chunks:
            token, text = -1 if chunk.token_id is None else chunk.token_id, chunk.text
            if token == self._think_start and not (self._has_content or self._is_thinking):
                self._is_thinking = self._follows_tag = True
                continue
            if token == self._think_end and self._is_thinking:
                reasoning += text.replace(THINK_END, "")
                self._is_thinking, self._follows_tag = False, True
                continue
            if self._follows_tag:  # the line breaks after a tag are the template's, not the answer's
                text = text.lstrip("\n")
                self._follows_tag = not text
            if self._is_thinking:
                reasoning += text
            else:
                content += text
                self._has_content |= bool(text.strip())
        return reasoning, content

    def _piece(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special_tokens=False)

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._piece(token)
        return {"token": piece, "logprob": logprob, "bytes": None if "\ufffd" in piece else list(piece.encode("utf-8"))}

    def _completion_logprobs(self, chunks: Sequence[Chunk]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for chunk in chunks:
            if picked := chunk.logprob:
                top = {self._piece(token): logprob for token, logprob in picked.top}
                row = self._piece(picked.token_id), picked.logprob, top, self._offset
                for column, value in zip(columns.values(), row, strict=True):
                    column.append(value)
            self._offset += len(chunk.text)
        return columns


def usage(results: Sequence[Result], choices_per_prompt: int) -> dict[str, Any]:
    firsts = results[::choices_per_prompt]
    prompt, completion = sum(r.prompt_tokens for r in firsts), sum(len(r.token_ids) for r in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(r.stats.cached_prompt_tokens for r in firsts)},
    }
