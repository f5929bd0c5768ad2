"""How much to draft. `Budget` and `FixedBudget` choose the target's rows, and `DraftModelBudget` a model's passes."""

import math
from collections.abc import Mapping
from itertools import accumulate

from ovspec.speculation.cost_model import BatchShape, CostModel, StepCosts
from ovspec.speculation.drafter import SequenceView

_SPEEDUP_MEMORY = 32  # steps
_USUAL_DRAFTS = 4  # for each sequence, over which the cost of a row is averaged
_SUSPECT_MIN_PROBABILITY = 0.5  # where a draft needs more than this, the cost of rows may be overestimated

# For a batch's drafting, in passes of the target.
_BATCH_PROBE_SHARE = 0.003
_BATCH_MAX_SAVINGS = 0.5 + _BATCH_PROBE_SHARE  # half a pass, and the next step's share
_BATCH_MAX_DEBT = 16 * _BATCH_PROBE_SHARE  # so it pauses for at most 16 steps
_BATCH_MAX_CHARGE = 0.05  # any more went to a draft model or a new prompt, which are weighed elsewhere

_WIDTH_MEMORY = 24  # steps
_PULL_TO_USUAL = 1.01  # of a reshape, so that a step with no preference goes back to the usual width

# For a draft model.
_MODEL_PROBE_SHARE = 0.005  # of the time
_MAX_PROBE_COST = 0.05  # of an answer's time
_MIN_EXPECTED_TOKENS = 32  # an answer is expected to go on for this many more than it has
_ASSUMED_MODEL_SHARE = 1 / 12  # of the target's time, until the model has been timed
_MODEL_ROW_SHARE = 0.15  # of a one-row pass, what each further row costs
_USUAL_UNCACHED = 16  # tokens that a step commonly leaves it to read. More are a prefill
_TIMING_MEMORY = 8  # passes


class _ProbeCredit:
    """The rule for work that has stopped paying: each step earns it a little time, and it runs when out of debt."""

    def __init__(self, max_savings: float = 0.0, max_debt: float = math.inf) -> None:
        self._max_savings = max_savings
        self._max_debt = max_debt
        self._balance = 0.0

    @property
    def allows_run(self) -> bool:
        return self._balance >= 0

    def add(self, amount: float) -> None:
        """Time that was earned or saved, or if negative, spent."""
        self._balance = min(max(self._balance + amount, -self._max_debt), self._max_savings)


class Budget:
    """Values a token at the time that one now takes, and verifies the likeliest drafts for as long as they pay."""

    def __init__(self, cost_model: CostModel, max_drafts: int, *, is_tree: bool) -> None:
        self.is_tree = is_tree
        self._cost_model = cost_model
        self._max_drafts = max_drafts
        self._width = _SteadyWidth(cost_model.reshape_seconds)
        self._speedups: dict[int, float] = {}  # over plain decoding, lately, by the power of two of the batch size
        # Drafting takes host time for every request of a batch, whether or not it finds anything.
        self._credit = _ProbeCredit(_BATCH_MAX_SAVINGS, _BATCH_MAX_DEBT)
        self._batch_size = 1

    def max_drafts(self, shape: BatchShape) -> int:
        """For each sequence. Ask once in each step."""
        if shape.num_sequences != self._batch_size:
            self._width.restart(shape.num_sequences / self._batch_size)
            self._credit = _ProbeCredit(_BATCH_MAX_SAVINGS, _BATCH_MAX_DEBT)
            self._batch_size = shape.num_sequences
        if self._is_mostly_prefill(shape) or self._skips_this_step():
            self._width.current = 0
            return 0
        return self._max_drafts

    def step_costs(self, shape: BatchShape) -> StepCosts:
        size = shape.num_sequences
        pass_seconds = self._cost_model.plain_seconds(shape)
        token_seconds = pass_seconds / size / self._speedups.get(size.bit_length(), 1)
        extras = self._cost_model.extra_seconds(shape, _USUAL_DRAFTS * size)
        row_seconds = max(extras[-1], 0) / max(len(extras) - 1, 1)
        min_probability = row_seconds / token_seconds

        can_explore = size == 1 and not self._width.current and not self._cost_model.reshape_seconds
        if can_explore and min_probability > _SUSPECT_MIN_PROBABILITY:
            self._cost_model.explore()
        if self._width.usual:  # some rows are paid for anyway, as padding
            min_probability /= 2
        return StepCosts(token_seconds, min_probability, pass_seconds, self._cost_model.prefill_row_seconds())

    def choose(self, shape: BatchShape, costs: StepCosts, probabilities: list[float], drafting_seconds: float) -> int:
        """The rows to add, for drafts of these falling probabilities. Any beyond them are padding."""
        padding = [0.0] * (self._width.widest - len(probabilities))
        # Each by the number of rows: the tokens to expect, the time that it adds, and the time that it saves in all.
        gains = list(accumulate(probabilities + padding, initial=0.0))
        extras = self._cost_model.extra_seconds(shape, len(gains) - 1)
        savings = [gain * costs.token_seconds - extra for gain, extra in zip(gains, extras, strict=False)]
        count = self._width.choose(savings)

        saved = max(savings[count], savings[self._width.usual], 0) / costs.pass_seconds
        spent = min(drafting_seconds / costs.pass_seconds, _BATCH_MAX_CHARGE)
        self._credit.add(saved - spent)

        tokens = 1 + gains[count] / shape.num_sequences
        passes = 1 + (extras[count] + min(drafting_seconds, costs.pass_seconds)) / costs.pass_seconds
        size_class = shape.num_sequences.bit_length()
        speedup = self._speedups.get(size_class, 1)
        self._speedups[size_class] = max(speedup + (tokens - speedup * passes) / _SPEEDUP_MEMORY, 1)
        return count

    def observe(self, shape: BatchShape, num_drafts: int, seconds: float) -> None:
        """The pass, with `num_drafts` more rows than `shape`, took this long."""
        self._cost_model.observe(shape, num_drafts, seconds)

    def _is_mostly_prefill(self, shape: BatchShape) -> bool:
        """Drafts share out a pass's fixed cost. A long prompt pays that anyway, so beside one they cannot gain."""
        decode_only = shape._replace(num_rows=shape.num_sequences)
        return self._cost_model.plain_seconds(shape) > 2 * self._cost_model.plain_seconds(decode_only)

    def _skips_this_step(self) -> bool:
        if self._batch_size == 1:
            return False
        self._credit.add(_BATCH_PROBE_SHARE)
        return not self._credit.allows_run


class FixedBudget:
    """The number for the smallest key of `schedule` at or above the batch size, and none above every key."""

    def __init__(self, schedule: Mapping[int, int], *, is_tree: bool) -> None:
        self.is_tree = is_tree
        self._schedule = sorted(schedule.items())

    def max_drafts(self, shape: BatchShape) -> int:
        return next((count for size, count in self._schedule if size >= shape.num_sequences), 0)

    def step_costs(self, shape: BatchShape) -> StepCosts:
        return StepCosts(token_seconds=0, min_probability=0, pass_seconds=0, prefill_row_seconds=0, is_fixed=True)

    def choose(self, shape: BatchShape, costs: StepCosts, probabilities: list[float], drafting_seconds: float) -> int:
        return len(probabilities)

    def observe(self, shape: BatchShape, num_drafts: int, seconds: float) -> None:
        """It has nothing to learn."""


class _SteadyWidth:
    """Chooses the width: a pass's rows of drafts and padding. On OpenVINO, changing it costs a reshape.

    So it keeps to the width that has lately been best, unless a step's own drafts pay for the way out and back.
    """

    def __init__(self, reshape_seconds: float) -> None:
        self.current = 0
        self.usual = 0
        self._reshape_seconds = reshape_seconds
        self._regrets: list[float] = []  # by width: how much less it has lately saved than each step's best

    @property
    def widest(self) -> int:
        """The widths up to this one need their savings, even if they would only be padding."""
        return len(self._regrets) - 1

    def restart(self, scale: float) -> None:
        """The batch has changed in size by this factor, and so has the pass."""
        self.usual = round(self.usual * scale)
        self.current = self.usual
        self._regrets = [0.0] * (self.usual + 1) if self._reshape_seconds else []

    def choose(self, savings: list[float]) -> int:
        best = max(savings)
        if not self._reshape_seconds:
            self.current = savings.index(best)
            return self.current
        self._learn(savings, best)

        def after_reshapes(width: int) -> float:
            reshapes = (width != self.current) + _PULL_TO_USUAL * (width != self.usual)
            return savings[width] - self._reshape_seconds * reshapes

        self.current = max(range(len(savings)), key=after_reshapes)
        return self.current

    def _learn(self, savings: list[float], best: float) -> None:
        # A width that is new has so far been no better than the widest.
        widest_regret = self._regrets[-1] if self._regrets else 0.0
        earlier = self._regrets + [widest_regret] * (len(savings) - len(self._regrets))
        # No usual width can miss the best by more than the way there and back.
        regrets = [min(best - saving, 2 * self._reshape_seconds) for saving in savings]
        self._regrets = [old + (new - old) / _WIDTH_MEMORY for old, new in zip(earlier, regrets, strict=False)]
        least = min(self._regrets)
        if self.usual >= len(savings) or self._regrets[self.usual] - least > self._reshape_seconds / _WIDTH_MEMORY:
            self.usual = self._regrets.index(least)


class DraftModelBudget:
    """Whether a draft model's next pass, or its prefill, is worth the time. Gains are in tokens, one for each row."""

    def __init__(self) -> None:
        self.is_probing = False  # whether it runs in this step only to see if it has become useful
        self._credit = _ProbeCredit()  # in seconds
        self._pass_seconds: dict[int, float] = {}  # by the power of two of the nodes that it expands
        self._prefill_row_seconds = 0.0

    def min_gain(self, costs: StepCosts) -> float:
        """What a node must bring to pay for its row in the model's pass."""
        return _MODEL_ROW_SHARE * self._seconds(1, costs) / costs.token_seconds

    def net_seconds(self, gains: list[float], costs: StepCosts) -> float:
        """What a pass with these rows would save."""
        return sum(gains) * costs.token_seconds - self._seconds(len(gains), costs)

    def saving_per_token(self, gains: list[float], costs: StepCosts) -> float:
        """The seconds that starting on these sequences is worth, or 0 if the model should idle. Ask once a step."""
        net_seconds = self.net_seconds(gains, costs)
        self._credit.add(_MODEL_PROBE_SHARE * costs.pass_seconds)
        self.is_probing = net_seconds <= 0 and self._credit.allows_run
        if self.is_probing:
            return _MAX_PROBE_COST * costs.token_seconds
        return max(net_seconds, 0) / len(gains)

    def prefill_pays(self, sequence: SequenceView, num_uncached: int, saving: float, costs: StepCosts) -> bool:
        """Whether the rest of the answer, at this saving per token, pays for reading `num_uncached` tokens."""
        if num_uncached <= _USUAL_UNCACHED:
            return True
        row_seconds = self._prefill_row_seconds or _ASSUMED_MODEL_SHARE * costs.prefill_row_seconds
        num_generated = len(sequence.tokens) - sequence.prompt_length
        expected_tokens = min(sequence.num_remaining, _MIN_EXPECTED_TOKENS + num_generated)
        return num_uncached * row_seconds <= expected_tokens * saving

    def observe(self, num_nodes: int, num_uncached: int, seconds: float) -> None:
        """The model took this long to read `num_uncached` tokens and expand `num_nodes`."""
        if self.is_probing:
            self._credit.add(-seconds)
        size_class = num_nodes.bit_length()
        if num_uncached > _USUAL_UNCACHED * num_nodes:
            prefill_seconds = max(seconds - self._pass_seconds.get(size_class, 0), seconds / 2)
            self._prefill_row_seconds = prefill_seconds / num_uncached
            return
        # A first call, or a busy moment, can take many times as long. It must not put the model to sleep.
        known = min(self._pass_seconds.get(size_class, seconds), 2 * seconds)
        self._pass_seconds[size_class] = known + (min(seconds, 2 * known) - known) / _TIMING_MEMORY

    def _seconds(self, num_nodes: int, costs: StepCosts) -> float:
        return self._pass_seconds.get(num_nodes.bit_length()) or _ASSUMED_MODEL_SHARE * costs.pass_seconds
