"""The ways in which formats write a value: as JSON, as Python does, or as Gemma 4 does."""

from dataclasses import dataclass

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
BARE_KEY = r"""[^\s:,{}\[\]"'<]([^:,{}\n]*[^\s:,{}])?"""


@dataclass(frozen=True)
class Notation:
    """Each is JSON, and may allow more."""

    allows_python: bool = False  # single quotes, Python's escapes, True, False and None
    string_tag: str = ""  # stands on both sides of a string that has no escapes
    has_bare_keys: bool = False
    comma: str = ", "  # as they are usually written
    colon: str = ": "

    @property
    def quotes(self) -> tuple[str, ...]:
        return ('"', "'") if self.allows_python else ('"',)


JSON = Notation()
PYTHON = Notation(allows_python=True)
