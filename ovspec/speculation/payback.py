"""When a draft model's next pass is worth its time, and when it should read text that it has not seen."""

from ovspec.speculation.drafter import Draft, Prices

_PROBE_SHARE = 0.005  # of the time, spent on checking whether an idle model has become useful
_PROBE_STAKE = 0.05  # of an answer's time, the most that one such check may cost
_SHORT_ANSWER = 32  # tokens. An answer is expected to go on for this many more than it has
_GUESSED_SHARE = 1 / 12  # of the target's time, until the model has been timed
_ROW_SHARE = 0.15  # of a one-row pass, what each further row costs
_FEW_ROWS = 16  # a step's usual backlog, which is no investment
_TIMING_MEMORY = 8  # passes


def expected_gain(draft: Draft, node: int, accuracy: float, floor: float) -> float:
    """The tokens to expect from a model's guesses after `node`, less the price of their rows."""
    return expected_excess(draft.tree.probabilities[node], accuracy, floor) * (1 - draft.tree.explained(node))


def expected_excess(probability: float, accuracy: float, floor: float) -> float:
    if probability <= floor:
        return 0.0
    # Only guesses above the floor are verified. This is their mean excess, if confidence has a beta distribution.
    return probability * accuracy * (1 - floor / probability) ** (1 / accuracy)


class Payback:
    def __init__(self) -> None:
        self.is_probing = False
        self._probe_credit = 0.0  # seconds
        self._pass_seconds: dict[int, float] = {}  # by the power of two of the nodes that it expands
        self._backlog_row_seconds = 0.0

    def row_price(self, prices: Prices) -> float:
        """The gain that each node in a pass must bring."""
        return _ROW_SHARE * self._seconds(1, prices) / prices.token_seconds

    def net_seconds(self, gains: list[float], prices: Prices) -> float:
        """What a pass with a row for each gain would save."""
        return sum(gains) * prices.token_seconds - self._seconds(len(gains), prices)

    def saving(self, gains: list[float], prices: Prices) -> float:
        """The seconds for each token that starting on these sequences is worth: 0 if the model should stay idle."""
        net_seconds = self.net_seconds(gains, prices)
        self._probe_credit = min(self._probe_credit + _PROBE_SHARE * prices.pass_seconds, 0.0)
        self.is_probing = net_seconds <= 0 and self._probe_credit == 0
        return _PROBE_STAKE * prices.token_seconds if self.is_probing else max(net_seconds, 0) / len(gains)

    def repays(self, draft: Draft, backlog: int, saving: float, prices: Prices) -> bool:
        """Whether the rest of the answer pays for reading `backlog` tokens."""
        if backlog <= _FEW_ROWS:
            return True
        row_seconds = self._backlog_row_seconds or _GUESSED_SHARE * prices.prompt_row_seconds
        expected_tokens = min(draft.text.num_remaining, _SHORT_ANSWER + draft.start - draft.text.prompt_length)
        return backlog * row_seconds <= expected_tokens * saving

    def record_pass(self, num_nodes: int, backlog: int, seconds: float) -> None:
        if self.is_probing:
            self._probe_credit -= seconds
        size = num_nodes.bit_length()
        if backlog > _FEW_ROWS * num_nodes:
            self._backlog_row_seconds = max(seconds - self._pass_seconds.get(size, 0), seconds / 2) / backlog
            return
        # A first call, or a busy moment, can take many times as long. It must not put the model to sleep.
        known = min(self._pass_seconds.get(size, seconds), 2 * seconds)
        self._pass_seconds[size] = known + (min(seconds, 2 * known) - known) / _TIMING_MEMORY

    def _seconds(self, num_nodes: int, prices: Prices) -> float:
        return self._pass_seconds.get(num_nodes.bit_length()) or _GUESSED_SHARE * prices.pass_seconds
