"""The scheduler alone, over a cache of four-token blocks with no model."""

import pytest

from ovspec import InferenceError
from ovspec.pipelines.scheduler import Scheduler
from ovspec.speculation.tree import ROOT, DraftTree
from simulation import BLOCK_SIZE, EmptyRunner, sequence_of


class Rig:
    def __init__(self, prompt_lengths, token_budget=512, **options):
        self.runner, self.released = EmptyRunner(**options), []
        self.scheduler = Scheduler(self.runner, self.released.append)
        self.scheduler.token_budget = token_budget
        self.sequences = [sequence_of([index] * length) for index, length in enumerate(prompt_lengths)]
        for sequence in self.sequences:
            self.scheduler.add(sequence)

    def add(self, prompt):
        self.sequences.append(sequence_of(prompt))
        self.scheduler.add(self.sequences[-1])
        return self.sequences[-1]

    def step(self):
        """The tokens that each sequence had in it."""
        batch = self.scheduler.schedule()
        for sequence, output in zip(batch, self.runner.forward([s.next_input() for s in batch]), strict=True):
            sequence.accept(output)
            self.runner.commit(sequence.cache, *sequence.rows_to_keep())
        return [sequence.num_scheduled if sequence in batch else 0 for sequence in self.sequences]


def test_a_long_prompt_goes_in_chunks_that_leave_room_for_the_others_and_their_drafts():
    rig = Rig([3, 40], token_budget=20)
    assert [rig.step() for _ in range(4)] == [[3, 13], [1, 15], [1, 12], [1, 1]]


@pytest.mark.parametrize("long_prompts", [1, 5])
def test_a_short_prompt_does_not_wait_for_long_ones(long_prompts):
    rig = Rig([4000] * long_prompts, token_budget=288)
    rig.step()
    short = rig.add([99] * 30)
    rig.step()
    assert short.num_generated == 1
    assert len(rig.scheduler.running) == 2  # the other long ones take no room yet


def test_a_prompt_that_is_mostly_cached_counts_as_short():
    rig = Rig([3000], token_budget=288)
    while not rig.sequences[0].num_generated:
        rig.step()
    rig.add([1] * 2000)
    rig.step()
    next_turn = rig.add([0] * 3000 + [99] * 30)
    rig.step()
    assert next_turn.num_generated == 1


@pytest.mark.parametrize("short_length", [30, 150, 400])
def test_long_prompts_are_not_starved_by_a_stream_of_short_ones(short_length):
    rig = Rig([4000, 4000], token_budget=288)
    for step in range(70):  # each long one needs 14 passes alone
        for index in range(4):
            rig.add([100 + 4 * step + index] * short_length)
        rig.step()
        for sequence in [sequence for sequence in rig.scheduler.running if sequence.num_generated]:
            rig.scheduler.remove(sequence)
    assert [sequence.num_generated for sequence in rig.sequences[:3]] == [1, 1, 1]


@pytest.mark.parametrize("length", [30, 1000])
def test_copies_of_a_prompt_read_it_once(length):
    rig = Rig([], token_budget=288)
    copies, rows = [rig.add([5] * length) for _ in range(16)], 0
    while not all(sequence.num_generated for sequence in copies):
        rows += sum(rig.step())
    assert rows <= length + 16 * BLOCK_SIZE


def test_sequences_beyond_the_batch_size_wait_their_turn():
    rig = Rig([2, 2, 2], max_batch_size=2)
    assert rig.step() == [2, 2, 0]
    rig.scheduler.remove(rig.sequences[0])
    assert rig.step() == [0, 1, 2] and rig.released == rig.sequences[:1]


def test_a_prompt_that_waited_reuses_the_prefix_of_the_one_before():
    rig = Rig([21], token_budget=21)
    rig.sequences.append(sequence_of(rig.sequences[0].tokens))
    rig.scheduler.add(rig.sequences[1])
    assert [rig.step(), rig.step()] == [[21, 0], [1, 1]]


def test_the_newest_is_preempted_and_goes_on_before_any_newcomer():
    rig = Rig([4, 4, 4], cache_tokens=12, max_batch_size=2)
    assert [rig.step(), rig.step()] == [[4, 4, 0], [1, 0, 0]]
    assert list(rig.scheduler.waiting) == rig.sequences[1:] and rig.sequences[1].num_generated == 1
    rig.scheduler.remove(rig.sequences[0])
    assert rig.step() == [0, 1, 4]


def test_a_paused_sequence_keeps_its_cache_until_another_needs_it():
    rig = Rig([4, 3], cache_tokens=12)
    rig.step()
    paused = rig.sequences[0]
    paused.is_paused = True
    assert rig.step() == [0, 1] and paused.cache
    assert rig.step() == [0, 1] and paused.cache is None and not rig.scheduler.waiting


def test_the_least_likely_drafts_are_shed_and_nobody_is_preempted_for_them():
    rig = Rig([5], cache_tokens=8)
    rig.step()
    (sequence,) = batch = rig.scheduler.schedule()
    sequence.drafts = DraftTree(7)
    sequence.drafts.add(ROOT, {1: 0.1, 2: 0.5, 3: 0.05, 4: 0.2})
    assert not rig.scheduler.fit_drafts(batch)
    assert sequence.drafts.tokens == [7, 2, 4] and rig.scheduler.fit_drafts(batch)


def test_a_prompt_that_can_never_get_room_fails_and_blocks_nobody():
    rig = Rig([9, 2], cache_tokens=8)
    assert rig.step() == [0, 2] and isinstance(rig.sequences[0].error, InferenceError)
