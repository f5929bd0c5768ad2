"""Runners with no model, on a device whose costs are known and whose clock moves only when they run."""

import random
from types import SimpleNamespace

from ovspec.backends.block_runner import BlockRunner
from ovspec.backends.options import BackendOptions
from ovspec.backends.runner import SequenceOutput
from ovspec.pipelines.sequence import Sequence
from ovspec.sampling.options import DecodingOptions
from ovspec.sampling.sampler import Sampler
from ovspec.text.text_stream import Piece

BLOCK_SIZE = 4
WRONG = 10**6  # and above: tokens that no text has


class Clock:
    def __init__(self):
        self.now = 0.0

    def perf_counter(self):
        return self.now


class EmptyRunner(BlockRunner):
    """A paged cache that holds nothing but the tokens."""

    prefill_chunk = 512

    def __init__(self, **options):
        spec = SimpleNamespace(options=BackendOptions(**options), max_context=10**6)
        super().__init__(spec, BLOCK_SIZE, 1, 10**9, lambda blocks: None)

    def forward(self, inputs, pad_to=0):
        outputs = [self.output(entry) for entry in inputs]
        for entry in inputs:
            assert self.pool.blocks_for(entry.cache.length + len(entry.tokens)) <= len(entry.cache.block_table)
            entry.cache.tokens += entry.tokens
        return outputs

    def output(self, entry):
        return SequenceOutput([[7]] * entry.num_scored, [[0.0]] * entry.num_scored, None, None)

    def _move_keys_and_values(self, moves):
        pass


class Oracle(EmptyRunner):
    """A draft model that knows the text. Its first and second guess are right as often as it is told."""

    PASS_SECONDS = 0.05
    ROW_SECONDS = 0.002

    def __init__(self, text, clock):
        super().__init__()
        self.text, self.clock, self.random = text, clock, random.Random(0)
        self.accuracy = self.second_accuracy = 0.0
        self.rows_read = 0

    def forward(self, inputs, pad_to=0):
        rows = sum(len(entry.tokens) for entry in inputs)
        self.rows_read += rows
        self.clock.now += self.PASS_SECONDS + self.ROW_SECONDS * (rows - 1)
        return super().forward(inputs)

    def output(self, entry):
        guesses, confidences = [], []
        for position in entry.positions()[-entry.num_scored :]:
            # Like a real one, it is surer of some guesses than of others. A useless one is sure of them all.
            sureness = self.random.betavariate(4 * self.accuracy, 4 - 4 * self.accuracy) if self.accuracy else 0
            second = min(self.second_accuracy, 1 - sureness, sureness or 1)
            right, draw = self.text[position + 1], self.random.random()
            guesses.append([right if draw < sureness else WRONG, right if 0 <= draw - sureness < second else WRONG + 1])
            confidences.append([sureness or 0.6, second])
        return SequenceOutput(guesses, confidences, None, None)


def sequence_of(prompt, max_new_tokens=10**6):
    options = DecodingOptions()
    text = SimpleNamespace(add=lambda token, may_stop: Piece(), flush=Piece, is_stopped=False, tool_calls=[])
    return Sequence(list(prompt), max_new_tokens, options, Sampler(options, len(prompt)), text, frozenset())
