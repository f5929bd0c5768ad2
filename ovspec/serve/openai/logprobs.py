"""Gives each token its share of an answer, so that the tokens' texts, and their bytes, join up to exactly that."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ovspec.pipelines.results import Chunk
from ovspec.sampling.sampler import TokenLogprob
from ovspec.text.codec import REPLACEMENT
from ovspec.text.text_stream import TextOptions, detokenizer_for, splitter_for
from ovspec.text.tokenizer import Tokenizer


@dataclass
class Share:
    picked: TokenLogprob
    text: str  # a character belongs to the token that completes it
    data: bytes
    offset: int  # of `text` in the answer


class Shares:
    """A token's share is handed out only once the answer has reached its end, as a stop string may yet cut it."""

    def __init__(self, tokenizer: Tokenizer, options: TextOptions, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer_for(tokenizer, options, prompt)
        self._reasoning = None if options.raw else splitter_for(tokenizer, prompt, is_raw=False)
        self._waiting: deque[Share] = deque()
        self._decoded = 0  # characters
        self._sent = 0

    def add(self, chunks: Sequence[Chunk], sent_text: str) -> list[Share]:
        """`sent_text` is what these chunks added to the answer."""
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
        return ready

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
