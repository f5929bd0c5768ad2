"""What a caller gets back."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ovspec.chat.tools.definitions import ToolCall, ToolCallDelta
from ovspec.pipelines.stats import Stats
from ovspec.sampling.sampler import TokenLogprob


@dataclass(frozen=True)
class Result:
    text: str  # with any reasoning between its tags, and without tool calls
    token_ids: list[int]  # without the prompt and the ending EOS
    prompt_tokens: int
    finish_reason: str  # stop, length, tool_calls or cancelled
    stats: Stats
    logprobs: list[TokenLogprob] | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)  # those that are complete
    reasoning: str = field(default="", repr=False)
    content: str = field(default="", repr=False)  # the answer alone
    stop_string: str | None = field(default=None, repr=False)  # the one that ended it, if any did

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn in OpenAI's shape, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message |= {"content": self.content or None, "tool_calls": [call.to_openai() for call in self.tool_calls]}
        return message

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self) | {"tool_calls": self.message.get("tool_calls"), "reasoning": self.reasoning or None}
        del fields["content"]
        return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True, slots=True)
class Chunk:
    """One token. Its text may lag behind it while a character or a stop string is incomplete."""

    text: str
    token_id: int | None  # None on a last chunk that brings no new token
    from_draft: bool = False
    logprob: TokenLogprob | None = None
    finish_reason: str | None = None  # on the last chunk only
    result: Result | None = None  # likewise
    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()


@dataclass(frozen=True)
class Step:
    token_id: int | None  # None when the session was stopped, or had finished already
    text: str
    finished: bool
    is_eos: bool = False
    finish_reason: str | None = None
    from_draft: bool = False
    logprob: TokenLogprob | None = None
