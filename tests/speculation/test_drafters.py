import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovspec.sampling.options import DecodingOptions
from ovspec.sampling.sampler import Sampler
from ovspec.speculation.adaptive import Adaptive
from ovspec.speculation.chain import Chain, Track
from ovspec.speculation.costs import Calibration, Costs, _typical
from ovspec.speculation.hit_rates import HitRates
from ovspec.speculation.lookup import SuffixAutomaton
from ovspec.speculation.policy import FixedLength
from ovspec.speculation.speculator import Speculator


def longest_match(text, query):
    for length in range(len(query), 0, -1):
        followers = {text[i + length] for i in range(len(text) - length) if text[i : i + length] == query[-length:]}
        if followers:
            return length, followers
    return 0, set(text)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.lists(st.integers(0, 4), max_size=5))
def test_the_automaton_finds_the_longest_match(text, drafts):
    automaton = SuffixAutomaton()
    for token in text:
        automaton.append(token)
    match = automaton.match()
    for count in range(len(drafts) + 1):
        assert (match.length, set(automaton.continuations(match))) == longest_match(text, text + drafts[:count])
        match = automaton.after(match, drafts[count]) if count < len(drafts) else match


def test_the_schedule_takes_the_smallest_key_at_or_above():
    policy = FixedLength({8: 2, 4: 4, 32: 1})
    assert [policy.max_length(size, 0) for size in (1, 4, 5, 8, 9, 32, 33)] == [4, 4, 2, 2, 1, 1, 0]


class Oracle:
    """A draft model that is right as often as it is told to be."""

    def __init__(self, text):
        self.text, self.accuracy, self.steps, self.random = text, 0.0, 0, random.Random(0)
        self.unread = 0

    def backlog(self, track):
        return self.unread

    def extend(self, chains, deepen):
        self.unread = 0
        while chains:
            self.steps += 1
            for chain in chains:
                is_right = self.random.random() < self.accuracy
                chain.add_guess(self.text[chain.start + len(chain.tokens)] if is_right else -1, 0.6)
            chains = deepen([chain for chain in chains if not chain.is_full])


class Simulation:
    """The policy on a device whose costs are known, with no clock."""

    STEP = 0.05

    def __init__(self, row_cost, text=None, change=0.3, attention=0.0, pads_freely=True):
        self.text = text or list(range(20_000))
        self.oracle, self.row_cost, self.change = Oracle(self.text), row_cost, change
        passes = [1, 1 + row_cost, 1 + 15 * row_cost]
        calibration = Calibration([1, 2, 16], passes, [1, 2, 16], [0, attention, 15 * attention], change)
        costs = Costs(calibration, pads_freely=pads_freely)
        self.policy = Adaptive(costs, None if text else 0.5, 15)
        choose = self.policy.choose
        self.policy.choose = lambda chains, _: choose(chains, self.oracle.steps * self.STEP)
        self.speculator = Speculator(None if text else self.oracle, True, self.policy)
        self.track = Track(self.text[:50], 50, Sampler(DecodingOptions(), 50))

    def speed(self, accuracy, steps=400):
        """Against plain decoding."""
        self.oracle.accuracy, tokens, seconds, last = accuracy, self.track.tokens, 0.0, 1
        start = len(tokens)
        for _ in range(steps):
            self.oracle.steps = 0
            (drafts,), rows = self.speculator.propose([(self.track, 15)], 1, 0)
            for draft in [*drafts, None]:
                tokens.append(self.text[len(tokens)])
                if draft != tokens[-1]:
                    break
            cost, last = 1 + (rows - 1) * self.row_cost + self.change * (rows != last), rows
            self.speculator.observe(rows, cost)
            seconds += cost + self.oracle.steps * self.STEP
        return (len(tokens) - start) / seconds


@pytest.mark.parametrize("row_cost", [0.0, 0.05, 0.3, 1.0])
@pytest.mark.parametrize("accuracy", [0.0, 0.2, 0.5, 0.8])
def test_auto_is_near_the_best_fixed_length_and_never_much_below_plain(row_cost, accuracy):
    best = max(sum(accuracy**i for i in range(k + 1)) / (1 + k * (row_cost + Simulation.STEP)) for k in range(8))
    assert Simulation(row_cost).speed(accuracy, 1500) >= max(0.97, 0.93 * best)


def test_auto_gives_up_on_a_bad_model_and_comes_back():
    simulation = Simulation(0.1)
    simulation.speed(0.0)
    assert simulation.policy.usual_depth == 0
    assert simulation.speed(0.8) > 1.6


@pytest.mark.parametrize(("pads_freely", "is_verified"), [(True, False), (False, True)])
def test_a_poor_draft_gives_way_to_padding_only_where_that_spares_its_attention(pads_freely, is_verified):
    simulation = Simulation(0.01, change=1, attention=1e-4, pads_freely=pads_freely)
    simulation.speed(0.8, 200)
    chain = Chain(simulation.track, 15, HitRates(200, 6))
    simulation.policy.begin([chain], 0)
    chain.tokens, chain.chances = [1, 2], [0.9, 0.01]
    (length,), rows = simulation.policy.choose([chain], 0)
    assert rows > 3
    assert length == 1 + is_verified


def test_the_draft_model_reads_a_long_prompt_only_once_the_answer_can_repay_it():
    simulation = Simulation(0.1)
    simulation.oracle.unread = 5000
    assert simulation.speed(0.8, 20) == pytest.approx(1) and simulation.oracle.unread
    simulation.speed(0.8, 200)
    assert not simulation.oracle.unread

    for tokens_left, is_read in ((3, False), (15, True)):
        simulation = Simulation(0.1)
        simulation.oracle.unread = 500
        simulation.speculator.propose([(simulation.track, tokens_left)], 1, 0)
        assert (simulation.oracle.unread == 0) == is_read


def test_auto_drafts_nothing_into_a_pass_that_a_prompt_fills():
    simulation = Simulation(0.05)
    simulation.speed(0.8, 50)
    assert simulation.speculator.propose([(simulation.track, 15)], 2, 400) == ([[]], 0)
    assert simulation.speculator.propose([(simulation.track, 15)], 2, 3)[0][0]


@pytest.mark.parametrize(("chance", "length"), [(0.54, 0), (0.8, 1)])
def test_one_of_many_requests_needs_a_likelier_draft_than_its_share_of_the_pass_suggests(chance, length):
    # A sixteenth of this pass costs 0.11 and a row 0.05, which alone would make a chance of 0.46 enough.
    simulation = Simulation(0.05, list(range(100)), change=0)
    chains = [Chain(simulation.track, 15, HitRates(200, 6)) for _ in range(16)]
    simulation.policy.begin(chains, 0)
    chains[0].tokens, chains[0].chances = [1], [chance]
    assert simulation.policy.choose(chains, 0)[0][0] == length


def steps_that_look(policy, batch_size, steps, chances=()):
    """Which of these steps of 1 s look for drafts. A look takes 0.03 s, and finds drafts with these chances."""
    looks, track = [], Track([0] * 50, 50, Sampler(DecodingOptions(), 50))
    for step in range(steps):
        chains, rows = [], batch_size
        if policy.max_length(batch_size, 0) != 0:
            looks.append(step)
            chains = [Chain(track, 15, HitRates(200, 6)) for _ in range(batch_size)]
            policy.begin(chains, 0)
            chains[0].tokens, chains[0].chances = [1] * len(chances), list(chances)
            rows = policy.choose(chains, 0)[1]
        policy.observe(chains, rows, 1.0, 0.03)
    return looks


def test_a_batch_rests_from_looks_that_find_nothing_until_one_does():
    policy = Simulation(0.01, list(range(100)), change=0).policy
    looks = steps_that_look(policy, 4, 200)
    assert 0.03 * len(looks) < 0.005 * 200 and max(np.diff(looks)) <= 17
    looks = steps_that_look(policy, 4, 40, [0.99, 0.98, 0.97])
    assert looks[0] <= 17 and looks == list(range(looks[0], 40))


def test_a_lone_request_never_rests_and_a_batch_wakes_when_its_size_changes():
    policy = Simulation(0.01, list(range(100)), change=0).policy
    assert len(steps_that_look(policy, 1, 20)) == 20
    assert steps_that_look(policy, 4, 3) == [0]
    assert steps_that_look(policy, 3, 3) == [0]


def test_calibration_sees_through_drift_and_one_lucky_call():
    truth = np.array([[15.0 + rows, 10.0 + rows] for rows in range(8)])
    rounds = np.array([truth * pace for pace in (1.3, 1.0, 1.6, 1.2, 1.1)])
    rounds[1, 2] *= 0.7
    rounds[3, 0] *= 3
    assert _typical(rounds) == pytest.approx(truth)


def test_lookup_goes_wide_on_a_copy_and_stays_out_of_noise():
    assert Simulation(0.1, list(range(40)) * 400).speed(0) > 5
    noise = random.Random(0)
    assert Simulation(0.3, [noise.randrange(30) for _ in range(2000)]).speed(0) > 0.98
