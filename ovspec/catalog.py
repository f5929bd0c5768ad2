"""The known pairs of target and head, and the other data that ships with the package."""

from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from ovspec.files import read_json

STARTER_HEAD = "starter"


@dataclass(frozen=True)
class Pair:
    name: str
    target: str
    head: str
    tested: bool  # whether it has been run with ovspec


def data(name: str) -> Path:
    return Path(str(resources.files("ovspec_models") / name))


def pairs() -> list[Pair]:
    return [Pair(**entry) for entry in read_json(data("catalog.json"))["pairs"]]


def starter() -> Pair:
    return next(pair for pair in pairs() if pair.head == STARTER_HEAD)


def find(name: str) -> Pair | None:
    """The pair with this name, target or head."""
    return next((p for p in pairs() if name.lower() in (p.name, p.target.lower(), p.head.lower())), None)
