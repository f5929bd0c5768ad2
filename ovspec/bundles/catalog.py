"""The known pairs of target and head, and the small models that can draft for their larger siblings."""

import difflib
import re
from dataclasses import dataclass

from ovspec.bundles import cache
from ovspec.utils.files import read_json, shipped

STARTER_HEAD = "starter"

_LEAST_LIKENESS = 0.75
# What a quantised copy's name adds to its original's.
_FORMAT_ENDINGS = re.compile(r"([-._](gguf|awq|gptq|mlx|ov|openvino|dynamic|cw|(int|fp|bf)\d+|\d+bit|w\d+a\d+))+$")


@dataclass(frozen=True)
class Pair:
    name: str
    target: str
    head: str
    tested: bool  # whether it has been run with ovspec
    kind: str = "eagle3"


def pairs() -> list[Pair]:
    return [Pair(**entry) for entry in read_json(shipped("catalog.json"))["pairs"]]


def starter() -> Pair:
    return next(pair for pair in pairs() if pair.head == STARTER_HEAD)


def find(name: str) -> Pair | None:
    """The pair with this name or head, or this target's Eagle3 pair."""
    wanted = name.lower()
    for pair in pairs():
        is_its_head = wanted == pair.head.lower() and pair.kind != "mtp"  # that one has no name of its own
        if wanted == pair.name or is_its_head or (wanted == pair.target.lower() and pair.kind == "eagle3"):
            return pair
    return None


def for_target(name: str, kind: str) -> Pair | None:
    """By the last part of the target's id, however a folder or a GGUF file spells that."""
    return next((pair for pair in pairs() if pair.kind == kind and _bare(pair.target) == _bare(name)), None)


def sibling_for(name: str) -> str | None:
    siblings = read_json(shipped("catalog.json"))["siblings"]
    return next((small for small, larger in siblings.items() if _bare(name) in map(_bare, larger)), None)


def suggestion(name: str) -> str:
    """A sentence to add to an error, if a known name is close."""
    known = [known for pair in pairs() for known in (pair.name, pair.target, pair.head)] + cache.model_names()
    spellings = {known_name.lower(): known_name for known_name in known}
    spellings = {spelling.rpartition("/")[2]: full for spelling, full in spellings.items()} | spellings
    close = difflib.get_close_matches(name.lower(), spellings, 1, _LEAST_LIKENESS)
    return f" Did you mean {spellings[close[0]]}?" if close and spellings[close[0]] != name else ""


def _bare(name: str) -> str:
    name = _FORMAT_ENDINGS.sub("", name.rpartition("/")[2].lower())
    return re.sub(r"[^a-z0-9]", "", name).removeprefix("meta")
