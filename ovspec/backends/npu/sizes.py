"""The shapes that the NPU's graphs are compiled for."""

from dataclasses import dataclass

from ovspec.utils.integers import round_up

# The multiples that the plugin rounds to.
_ROW_STEP = 8
_LENGTH_STEP = 64

_LARGEST_CHUNK = 256
_PROMPT_SHARE = 0.75  # of the context


@dataclass(frozen=True)
class StaticSizes:
    prompt: int  # the most that one prefill takes
    response: int
    chunk: int  # of a prefill; a power of two
    rows: int  # the most that any other call takes

    @classmethod
    def plan(cls, max_context: int, max_drafts: int) -> "StaticSizes":
        rows = round_up(max_drafts + 1, _ROW_STEP) if max_drafts else 1
        chunk = _LARGEST_CHUNK
        while chunk > max(max_context * (1 - _PROMPT_SHARE), _LENGTH_STEP):
            chunk //= 2
        prompt = max(int(max_context * _PROMPT_SHARE) // chunk, 1) * chunk
        response = round_up(max(max_context + rows - prompt, 1), _LENGTH_STEP)
        return cls(prompt, response, chunk, rows)
