"""Checks on option values, with messages that name the option and what it takes."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any

from ovspec.errors import InputError, UnknownOptionError


def known_options(kind: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `given` that are set, all of which must be fields of the dataclass `kind`."""
    names = [field.name for field in fields(kind)]
    for name in given.keys() - set(names):
        close = difflib.get_close_matches(name, names, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(names)}."
        raise UnknownOptionError(f"There is no option {name!r}. {hint}")
    return {name: _without_numpy(value) for name, value in given.items() if value is not None}


def _without_numpy(value: Any) -> Any:
    """NumPy's scalars as Python's, in a dict or list too. Arithmetic on a small NumPy integer wraps around."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else _plain(value)


def _plain(value: Any) -> Any:
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0 else value


def refuse_options_of(kind: Any, given: Mapping[str, Any], remedy: str) -> None:
    """For keywords that exist, but were given to the wrong call."""
    for name in given.keys() & {field.name for field in fields(kind)}:
        raise UnknownOptionError(f"{name} {remedy}")


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> None:
    if value is not None and not (is_integer(value) and low <= value and (high is None or value <= high)):
        span = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> None:
    if value is None:
        return
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and abs(value) < 1e30 and low <= value <= high and not (above and value == low)):
        span = f"above {low:g}" if above else f"of at least {low:g}"
        raise InputError(
            f"{name} must be a number {span}{'' if high == math.inf else f', up to {high:g}'}, not {value!r}."
        )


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
