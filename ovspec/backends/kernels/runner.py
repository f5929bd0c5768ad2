"""The runner for ovspec's own CPU kernels. A row's bits depend on its text alone, so any rows may share a pass."""

import time
from collections.abc import Hashable, Sequence

import numpy as np

from ovspec.backends.base import ModelSpec
from ovspec.backends.block_runner import BlockRunner
from ovspec.backends.image_rows import NO_IMAGES, ImageRows
from ovspec.backends.kernels import shortlist
from ovspec.backends.kernels.abi import BLOCK_SIZE
from ovspec.backends.kernels.batch import Segment
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.prompt_cache import PromptCache
from ovspec.backends.runner import DRAFT_TOP_K, TARGET_TOP_K, SequenceCache, SequenceInput, SequenceOutput
from ovspec.utils.memory import available_memory


class KernelRunner(BlockRunner):
    prefill_chunk = 288  # longer chunks are no faster, and Ctrl-C waits for one
    takes_any_width = True

    def __init__(
        self, model: KernelModel, spec: ModelSpec, head: KernelModel | None = None, disk: PromptCache | None = None
    ) -> None:
        """A target's features go through the `fc` of `head`, as they do in a target that OpenVINO runs."""
        self.target_ids = model.target_ids
        self._model = model
        self._head = head
        self._disk = disk
        self._is_draft = spec.is_draft
        self._is_head = spec.is_head
        self._has_normed_state = spec.head_kind == "mtp" or bool(spec.bundle.eagle3 and spec.bundle.eagle3.normed_state)
        self._gives_features = model.feature_width > 0 and not spec.is_head
        self._shortlist = None
        vocab_size = min(model.vocab_size, spec.bundle.config.vocab_size)
        if spec.is_draft and model.target_ids is None and vocab_size >= shortlist.LARGE_VOCABULARY:
            self._shortlist = shortlist.Shortlist(vocab_size, model.tile, spec.bundle.tokenizer)
        block_bytes = model.block_bytes
        if self._gives_features:
            block_bytes += BLOCK_SIZE * model.feature_width * np.dtype(np.float32).itemsize
        super().__init__(spec, BLOCK_SIZE, block_bytes, available_memory(), model.grow_cache)

    def open(
        self, tokens: Sequence[int], salt: Hashable = None, prompt_length: int = 0, images: ImageRows = NO_IMAGES
    ) -> SequenceCache:
        cache = self._find_in_memory(tokens, salt, prompt_length, images)
        if self._disk:
            self._extend_from_disk(self._disk, cache, tokens)
        return cache

    def release(self, cache: SequenceCache) -> None:
        if self._disk:
            self._disk.mark_used(self._disk.names(cache.tokens, cache, BLOCK_SIZE))
        super().release(cache)

    def forward(self, inputs: Sequence[SequenceInput], pad_to: int = 0) -> list[SequenceOutput]:
        segments = [self._segment(entry) for entry in inputs]
        hidden = [entry.hidden for entry in inputs if entry.hidden is not None]
        top_k = DRAFT_TOP_K if self._is_draft else TARGET_TOP_K
        tiles = self._shortlist.tiles((entry.cache, entry.tokens) for entry in inputs) if self._shortlist else None
        started = time.perf_counter()
        result = self._model.forward(segments, hidden, top_k=top_k, probabilities=self._is_draft, logit_tiles=tiles)
        self.infer_seconds += time.perf_counter() - started
        if self._gives_features:
            self._store_features(inputs, result.features)

        if self._shortlist:
            self.target_ids = None if tiles is None else self._shortlist.token_ids(tiles)
        top_tokens = (result.top_ids if self.target_ids is None else self.target_ids[result.top_ids]).tolist()
        top_scores = result.top_scores.tolist()
        states = result.normed if self._has_normed_state else result.stream
        outputs = []
        start = 0
        for entry in inputs:
            entry.cache.tokens += entry.tokens
            rows = slice(start, start + entry.num_scored)
            logits = result.logits[rows] if entry.wants_logits else None
            state = states[rows] if self._is_head else None
            outputs.append(SequenceOutput(top_tokens[rows], top_scores[rows], logits, state))
            start = rows.stop
        return outputs

    def features(self, cache: SequenceCache, start: int, stop: int) -> np.ndarray:
        """`fc` is applied only now, so that rows which the head never reads cost nothing."""
        features = super().features(cache, start, stop)
        if self._head is None:
            return features
        started = time.perf_counter()
        projected = self._head.project(features)
        self.infer_seconds += time.perf_counter() - started
        return projected

    def _find_in_memory(
        self, tokens: Sequence[int], salt: Hashable, prompt_length: int, images: ImageRows
    ) -> SequenceCache:
        return super().open(tokens, salt, prompt_length, images)

    def _extend_from_disk(self, disk: PromptCache, cache: SequenceCache, tokens: Sequence[int]) -> None:
        for name in disk.names(tokens, cache, BLOCK_SIZE)[len(cache.prefix_ids) :]:
            end = cache.length + BLOCK_SIZE
            if not (disk.has(name) and self.reserve(cache, end)):
                break
            if not disk.read(name, self._arrays_of(cache, len(cache.prefix_ids))):
                break
            cache.tokens += tokens[cache.length : end]
            self._share(cache)

    def _publish(self, cache: SequenceCache) -> None:
        new_blocks = range(len(cache.prefix_ids), cache.length // BLOCK_SIZE)
        if self._disk and new_blocks:
            names = self._disk.names(cache.tokens, cache, BLOCK_SIZE)
            for index in new_blocks:
                self._disk.write(names[index], self._arrays_of(cache, index))
        self._share(cache)

    def _share(self, cache: SequenceCache) -> None:
        """Let other sequences of this process find the cache's full blocks."""
        self.pool.publish(cache)

    def _arrays_of(self, cache: SequenceCache, index: int) -> list[np.ndarray]:
        """All that is kept for one of the cache's blocks."""
        block = cache.block_table[index]
        features = [self._features_in(block, self._model.feature_width)] if self._gives_features else []
        return [self._model.block(block), *features]

    def _move_keys_and_values(self, moves: Sequence[tuple[int, int]]) -> None:
        self._model.move_slots(moves)

    def _segment(self, entry: SequenceInput) -> Segment:
        cache = entry.cache
        return Segment(
            entry.tokens,
            cache.length,
            cache.block_table,
            entry.num_scored,
            entry.parents,
            entry.lookahead,
            given=entry.given_rows(),
        )
