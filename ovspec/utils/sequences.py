"""Small operations on texts, and on lists of tokens or nodes."""

from collections.abc import Sequence


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def partial_match_start(text: str, wanted: Sequence[str]) -> int:
    """Where the longest end of `text` begins that may yet become one of `wanted`: at its length, if none may."""
    first = max(len(text) - max(map(len, wanted), default=0), 0)
    initials = {whole[0] for whole in wanted}
    candidates = (i for i in range(first, len(text)) if text[i] in initials)
    starts = (i for i in candidates if any(whole.startswith(text[i:]) for whole in wanted))
    return next(starts, len(text))
