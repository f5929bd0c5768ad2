"""The runner for ovspec's own CPU kernels. A row's bits depend on its text alone, so any rows may share a pass."""

import time
from collections.abc import Sequence

import numpy as np
import psutil

from ovspec.backends.block_runner import BlockRunner, CacheLimits
from ovspec.backends.kernels.abi import BLOCK_SIZE
from ovspec.backends.kernels.batch import SequenceInput
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.runner import Feed, Rows


class KernelRunner(BlockRunner):
    prefill_chunk = 288  # longer chunks are no faster, and Ctrl-C waits for one
    takes_any_width = True

    def __init__(self, model: KernelModel, limits: CacheLimits, *, is_draft: bool, normed_state: bool | None) -> None:
        self._model = model
        self._is_draft = is_draft
        self._is_head = model.plan.head is not None
        self._normed_state = normed_state
        self._gives_features = model.feature_width > 0 and not self._is_head
        feature_bytes = BLOCK_SIZE * model.feature_width * np.dtype(np.float32).itemsize if self._gives_features else 0
        super().__init__(limits, BLOCK_SIZE, model.block_bytes + feature_bytes, psutil.virtual_memory().available)

    def _grow(self, blocks: int) -> None:
        self._model.grow_cache(blocks)

    def run(self, feeds: Sequence[Feed], least_rows: int = 0) -> list[Rows]:
        sequences = [SequenceInput(feed.tokens, feed.slot.length, feed.slot.blocks, feed.scored) for feed in feeds]
        hidden = np.concatenate([feed.hidden for feed in feeds if feed.hidden is not None]) if self._is_head else None
        started = time.perf_counter()
        outputs = self._model.forward(sequences, hidden, probabilities=self._is_draft)
        self.infer_seconds += time.perf_counter() - started
        if self._gives_features:
            self._store_features(feeds, outputs.features)

        target_ids = self._model.target_ids
        best = (outputs.top_ids if target_ids is None else target_ids[outputs.top_ids]).ravel().tolist()
        scores = outputs.top_scores.ravel().tolist()
        state = outputs.normed if self._normed_state else outputs.stream
        rows, start = [], 0
        for feed in feeds:
            feed.slot.tokens += feed.tokens
            own = slice(start, start + feed.scored)
            logits = outputs.logits[own] if feed.wants_logits else None
            rows.append(Rows(best[own], scores[own], logits, state[own] if self._is_head else None))
            start = own.stop
        return rows
