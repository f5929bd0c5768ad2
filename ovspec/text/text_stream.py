"""Tokens to text as they come, holding back half characters and whatever may become a stop string."""

from collections.abc import Callable, Sequence

from ovspec.text.reasoning import Reasoning
from ovspec.text.stops import Stops
from ovspec.text.tokenizer import REPLACEMENT, Tokenizer

_MAX_HELD_TOKENS = 8  # a character has four bytes at most, so beyond this the bytes are just invalid
_CONTEXT_TOKENS = 4


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        """`context` is what the text continues: some tokenizers drop the space before a text's first word."""
        self._tokenizer = tokenizer
        self._window = list(context[-_CONTEXT_TOKENS:])
        self._lead = len(self._window)
        self._shown = len(tokenizer.decode(self._window).rstrip(REPLACEMENT))

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        self._window.append(token)
        decoded = self._tokenizer.decode(self._window)
        complete = decoded.rstrip(REPLACEMENT)
        if complete != decoded and len(self._window) - self._lead > _MAX_HELD_TOKENS and len(complete) <= self._shown:
            complete = decoded[:-1]
        new = complete[self._shown :]
        self._shown += len(new)
        if complete == decoded and new:
            del self._window[: self._lead]
            self._lead, self._shown = len(self._window), len(self._tokenizer.decode(self._window))
        return new


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        prompt: Sequence[int] = (),
        *,
        continues_prompt: bool = True,
        is_complete: Callable[[str], bool] | None = None,
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt if continues_prompt else ())
        self._reasoning = Reasoning(tokenizer, prompt)
        self._stops = Stops(tokenizer, stops, is_complete)

    @property
    def is_stopped(self) -> bool:
        return self._stops.has_fired

    def add(self, token: int) -> str:
        """The text that is now certain."""
        text = self._detokenizer.add(token)
        _, answer = self._reasoning.split(token, text)
        return self._stops.add(token, text.removesuffix(answer), answer, is_answering=self._reasoning.is_answering)

    def flush(self) -> str:
        """What was held back. A character that the end cut in half is dropped."""
        return self._stops.flush()
