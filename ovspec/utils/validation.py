"""Checks on single arguments. Sets of options are pydantic models, which `--help` must not wait for."""

from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from ovspec.errors import InputError

LARGEST_NUMBER = 1e30  # well within float32


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def describe_integer(low: int, high: int | None) -> str:
    return f"a whole number of {low} or more" if high is None else f"a whole number from {low} to {high}"


def describe_number(low: float, high: float, *, above: bool) -> str:
    lower = f"above {low:g}" if above else f"of at least {low:g}"
    upper = "" if high == LARGEST_NUMBER else f", up to {high:g}"
    return f"a number {lower}{upper}"


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> None:
    if value is not None and not (is_integer(value) and low <= value and (high is None or value <= high)):
        raise InputError(f"{name} must be {describe_integer(low, high)}, not {value!r}.")


def check_fraction(name: str, value: Any) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 < value <= 1):
        raise InputError(f"{name} must be {describe_number(0, 1, above=True)}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value is not None and not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_type(name: str, value: Any, kind: Any, described: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{name} must be {described}, not {type(value).__name__}.")


def token_list(name: str, token_ids: Any, vocab_size: int) -> list[int]:
    if isinstance(token_ids, str | bytes | Mapping) or not isinstance(token_ids, Iterable):
        raise InputError(f"{name} must be a list of token ids, not {type(token_ids).__name__}.")
    tokens = list(token_ids)
    for token in tokens:
        if not ((type(token) is int or is_integer(token)) and 0 <= token < vocab_size):
            raise InputError(f"{name} holds {token!r}, and this model's token ids run from 0 to {vocab_size - 1}.")
    return [int(token) for token in tokens]
