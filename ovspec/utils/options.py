"""The base of every set of options. pydantic checks the values, and the messages say what each option takes."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, ValidationError

from ovspec.errors import InputError, UnknownOptionError
from ovspec.utils.validation import LARGEST_NUMBER, describe_integer, describe_number

_LONGEST_SHOWN_VALUE = 80  # characters
_PLAIN_TYPES = {bool: "True or False", str: "text"}

_Self = TypeVar("_Self", bound="Options")

PathOrName = str | InstanceOf[os.PathLike[str]]


@dataclass(frozen=True)
class Flag:
    """Gives an option a flag on the command line, named after it."""

    metavar: str | None  # None for a switch
    help: str
    short: str | None = None


def integer(low: int, high: int | None = None) -> Any:
    return Field(ge=low, le=high, description=describe_integer(low, high))


def number(low: float, high: float = LARGEST_NUMBER, *, above: bool = False) -> Any:
    description = describe_number(low, high, above=above)
    if above:
        return Field(gt=low, le=high, description=description)
    return Field(ge=low, le=high, description=description)


def described(description: str) -> Any:
    """`description` ends the sentence "This option must be ..."."""
    return Field(description=description)


class Options(BaseModel):
    """An option that is given as None keeps its default. Every refusal is an `InputError`."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)

    def __init__(self, **given: Any) -> None:
        chosen = self.known(given)
        try:
            super().__init__(**chosen)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            raise InputError(self._refusal(name, chosen[name])) from None
        self._check_together()

    def _check_together(self) -> None:
        """Refuse options that are each valid, but clash."""

    def replace(self: _Self, **changes: Any) -> _Self:
        return type(self)(**({name: getattr(self, name) for name in type(self).model_fields} | changes))

    @classmethod
    def known(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of `given` that are set. One that is no option is refused."""
        names = cls.model_fields
        for name in given.keys() - names.keys():
            close = difflib.get_close_matches(name, names, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(names)}."
            raise UnknownOptionError(f"There is no option {name!r}. {hint}")
        return {name: _without_numpy(value) for name, value in given.items() if value is not None}

    @classmethod
    def refuse_any(cls, given: Mapping[str, Any], remedy: str) -> None:
        """For keywords that are these options, but were given to a call that takes others."""
        for name in given.keys() & cls.model_fields.keys():
            raise UnknownOptionError(f"{name} {remedy}")

    @classmethod
    def _refusal(cls, name: str, value: Any) -> str:
        field = cls.model_fields[name]
        wanted = field.description or _describe_type(field.annotation)
        if not field.repr:  # a mistyped secret is still nearly the secret
            return f"{name} must be {wanted}."
        shown = repr(value)
        if len(shown) > _LONGEST_SHOWN_VALUE:
            shown = f"{shown[:_LONGEST_SHOWN_VALUE]}..."
        return f"{name} must be {wanted}, not {shown}."


def _describe_type(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return f"one of {', '.join(get_args(annotation))}"
    if get_origin(annotation) is Mapping:
        return "a dict"
    # Anything else is optional, with None last.
    return _PLAIN_TYPES.get(annotation) or _describe_type(get_args(annotation)[0])


def _without_numpy(value: Any) -> Any:
    """NumPy's scalars as Python's, in a dict or list too. Arithmetic on a small NumPy integer wraps around."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return _plain(value)


def _plain(value: Any) -> Any:
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_scalar else value
