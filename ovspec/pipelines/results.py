"""What a caller gets back."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ovspec.sampling.sampler import TokenLogprob


@dataclass(frozen=True)
class Stats:
    target_passes: int  # without prefill
    drafted: int
    accepted: int
    tokens_per_pass: float
    ttft_ms: float
    decode_tokens_per_s: float
    cached_prompt_tokens: int
    tried_by_depth: tuple[int, ...]  # drafts whose predecessors were all accepted
    accepted_by_depth: tuple[int, ...]


def pooled_tokens_per_pass(stats: Sequence[Stats]) -> float:
    passes = sum(s.target_passes for s in stats)
    return sum(s.tokens_per_pass * s.target_passes for s in stats) / passes if passes else 1.0


def pooled_acceptance(stats: Sequence[Stats]) -> list[float]:
    """By depth, as far as any draft was tried."""
    tried = map(sum, itertools.zip_longest(*(s.tried_by_depth for s in stats), fillvalue=0))
    accepted = map(sum, itertools.zip_longest(*(s.accepted_by_depth for s in stats), fillvalue=0))
    return [hits / count for hits, count in zip(accepted, tried, strict=True) if count]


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
