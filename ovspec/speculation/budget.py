"""How many drafts to verify: a number that the user fixed, or the one that gives the most tokens a second."""

from collections.abc import Mapping
from itertools import accumulate

from ovspec.backends.costs import Costs, Load
from ovspec.backends.width import SteadyWidth
from ovspec.speculation.allowance import Allowance
from ovspec.speculation.drafter import Prices

_MEMORY = 32  # steps
_USUAL_DRAFTS = 4  # for each sequence, over which the price of a row is averaged
_DOUBTFUL_FLOOR = 0.5


class Budget:
    """Prices a token at the time that one now takes, and buys the likeliest drafts for as long as they pay."""

    def __init__(self, costs: Costs, max_drafts: int, *, is_tree: bool) -> None:
        self.is_tree = is_tree
        self._costs = costs
        self._max_drafts = max_drafts
        self._width = SteadyWidth(costs.change)
        self._speed_ups: dict[int, float] = {}  # over plain decoding, lately, by the power of two of the batch size
        self._allowance = Allowance()
        self._batch_size = 1

    def max_drafts(self, load: Load) -> int:
        """Drafts share out a pass's fixed cost. A long prompt pays that anyway, so beside one they cannot gain."""
        if load.num_sequences != self._batch_size:
            self._width.restart(load.num_sequences / self._batch_size)
            self._allowance = Allowance()
            self._batch_size = load.num_sequences
        without_prompts = load._replace(num_rows=load.num_sequences)
        is_full = self._costs.plain_seconds(load) > 2 * self._costs.plain_seconds(without_prompts)
        if is_full or (load.num_sequences > 1 and not self._allowance.lets_look()):
            self._width.count = 0
            return 0
        return self._max_drafts

    def prices(self, load: Load) -> Prices:
        size = load.num_sequences
        plain = self._costs.plain_seconds(load)
        token_seconds = plain / size / self._speed_ups.get(size.bit_length(), 1)
        extras = self._costs.draft_seconds(load, _USUAL_DRAFTS * size)
        floor = max(extras[-1], 0) / max(len(extras) - 1, 1) / token_seconds
        if size == 1 and floor > _DOUBTFUL_FLOOR and not (self._width.count or self._costs.change):
            self._costs.correction.doubt()
        if self._width.usual:  # some rows are paid for anyway, as padding
            floor /= 2
        return Prices(token_seconds, floor, plain, self._costs.prompt_row_seconds())

    def choose(self, load: Load, prices: Prices, probabilities: list[float], draft_seconds: float) -> int:
        """The rows to add, for drafts of these falling probabilities. Any beyond them are padding."""
        padding = [0.0] * (self._width.widest - len(probabilities))
        gains = list(accumulate(probabilities + padding, initial=0.0))
        extras = self._costs.draft_seconds(load, len(gains) - 1)
        profits = [gain * prices.token_seconds - extra for gain, extra in zip(gains, extras, strict=False)]
        count = self._width.choose(profits)
        profit = max(profits[count], profits[self._width.usual])
        self._allowance.record(profit / prices.pass_seconds, draft_seconds / prices.pass_seconds)

        tokens = 1 + gains[count] / load.num_sequences
        passes = 1 + (extras[count] + min(draft_seconds, prices.pass_seconds)) / prices.pass_seconds
        speed_up = self._speed_ups.get(load.num_sequences.bit_length(), 1)
        self._speed_ups[load.num_sequences.bit_length()] = max(speed_up + (tokens - speed_up * passes) / _MEMORY, 1)
        return count

    def observe(self, load: Load, count: int, seconds: float) -> None:
        """The pass, with `count` more rows than `load`, took this long."""
        self._costs.observe(load, count, seconds)


class FixedBudget:
    """The number for the smallest key of `schedule` at or above the batch size, and none above every key."""

    def __init__(self, schedule: Mapping[int, int], *, is_tree: bool) -> None:
        self.is_tree = is_tree
        self._schedule = sorted(schedule.items())

    def max_drafts(self, load: Load) -> int:
        return next((count for size, count in self._schedule if size >= load.num_sequences), 0)

    def prices(self, load: Load) -> Prices:
        return Prices(token_seconds=0, floor=0, pass_seconds=0, prompt_row_seconds=0, is_fixed=True)

    def choose(self, load: Load, prices: Prices, probabilities: list[float], draft_seconds: float) -> int:
        return len(probabilities)

    def observe(self, load: Load, count: int, seconds: float) -> None:
        """It has nothing to learn."""
