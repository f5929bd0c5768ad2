"""An answer's tokens to its reasoning, content and tool calls, holding back whatever is not yet certain."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ovspec.chat.tools.definitions import ToolCall, ToolCallDelta
from ovspec.text.call_reader import CallReader
from ovspec.text.channels import Channels
from ovspec.text.detokenizer import Detokenizer
from ovspec.text.reasoning import Reasoning
from ovspec.text.stops import Stops
from ovspec.text.tokenizer import Tokenizer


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


class GrammarView(Protocol):
    """What the answer's grammar knows. It has advanced by each token before the stream gets that."""

    @property
    def num_call_tokens(self) -> int:
        """How many of an open thought's last tokens may be tool calls."""

    @property
    def ends_in_call(self) -> bool:
        """Whether they are complete ones."""

    def is_complete(self, settled: str, unsettled: str) -> bool:
        """Whether the answer may end after these texts. `settled` goes on from the last one, and is remembered."""


class _Decoded(NamedTuple):
    token: int
    before_answer: str  # reasoning and its markers, as far as they belong in the text
    reasoning: str
    answer: str
    is_answering: bool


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
        grammar: GrammarView | None = None,
    ) -> None:
        self._detokenizer = detokenizer_for(tokenizer, options, prompt)
        self._reasoning = splitter_for(tokenizer, prompt, is_raw=options.raw)
        self._calls = calls
        self._grammar = grammar
        self._markers = tokenizer.thought_markers.texts if tokenizer.thought_markers else {}
        self._held: deque[_Decoded] = deque()  # the end of an open thought, while it may be calls
        self._stops = Stops(
            options.stop,
            tokenizer.special_tokens if options.skip_special_tokens else {},
            self._markers.values(),
            grammar.is_complete if grammar else None,
            keeps_stop=options.include_stop_str_in_output,
        )

    @property
    def is_stopped(self) -> bool:
        return self._stops.fired is not None

    @property
    def stop_string(self) -> str | None:
        return self._stops.fired

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._calls.calls if self._calls else []

    def add(self, token: int, *, may_stop: bool = True) -> Piece:
        text = self._detokenizer.add(token)
        reasoning, answer = self._reasoning.split(token, text)
        is_answering = self._reasoning.is_answering
        before = text.removesuffix(answer) if self._reasoning.is_inline else ""
        if not (text or is_answering):  # a marker is shown even if it is a special token
            before = self._markers.get(token, "")
        self._held.append(_Decoded(token, before, reasoning, answer, is_answering))
        self._stops.is_armed = may_stop
        return self._release(keep=self._grammar.num_call_tokens if self._grammar else 0)

    def flush(self) -> Piece:
        """What was held back. A character that the end cut in half is dropped."""
        last = self._release_calls() if self._grammar and self._grammar.ends_in_call else self._release(keep=0)
        text = self._stops.flush()
        if self._calls and not self.is_stopped:
            text += self._calls.flush()
        return _joined(last, Piece(text, "", text if self._reasoning.is_answering else ""))

    def _release(self, keep: int) -> Piece:
        piece = Piece()
        while len(self._held) > keep and not self.is_stopped:
            token, before, reasoning, answer, is_answering = self._held.popleft()
            deltas: list[ToolCallDelta] = []
            if self._calls and is_answering:
                answer, deltas = self._calls.add(token, answer, self._reasoning.recipient)
            before, content = self._stops.add(token, before, answer, is_answering=is_answering)
            piece = _joined(piece, Piece(before + content, reasoning, content, tuple(deltas)))
        return piece

    def _release_calls(self) -> Piece:
        """The thought was never closed, so the calls at its end are meant."""
        assert self._calls is not None
        piece = Piece(self._stops.flush())
        while self._held:
            held = self._held.popleft()
            reasoning, deltas = self._calls.add(held.token, held.reasoning)
            piece = _joined(piece, Piece(reasoning, reasoning, "", tuple(deltas)))
        return piece


def _joined(first: Piece, second: Piece) -> Piece:
    return Piece(
        first.text + second.text,
        first.reasoning + second.reasoning,
        first.content + second.content,
        first.calls + second.calls,
    )
