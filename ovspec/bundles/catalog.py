"""The known pairs of target and head."""

from dataclasses import dataclass

from ovspec.utils.files import read_json, shipped

STARTER_HEAD = "starter"


@dataclass(frozen=True)
class Pair:
    name: str
    target: str
    head: str
    tested: bool  # whether it has been run with ovspec


def pairs() -> list[Pair]:
    return [Pair(**entry) for entry in read_json(shipped("catalog.json"))["pairs"]]


def starter() -> Pair:
    return next(pair for pair in pairs() if pair.head == STARTER_HEAD)


def find(name: str) -> Pair | None:
    """The pair with this name, target or head."""
    return next((p for p in pairs() if name.lower() in (p.name, p.target.lower(), p.head.lower())), None)
