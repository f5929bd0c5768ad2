"""Gives each token its share of an answer, so that the tokens' texts, and their bytes, join up to exactly that."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from ovspec.pipelines.results import Chunk
from ovspec.sampling.sampler import TokenLogprob
from ovspec.serve.interface import Json
from ovspec.text.codec import REPLACEMENT
from ovspec.text.detokenizer import Detokenizer
from ovspec.text.text_stream import TextOptions, detokenizer_for, splitter_for
from ovspec.text.tokenizer import Tokenizer


@dataclass
class Share:
    picked: TokenLogprob | None  # None for a prompt's first token, which nothing predicts
    text: str  # a character belongs to the token that completes it
    data: bytes
    offset: int  # of `text` in the answer

    def moved_by(self, num_characters: int) -> "Share":
        return replace(self, offset=self.offset + num_characters)


class Shares:
    """A token's share is handed out only once the answer has reached its end, as a stop string may yet cut it."""

    def __init__(self, tokenizer: Tokenizer, options: TextOptions, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer_for(tokenizer, options, prompt)
        self._reasoning = None if options.raw else splitter_for(tokenizer, prompt, is_raw=False)
        self._waiting: deque[Share] = deque()
        self._decoded = 0  # characters
        self._sent = 0

    def add(self, chunks: Sequence[Chunk], sent_text: str, ending: TokenLogprob | None = None) -> list[Share]:
        """`sent_text` is what these chunks added to the answer. `ending` is an EOS that is to have an empty share."""
        self._sent += len(sent_text)
        for chunk in chunks:
            if chunk.logprob:
                self._add_token(chunk.logprob)
        is_last = chunks[-1].finish_reason is not None
        ready: list[Share] = []
        run: list[Share] = []  # tokens that end on a whole character together
        for share in self._waiting:
            if share.offset + len(share.text) > self._sent and not is_last:
                break
            run.append(share)
            if not b"".join(part.data for part in run).decode("utf-8", "replace").endswith(REPLACEMENT):
                ready += self._settle(run)
                run = []
        if is_last:
            ready += self._settle(run)
        for _ in ready:
            self._waiting.popleft()
        return [*ready, Share(ending, "", b"", self._sent)] if ending else ready

    def _add_token(self, picked: TokenLogprob) -> None:
        text = self._detokenizer.add(picked.token_id)
        if self._reasoning:
            _, text = self._reasoning.split(picked.token_id, text)
            if not self._reasoning.is_answering:
                return
        self._waiting.append(Share(picked, text, self._tokenizer.token_bytes(picked.token_id), self._decoded))
        self._decoded += len(text)

    def _settle(self, run: list[Share]) -> list[Share]:
        """Tokens keep their own bytes, unless the answer differs: by a cut, a dropped space or invalid bytes."""
        for share in run:
            share.offset = min(share.offset, self._sent)
            share.text = share.text[: self._sent - share.offset]
        if b"".join(share.data for share in run) != "".join(share.text for share in run).encode("utf-8"):
            for share in run:
                share.data = share.text.encode("utf-8")
        return run


def prompt_shares(
    tokenizer: Tokenizer, prompt: Sequence[int], logprobs: Sequence[TokenLogprob], given: str | None
) -> list[Share]:
    """`given` is the prompt's text, if it came as text. A BOS token that the tokenizer has put before it has none."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    shares: list[Share] = []
    offset = 0
    for token, picked in zip(prompt, [None, *logprobs], strict=True):
        text = detokenizer.add(token)
        if picked is None and given is not None and token in tokenizer.special_tokens and not given.startswith(text):
            detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
            text = ""
        shares.append(Share(picked, text, text.encode("utf-8"), offset))
        offset += len(text)
    return shares


def chat_logprobs(shares: Sequence[Share], tokenizer: Tokenizer) -> Json:
    entries = []
    for share in shares:
        assert share.picked is not None
        rivals = [(tokenizer.token_bytes(token), logprob) for token, logprob in share.picked.top]
        top = [{"token": _shown(data), "logprob": logprob, "bytes": list(data)} for data, logprob in rivals]
        own = {"token": share.text, "logprob": share.picked.logprob, "bytes": list(share.data)}
        entries.append(own | {"top_logprobs": top})
    return {"content": entries}


def completion_logprobs(shares: Sequence[Share], tokenizer: Tokenizer) -> Json:
    name_of = cache(lambda token: _shown(tokenizer.token_bytes(token)))

    def top(picked: TokenLogprob) -> dict[str, float]:
        rivals: dict[str, float] = {}
        for token, logprob in picked.top:
            rivals.setdefault(name_of(token), logprob)  # of two tokens with one text, the likelier
        return rivals

    return {
        "tokens": [share.text for share in shares],
        "token_logprobs": [share.picked.logprob if share.picked else None for share in shares],
        "top_logprobs": [top(share.picked) if share.picked else None for share in shares],
        "text_offset": [share.offset for share in shares],
    }


def _shown(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")
