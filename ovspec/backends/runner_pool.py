"""Many sequences on a model that cannot be paged: each has a stateful runner of its own, and they take turns."""

import sys
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ovspec.backends.image_rows import NO_IMAGES, ImageRows
from ovspec.backends.runner import Runner, SequenceCache, SequenceInput, SequenceOutput
from ovspec.backends.single import SingleSequenceRunner


class RunnerPool(Runner):
    """It is for drafts, whose sequences the target has already limited. PagedAttention is causal, and DFlash is not."""

    max_sequences = sys.maxsize

    def __init__(self, make_runner: Callable[[], SingleSequenceRunner]) -> None:
        self._make_runner = make_runner
        self._runners = [make_runner()]
        self._idle = list(self._runners)  # longest unused first
        self._owners: dict[SequenceCache, SingleSequenceRunner] = {}
        self.capacity = self._idle[0].capacity
        self.prefill_chunk = self._idle[0].prefill_chunk

    def open(
        self, tokens: Sequence[int], salt: Hashable = None, prompt_length: int = 0, images: ImageRows = NO_IMAGES
    ) -> SequenceCache:
        if not self._idle:
            self._runners.append(self._make_runner())
            self._idle.append(self._runners[-1])
        runner = max(self._idle, key=lambda idle: idle.reusable_length(tokens, salt, images))
        cache = runner.open(tokens, salt, prompt_length, images)
        assert cache is not None
        self._idle.remove(runner)
        self._owners[cache] = runner
        return cache

    def reserve(self, cache: SequenceCache, length: int) -> bool:
        return self._owners[cache].reserve(cache, length)

    def forward(self, inputs: Sequence[SequenceInput], pad_to: int = 0) -> list[SequenceOutput]:
        outputs = []
        for entry in inputs:
            runner = self._owners[entry.cache]
            before = runner.infer_seconds
            outputs += runner.forward([entry])
            self.infer_seconds += runner.infer_seconds - before
        return outputs

    def rewind(self, cache: SequenceCache, length: int) -> None:
        self._owners[cache].rewind(cache, length)

    def release(self, cache: SequenceCache) -> None:
        runner = self._owners.pop(cache)
        runner.release(cache)
        self._idle.append(runner)

    def features(self, cache: SequenceCache, start: int, stop: int) -> np.ndarray:
        return self._owners[cache].features(cache, start, stop)

    def clear_prefix_cache(self) -> None:
        for runner in self._idle:
            runner.clear_prefix_cache()

    def reset(self) -> None:
        for runner in self._runners:
            runner.reset()
        self._idle = list(self._runners)
        self._owners = {}

    def _move_rows(self, cache: SequenceCache, rows: Sequence[int], start: int) -> None:
        raise AssertionError("A draft keeps no path of a tree.")

    def _publish(self, cache: SequenceCache) -> None:
        self._owners[cache].commit(cache, cache.length)
