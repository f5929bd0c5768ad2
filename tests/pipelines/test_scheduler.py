"""The scheduler alone, over a cache of four-token blocks with no model."""

from ovspec import InferenceError
from ovspec.pipelines.scheduler import Scheduler
from ovspec.speculation.tree import ROOT, DraftTree
from simulation import EmptyRunner, sequence_of


class Rig:
    def __init__(self, prompt_lengths, token_budget=512, **options):
        self.runner, self.released = EmptyRunner(**options), []
        self.scheduler = Scheduler(self.runner, self.released.append)
        self.scheduler.token_budget = token_budget
        self.sequences = [sequence_of([index] * length) for index, length in enumerate(prompt_lengths)]
        for sequence in self.sequences:
            self.scheduler.add(sequence)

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
