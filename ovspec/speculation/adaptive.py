"""`auto`: the drafts and the row count that give the most tokens a second."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ovspec.speculation.chain import Chain
from ovspec.speculation.costs import Costs, DraftCosts
from ovspec.speculation.hit_rates import HitRates
from ovspec.speculation.policy import Policy
from ovspec.speculation.rest import Rest

_MAX_USUAL_DEPTH = 7
_PROBE_SHARE = 0.006  # of the time, spent on checking whether an idle draft model has become useful
_PROBE_STAKE = 0.05  # of an answer's time, the most that one such check may cost
_SHORT_ANSWER = 32  # tokens. An answer is expected to go on for this many more than it has
_UNREALISED = 0.5  # of a pass's fixed cost, the part that one of many requests should not count on sparing
_LONGEST_LOOK = 0.1  # of a step. A longer one has indexed a prompt, which happens once
_HYSTERESIS = 1.03
_WIDTH_MEMORY = 24  # steps


class _Width(NamedTuple):
    rows: int
    drafts: int  # of the likeliest; the other rows are padding
    cost: float
    profit: float


class Adaptive(Policy):
    """Prices a token at the time that one now takes, and buys each draft step and row that pays for itself.

    Changing the row count costs time too, so there is a usual width, from recent acceptance. A step
    leaves it only when its own drafts are good or bad enough to pay for the way out and back.
    """

    least_chance = 0.05

    def __init__(self, costs: Costs, acceptance: float | None, max_drafts: int) -> None:
        """`acceptance` is what to expect of the draft model at first, or None if there is none."""
        self.usual_depth = 0  # of the draft model alone
        self._usual_width = 0  # in drafts, which lookup may make more
        self._usual_profits = np.zeros(max_drafts + 1)  # lately, of each width against the best, for a lone request
        self._costs, self._has_model = costs, acceptance is not None
        self._rates = HitRates(memory=64, prior_weight=0.5)
        self._rates.record("first", acceptance or 0.0, 8)
        self._rates.record("later", acceptance or 0.0, 8)
        self._draft, self._max_drafts = DraftCosts(costs), max_drafts
        self._draft_steps = self._backlog = 0
        self._probe_credit = 0.0
        self._rest, self._is_resting = Rest(), False
        self._look = self._saving = 0.0  # what looking for one request's drafts costs; what this step's should save
        self._token_price = self._row_price = self._expected = 0.0
        self._first = self._later = 0.0
        self._last_rows = self._base_rows = self._chosen_rows = self._batch = 0

    def max_length(self, batch_size: int, other_rows: int) -> int | None:
        self._is_resting = self.usual_depth == 0 and self._rest.is_due(batch_size)
        if self._is_resting:
            return 0
        # Drafts share out a pass's fixed cost. A long prompt pays that anyway, so beside one they cannot gain.
        return 0 if self._costs.of_rows(other_rows) > 2 * self._costs.of_rows(batch_size) else None

    def begin(self, chains: Sequence[Chain], other_rows: int) -> Sequence[Chain]:
        self._batch, self._base_rows = len(chains), len(chains) + other_rows
        plain_price = self._find_usual_depth(sum(chain.start for chain in chains))
        ready: list[Chain] = []
        if self._has_model and (self.usual_depth or self._probe_credit >= 0):
            saving = plain_price - self._token_price if self.usual_depth else _PROBE_STAKE * plain_price
            ready = [chain for chain in chains if self._repays_backlog(chain, saving)]
        if not ready:
            self.usual_depth, self._token_price = 0, plain_price
        self._token_price *= self._realised_share()
        self._find_usual_width()
        wanted = [chain for chain in ready if self._model_adds_to_lookup(chain, self._first)]
        self._draft_steps = int(bool(wanted))
        self._backlog = sum(chain.backlog for chain in wanted if self._draft.of_backlog(chain.backlog))
        return wanted

    def _find_usual_depth(self, context: int) -> float:
        """Also sets the price of a token at that depth, and returns its price with no drafts."""
        costs, batch = self._costs, self._batch
        self._first = self._rates.rate("first", 0.0)
        self._later = self._rates.rate("later", self._first)
        tokens, chance, best, passes = 1.0, self._first, None, []
        for depth in range(min(_MAX_USUAL_DEPTH, self._max_drafts) + 1 if self._has_model else 1):
            passes.append(costs.of_rows(batch * (1 + depth)) + costs.of_attention(1 + depth, context))
            look = batch * self._look if depth and batch > 1 else 0.0  # which a batch with no drafts can rest from
            price = (passes[-1] + depth * self._draft.step + look) / (batch * tokens)
            option = (price / _HYSTERESIS if depth == self.usual_depth else price, price, depth)
            best = option if best is None else min(best, option)
            tokens, chance = tokens + chance, chance * self._later
        assert best is not None
        _, self._token_price, self.usual_depth = best
        self._row_price = (passes[-1] - passes[0]) / (batch * _MAX_USUAL_DEPTH)
        return passes[0] / batch

    def _realised_share(self) -> float:
        """One request's gain spares a pass's fixed cost only if the others gain too, or a newcomer takes its place."""
        fixed_share = self._costs.of_rows(1) / self._costs.of_rows(self._batch * (1 + self.usual_depth))
        return 1 - _UNREALISED * min(fixed_share, 1) * (1 - 1 / self._batch)

    def _repays_backlog(self, chain: Chain, saving: float) -> bool:
        """Whether the rest of the answer, at `saving` a token, pays for the model to read what it has not seen."""
        is_ending = chain.limit < self._max_drafts
        to_come = chain.limit if is_ending else _SHORT_ANSWER + chain.start - chain.track.prompt_length
        return self._draft.of_backlog(chain.backlog) <= max(to_come * saving, 0)

    def _find_usual_width(self) -> None:
        if self._batch > 1:
            self._usual_width = self.usual_depth
            return
        profits, width = self._usual_profits, max(self._usual_width, self.usual_depth)
        best = self.usual_depth + int(profits[self.usual_depth :].argmax())
        self._usual_width = best if profits[best] - profits[width] > self._costs.change / _WIDTH_MEMORY else width

    def _model_adds_to_lookup(self, chain: Chain, acceptance: float) -> bool:
        """Where lookup is nearly sure, the model can win only the rest."""
        hint = chain.hint()
        if hint is None or self.usual_depth == 0:
            return True
        return chain.chance * (1 - hint[1]) * acceptance * self._token_price * self._batch > self._draft.step

    def deepen(self, chains: Sequence[Chain]) -> Sequence[Chain]:
        if self.usual_depth == 0:
            return []
        # A lone chain's usual rows are paid for already; further ones also cost the change.
        is_usual = self._draft_steps < self._usual_width
        row_price = self._row_price
        if is_usual and self._batch == 1 and chains:
            row_price = self._price_over_padding(chains[0], self._draft_steps)
        overhead = self._draft.step + (0.0 if is_usual else self._costs.change)
        gains = {chain: chain.chance * self._later * self._token_price - row_price for chain in chains}
        wanted = [chain for chain in chains if gains[chain] > 0 and self._model_adds_to_lookup(chain, self._later)]
        if sum(gains[chain] for chain in wanted) <= overhead:
            return []
        self._draft_steps += 1
        return wanted

    def choose(self, chains: Sequence[Chain], draft_seconds: float) -> tuple[list[int], int]:
        self._time_drafting(draft_seconds)
        change, usual_rows = self._costs.change, self._base_rows + self._batch * self._usual_width
        offers = self._offers(chains)
        widths = self._appraise(chains, offers)
        if self._batch == 1:
            # No usual width can miss the best one by more than the way there and back.
            profits = np.array([width.profit for width in widths])
            regrets = np.maximum(profits - profits.max(), -2 * change)
            self._usual_profits += (regrets - self._usual_profits) / _WIDTH_MEMORY

        def after_changes(width: _Width) -> float:
            return width.profit - change * (width.rows != self._last_rows) - 1.01 * change * (width.rows != usual_rows)

        chosen = max(widths, key=after_changes)
        self._chosen_rows, self._saving = chosen.rows, after_changes(chosen) - after_changes(widths[0])
        self._expected = chosen.cost + change * (chosen.rows != self._last_rows)
        lengths = [0] * len(chains)
        for _, _, index in offers[: chosen.drafts]:
            lengths[index] += 1
        return lengths, chosen.rows

    def _time_drafting(self, seconds: float) -> None:
        if self._draft_steps:
            self._probe_credit = min(self._probe_credit, 0.0) - (0.0 if self.usual_depth else seconds)
            self._draft.observe(self._draft_steps, self._backlog, seconds / self._costs.drift)

    def _offers(self, chains: Sequence[Chain]) -> list[tuple[float, int, int]]:
        """Every draft, likeliest first, as minus its chance, its depth and its chain."""
        return sorted(
            (-chance, depth, index) for index, chain in enumerate(chains) for depth, chance in enumerate(chain.chances)
        )

    def _appraise(self, chains: Sequence[Chain], offers: Sequence[tuple[float, int, int]]) -> list[_Width]:
        """The best pass of each row count, from no drafts up. A draft has to pay for its attention; padding may not."""
        costs = self._costs
        padded = self._max_drafts if self._batch == 1 else self._batch * self._usual_width
        attention = sum(costs.of_attention(1, chain.start) for chain in chains)
        widths, drafts, worth = [], 0, 0.0
        for extra in range(max(len(offers), padded) + 1):
            if extra and not costs.pads_freely:
                attention = costs.of_attention(1 + extra, chains[0].start)  # such a runner holds one sequence
            if drafts == extra - 1 < len(offers):
                minus_chance, depth, index = offers[drafts]
                gain = -minus_chance * self._token_price
                price = self._price_over_padding(chains[index], depth)
                if gain > price:
                    drafts, worth, attention = drafts + 1, worth + gain, attention + price
            cost = costs.of_rows(self._base_rows + extra) + attention
            widths.append(_Width(self._base_rows + extra, drafts, cost, worth - cost))
        return widths

    def _price_over_padding(self, chain: Chain, depth: int) -> float:
        costs = self._costs
        if not costs.pads_freely:
            return 0.0
        return costs.of_attention(depth + 2, chain.start) - costs.of_attention(depth + 1, chain.start)

    def observe(self, chains: Sequence[Chain], rows: int, seconds: float, look_seconds: float) -> None:
        if chains and rows == self._chosen_rows and self._base_rows == self._batch:
            self._costs.observe(rows, self._expected, seconds)
        self._last_rows = rows
        if chains:
            look = min(look_seconds, _LONGEST_LOOK * seconds)
            self._look += 0.1 * (look / len(chains) / self._costs.drift - self._look)
            self._rest.note_look(self._batch, self._saving * self._costs.drift - look)
        if chains or self._is_resting:
            self._rest.note_step(seconds)
            self._probe_credit += _PROBE_SHARE * seconds
        if chains and self.usual_depth < 2:  # with no news of later drafts, expect them to be like the first
            self._rates.record("later", self._first, 0.25)
        for chain in chains:
            # Deeper guesses were made only where all looked well, and would flatter the average.
            guesses = chain.guesses[: max(self.usual_depth, 1)]
            for depth, (guess, actual) in enumerate(zip(guesses, chain.track.tokens[chain.start :], strict=False)):
                self._rates.record("later" if depth else "first", guess == actual, 1 if self.usual_depth else 4)
                if chain.tokens[depth] != actual:
                    break
