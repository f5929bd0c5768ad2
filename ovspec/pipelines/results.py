"""What a caller gets back."""

from dataclasses import asdict, dataclass
from typing import Any

from ovspec.pipelines.stats import Stats
from ovspec.sampling.sampler import TokenLogprob


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]  # without the prompt and the ending EOS
    prompt_tokens: int
    finish_reason: str  # stop, length or cancelled
    stats: Stats
    logprobs: list[TokenLogprob] | None = None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, slots=True)
class Chunk:
    """One token. Its text may lag behind it while a character or a stop string is incomplete."""

    text: str
    token_id: int | None  # None on a last chunk that brings no new token
    from_draft: bool = False
    logprob: TokenLogprob | None = None
    finish_reason: str | None = None  # on the last chunk only
    result: Result | None = None  # likewise


@dataclass(frozen=True)
class Step:
    token_id: int | None  # None when the session was stopped, or had finished already
    text: str
    finished: bool
    is_eos: bool = False
    finish_reason: str | None = None
    from_draft: bool = False
    logprob: TokenLogprob | None = None
