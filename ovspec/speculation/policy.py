"""How much to draft and to verify."""

from collections.abc import Mapping, Sequence

from ovspec.speculation.chain import Chain


class Policy:
    """The choices in one step, in order. As it stands, it takes every draft that there is."""

    least_chance = 0.0  # that is worth extending a chain by lookup

    def max_length(self, batch_size: int, other_rows: int) -> int | None:
        """`other_rows` are what the pass holds for requests that take no drafts now: mostly prompts."""
        return None

    def begin(self, chains: Sequence[Chain], other_rows: int) -> Sequence[Chain]:
        """The chains that the draft model should start on."""
        return chains

    def deepen(self, chains: Sequence[Chain]) -> Sequence[Chain]:
        return chains

    def choose(self, chains: Sequence[Chain], draft_seconds: float) -> tuple[list[int], int]:
        """How many of each chain's drafts to verify, and the row count to pad the pass to."""
        return [len(chain.tokens) for chain in chains], 0

    def observe(self, chains: Sequence[Chain], rows: int, seconds: float, look_seconds: float) -> None:
        """The pass had `rows` rows in all, and the step took `seconds` without its drafting.

        `look_seconds` is what the drafting took besides the draft model.
        """


class FixedLength(Policy):
    """The length for the smallest key at or above the batch size, and 0 above every key."""

    def __init__(self, schedule: Mapping[int, int]) -> None:
        self._schedule = sorted(schedule.items())

    def max_length(self, batch_size: int, other_rows: int) -> int | None:
        return next((length for size, length in self._schedule if size >= batch_size), 0)
