"""An answer's tokens to its reasoning, content and tool calls, holding back whatever is not yet certain."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ovspec.text.channels import Channels
from ovspec.text.detokenizer import Detokenizer
from ovspec.text.reasoning import Reasoning
from ovspec.text.stops import Stops
from ovspec.text.tokenizer import Tokenizer
from ovspec.text.tools.definitions import ToolCall, ToolCallDelta
from ovspec.text.tools.reader import CallReader


class Piece(NamedTuple):
    """What a token has made certain."""

    text: str = ""  # reasoning between tags, and then the content
    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCallDelta, ...] = ()


class TextOptions(Protocol):
    """The decoding options that change how an answer is read."""

    @property
    def stop(self) -> Sequence[str]: ...

    @property
    def include_stop_str_in_output(self) -> bool: ...

    @property
    def skip_special_tokens(self) -> bool: ...

    @property
    def raw(self) -> bool: ...

    @property
    def continues_prompt(self) -> bool: ...


def detokenizer_for(tokenizer: Tokenizer, options: TextOptions, prompt: Sequence[int]) -> Detokenizer:
    context = prompt if options.continues_prompt else ()
    return Detokenizer(tokenizer, context, skip_special_tokens=options.skip_special_tokens)


def splitter_for(tokenizer: Tokenizer, prompt: Sequence[int], *, is_raw: bool) -> Reasoning | Channels:
    return Channels(tokenizer) if not is_raw and tokenizer.opens_header(prompt) else Reasoning(tokenizer, prompt)


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        options: TextOptions,
        prompt: Sequence[int] = (),
        calls: CallReader | None = None,
        is_complete: Callable[[str], bool] | None = None,
    ) -> None:
        self._detokenizer = detokenizer_for(tokenizer, options, prompt)
        self._reasoning = splitter_for(tokenizer, prompt, is_raw=options.raw)
        self._calls = calls
        hidden_tokens = tokenizer.special_tokens if options.skip_special_tokens else {}
        self._stops = Stops(options.stop, hidden_tokens, is_complete, keeps_stop=options.include_stop_str_in_output)

    @property
    def is_stopped(self) -> bool:
        return self._stops.has_fired

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._calls.calls if self._calls else []

    def add(self, token: int, *, may_stop: bool = True) -> Piece:
        text = self._detokenizer.add(token)
        reasoning, answer = self._reasoning.split(token, text)
        before = text.removesuffix(answer) if self._reasoning.is_inline else ""
        is_answering = self._reasoning.is_answering
        deltas: list[ToolCallDelta] = []
        if self._calls and is_answering:
            answer, deltas = self._calls.add(token, answer, self._reasoning.recipient)
        self._stops.is_armed = may_stop
        before, content = self._stops.add(token, before, answer, is_answering=is_answering)
        return Piece(before + content, reasoning, content, tuple(deltas))

    def flush(self) -> Piece:
        """What was held back. A character that the end cut in half is dropped."""
        text = self._stops.flush()
        if self._calls and not self.is_stopped:
            text += self._calls.flush()
        return Piece(text, "", text if self._reasoning.is_answering else "")
