"""Tokens to text as they come, holding back half characters and whatever may become a stop string."""

from collections.abc import Sequence

from ovspec.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_MAX_HELD_TOKENS = 8  # a character has four bytes at most, so beyond this the bytes are just invalid


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], context: Sequence[int] = ()) -> None:
        """`context` is what the text continues: some tokenizers drop the space before a text's first word."""
        self.is_stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        self._window = list(context)
        self._lead = len(self._window)
        self._shown = len(tokenizer.decode(self._window).rstrip(_REPLACEMENT))
        self._held = ""

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._window.append(token)
        decoded = self._tokenizer.decode(self._window)
        complete = decoded.rstrip(_REPLACEMENT)
        if complete != decoded and len(self._window) - self._lead > _MAX_HELD_TOKENS and len(complete) <= self._shown:
            complete = decoded[:-1]
        new = complete[self._shown :]
        self._shown += len(new)
        if complete == decoded and new:
            del self._window[: self._lead]
            self._lead, self._shown = len(self._window), len(self._tokenizer.decode(self._window))
        return self._release(new)

    def flush(self) -> str:
        """What was held back. A character that the end cut in half is dropped."""
        held, self._held = self._held, ""
        return held

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.is_stopped, self._held = True, ""
            return text[: min(found)]
        starts = range(len(text)) if self._stops else ()
        cut = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]
