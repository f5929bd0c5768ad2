"""Regular expressions for what a schema says of a number or a string, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from math import ceil, floor

from ovspec.chat.tools.schema import Branch

ANY_TEXT = "/(?s:.*)/"
ANY_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
MOST_REPEATS = 2**31 - 1  # that llguidance can count

_LARGEST_INTEGER = 10**40  # a wider bound is narrowed to this, since each digit lengthens the pattern
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # an escape, a class or a character


def one_of(expressions: Iterable[str]) -> str:
    choices = dict.fromkeys(expression.strip() or '""' for expression in expressions)
    return f"({' | '.join(choices)})"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda match: escapes.get(match[0], match[0]), pattern) + "/"


def repeats(least: int, most: int | None) -> str:
    return f"{{{min(least, MOST_REPEATS)},{'' if most is None or most >= MOST_REPEATS else most}}}"


def lengths(branch: Branch) -> str:
    """How often a string's character may repeat."""
    return repeats(branch.get("minLength", 0), branch.get("maxLength"))


def any_string(branch: Branch, not_first: Sequence[str]) -> str:
    """Written out, since llguidance runs out of fuel where a long string is joined with a negation."""
    least = branch.get("minLength", 0)
    most = branch.get("maxLength")
    if not not_first or most == 0:
        return f"(?s:.{lengths(branch)})"
    first = "".join(f"\\x{ord(character):02x}" for character in not_first)
    others = repeats(max(least - 1, 0), None if most is None else most - 1)
    return f"([^{first}](?s:.{others}))" + ("" if least else "?")


def containing(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it is anchored."""
    choices = []
    for pieces in _alternatives(pattern):
        before = "" if pieces[:1] == ["^"] else "(?s:.*)"
        after = "" if pieces[-1:] == ["$"] else "(?s:.*)"
        inner = pieces[0 if before else 1 : None if after else -1]
        choices.append(regex(f"{before}(?:{''.join(inner)}){after}"))
    return one_of(choices)


def _alternatives(pattern: str) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    return alternatives


def integers(branch: Branch) -> str | None:
    """Those within the branch's bounds, or None if there are none. llguidance's own stop short of 64 bits."""
    lows = [ceil(branch["minimum"])] if "minimum" in branch else []
    lows += [floor(branch["exclusiveMinimum"]) + 1] if "exclusiveMinimum" in branch else []
    highs = [floor(branch["maximum"])] if "maximum" in branch else []
    highs += [ceil(branch["exclusiveMaximum"]) - 1] if "exclusiveMaximum" in branch else []
    if not lows and not highs:
        return "/-?(0|[1-9][0-9]*)/"
    low = max([*lows, -_LARGEST_INTEGER])
    high = min([*highs, _LARGEST_INTEGER])
    negative = [f"-{digits}" for digits in _digit_runs(max(-high, 1), -low)]
    choices = [*negative, *_digit_runs(max(low, 0), high)]
    return regex("|".join(choices)) if choices else None


def _digit_runs(low: int, high: int) -> Iterator[str]:
    """Covers the range with runs such as 130 to 179: fixed digits, a range of one, and free ones."""
    while low <= high:
        num_free = 0
        while low and low % 10 ** (num_free + 1) == 0 and low + 10 ** (num_free + 1) <= high + 1:
            num_free += 1
        step = 10**num_free
        fixed, digit = divmod(low // step, 10)
        count = min(10 - digit, (high + 1 - low) // step)
        yield f"{fixed or ''}[{digit}-{digit + count - 1}]" + (f"[0-9]{{{num_free}}}" if num_free else "")
        low += count * step
