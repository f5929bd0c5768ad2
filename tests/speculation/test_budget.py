"""The real drafters and budget, on a simulated device."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from ovspec.speculation import draft_model, speculator
from ovspec.speculation.budget import Budget, FixedBudget
from ovspec.speculation.cost_model import BatchShape, CostModel
from ovspec.speculation.lookup import LookupDrafter
from ovspec.speculation.profiling import PassProfile, typical
from simulation import WRONG, Clock, Oracle, sequence_of


def table(row_cost, change=0.0, scale=1.0):
    passes = [scale * (1 + (rows - 1) * row_cost) for rows in (1, 2, 16)]
    return PassProfile(rows=[1, 2, 16], passes=passes, attention=0, row_attention=0, reshape=change)


class Simulation:
    def __init__(self, monkeypatch, row_cost, change=0.0, text=None, prompt_length=8, batch_size=1, **more):
        self.clock, self.row_cost, self.change = Clock(), row_cost, change
        for module in (draft_model, speculator):
            monkeypatch.setattr(module, "time", self.clock)
        self.text = text or list(range(20_000))
        self.oracle = Oracle(self.text, self.clock)
        manifest = SimpleNamespace(draft=SimpleNamespace(acceptance=0.5))
        bundle = SimpleNamespace(config=SimpleNamespace(vocab_size=2 * WRONG), manifest=manifest)
        models = SimpleNamespace(draft=self.oracle, spec=SimpleNamespace(bundle=bundle), draft_runs_trees=True)
        self.stale = []
        cost_model = CostModel(more.get("profile") or table(row_cost, change), lambda: self.stale.append(True))
        budget = more.get("budget") or Budget(cost_model, more.get("max_drafts", 15), is_tree=more.get("is_tree", True))
        drafter = LookupDrafter() if text else draft_model.ModelDrafter(models)
        self.speculator = speculator.Speculator([drafter], budget, 10**9)
        self.sequences = [sequence_of(self.text[:prompt_length]) for _ in range(batch_size)]
        for salt, sequence in enumerate(self.sequences):
            sequence.cache_scope = str(salt)
        self.rows = [batch_size]

    def propose(self, prompt_rows=0):
        size = len(self.sequences)
        return self.speculator.propose(self.sequences, BatchShape(size, size + prompt_rows, 0))

    def speed(self, accuracy=0.0, steps=400, second_accuracy=0.0):
        """Against plain decoding."""
        self.oracle.accuracy, self.oracle.second_accuracy = accuracy, second_accuracy
        size, started, tokens = len(self.sequences), self.clock.now, 0
        for _ in range(steps):
            trees, rows = self.propose()
            for sequence in self.sequences:
                rest = self.text[len(sequence.tokens) :][:40]
                count = 1 + (len(trees[sequence].follow(rest)) if sequence in trees else 0)
                sequence.tokens += rest[:count]
                tokens += count
            rows = rows or size
            seconds = 1 + (rows - 1) * self.row_cost + self.change * (rows != self.rows[-1])
            self.rows.append(rows)
            self.clock.now += seconds
            self.speculator.learn(BatchShape(size, size, 0), rows, seconds)
        return tokens / size * (1 + (size - 1) * self.row_cost) / (self.clock.now - started)


@pytest.fixture
def simulate(monkeypatch):
    return lambda *arguments, **options: Simulation(monkeypatch, *arguments, **options)


def test_the_schedule_takes_the_smallest_key_at_or_above():
    budget = FixedBudget({8: 2, 4: 4, 32: 1}, is_tree=False)
    assert [budget.max_drafts(BatchShape(size, size, 0)) for size in (1, 4, 5, 8, 9, 32, 33)] == [4, 4, 2, 2, 1, 1, 0]


@pytest.mark.parametrize("change", [0.0, 0.4])
@pytest.mark.parametrize("row_cost", [0.0, 0.05, 0.3, 1.0])
@pytest.mark.parametrize("accuracy", [0.0, 0.2, 0.5, 0.8])
def test_auto_is_near_the_best_fixed_chain_and_never_much_below_plain(simulate, row_cost, accuracy, change):
    best = max(sum(accuracy**i for i in range(k + 1)) / (1 + k * (row_cost + Oracle.PASS_SECONDS)) for k in range(8))
    assert simulate(row_cost, change).speed(accuracy, 1500) >= max(0.97, 0.93 * best)


@pytest.mark.parametrize("accuracy", [0.0, 0.3, 0.8])
def test_drafts_do_not_lose_where_they_pull_in_more_experts_than_the_profiles_tokens_did(simulate, accuracy):
    assert simulate(0.45, profile=table(0.13)).speed(accuracy, 1500) >= (1.15 if accuracy > 0.5 else 0.97)


@pytest.mark.parametrize("batch_size", [4, 16])
def test_a_useless_model_costs_a_batch_little(simulate, batch_size):
    assert simulate(0.05, batch_size=batch_size).speed(0.0, 600) > 0.98


def test_a_tree_beats_a_chain_where_rows_are_cheap_and_runners_up_are_right(simulate):
    tree, chain = (simulate(0.01, is_tree=is_tree).speed(0.5, 800, 0.3) for is_tree in (True, False))
    assert tree > 1.25 * chain


@pytest.mark.parametrize("is_tree", [False, True])
def test_a_fixed_number_is_always_drafted(simulate, is_tree):
    simulation = simulate(1.0, budget=FixedBudget({1: 5}, is_tree=is_tree))
    simulation.speed(0.0, 50, 0.3)
    assert set(simulation.rows[1:]) == {6}
    assert simulation.propose()[0][simulation.sequences[0]].is_chain != is_tree


def test_rows_that_cost_nothing_are_filled(simulate):
    simulation = simulate(0.0, max_drafts=7)
    simulation.speed(0.6, 200, 0.2)
    assert np.mean(simulation.rows[1:]) > 7.8


def test_auto_gives_up_on_a_bad_model_and_comes_back(simulate):
    simulation = simulate(0.1)
    simulation.speed(0.0)
    assert set(simulation.rows[-100:]) == {1}
    assert simulation.speed(0.8) > 1.6


def test_the_width_is_steady_only_where_a_change_costs_time(simulate):
    noise = random.Random(0)
    text = [token for start in noise.choices(range(0, 100, 5), k=3000) for token in range(start, start + 5)]
    changes = []
    for change in (0.0, 0.5):
        simulation = simulate(0.05, change, text)
        simulation.speed()
        changes.append(np.count_nonzero(np.diff(simulation.rows)))
    assert changes[1] < changes[0] / 4


def test_the_draft_model_reads_a_long_prompt_only_once_the_answer_can_repay_it(simulate):
    simulation = simulate(0.1, prompt_length=5000)
    assert simulation.speed(0.8, 20) == pytest.approx(1) and not simulation.oracle.rows_read
    simulation.speed(0.8, 200)
    assert simulation.oracle.rows_read > 5000

    for tokens_left, is_read in ((3, False), (30, True)):
        simulation = simulate(0.1, prompt_length=500)
        simulation.sequences[0].max_new_tokens = tokens_left
        simulation.propose()
        assert bool(simulation.oracle.rows_read) == is_read


def test_auto_drafts_nothing_into_a_pass_that_a_prompt_fills(simulate):
    simulation = simulate(0.05)
    simulation.speed(0.8, 50)
    assert simulation.propose(prompt_rows=400) == ({}, 0)
    assert simulation.propose(prompt_rows=3)[0]


@pytest.mark.parametrize(("probabilities", "count"), [([0.4], 0), ([0.9, 0.5, 0.4], 2)])
def test_one_of_many_requests_needs_a_likely_draft(probabilities, count):
    # A sixteenth of this pass costs 0.11 and a row 0.05, so a draft pays from a probability of 0.46.
    budget, shape = Budget(CostModel(table(0.05)), 15, is_tree=True), BatchShape(16, 16, 0)
    assert budget.choose(shape, budget.step_costs(shape), probabilities, 0) == count


def test_a_batch_pauses_drafting_that_finds_nothing_until_it_finds_some_or_its_size_changes():
    budget = Budget(CostModel(table(0.01)), 15, is_tree=True)

    def drafting_steps(size, steps, probabilities=()):
        shape, found = BatchShape(size, size, 0), []
        for step in range(steps):
            if budget.max_drafts(shape):
                found.append(step)
                budget.choose(shape, budget.step_costs(shape), list(probabilities), 0.03)
        return found

    assert len(drafting_steps(1, 20)) == 20
    assert 0.03 * len(drafting_steps(4, 400)) < 0.005 * 400
    after_a_find = drafting_steps(4, 40, [0.99, 0.98])
    assert after_a_find[0] <= 17 and after_a_find == list(range(after_a_find[0], 40))
    drafting_steps(4, 100)
    assert drafting_steps(3, 3) == [0]


def test_lookup_goes_wide_on_a_copy_and_stays_out_of_noise(simulate):
    assert simulate(0.1, 0.3, list(range(40)) * 400).speed() > 5
    noise = random.Random(0)
    assert simulate(0.3, 0.3, [noise.randrange(30) for _ in range(2000)]).speed() > 0.98


@pytest.mark.parametrize("believed_row_cost", [0.02, 0.3, 1.5])
def test_a_wrong_cost_table_corrects_itself(simulate, believed_row_cost):
    misled = simulate(0.06, profile=table(believed_row_cost, scale=1.3))
    misled.speed(0.7, 400, 0.15)
    found = misled.speed(0.7, 1500, 0.15)
    assert found > 0.95 * simulate(0.06).speed(0.7, 1500, 0.15)


@pytest.mark.parametrize(("scale", "is_stale"), [(2.0, True), (1.1, False), (0.5, False)])
def test_a_table_from_a_busy_machine_is_given_up_and_one_from_an_idle_machine_is_not(simulate, scale, is_stale):
    simulation = simulate(0.05, profile=table(0.05, scale=scale))
    simulation.speed(0.6, 40)
    assert bool(simulation.stale) == is_stale


def test_profiling_sees_through_drift_and_one_lucky_call():
    truth = np.array([[15.0 + rows, 10.0 + rows] for rows in range(8)])
    rounds = np.array([truth * pace for pace in (1.3, 1.0, 1.6, 1.2, 1.1)])
    rounds[1, 2] *= 0.7
    rounds[3, 0] *= 3
    assert typical(rounds) == pytest.approx(truth)
