"""The PagedAttention runner: many sequences in one pass, over a cache that they share in blocks.

The CPU has three attention kernels, which round differently, and dynamic quantisation blows a last-bit
difference up into a different token. So a row's kernel must not depend on what else is in the pass:
prompt rows always go two or more at a time, and answer rows always as one-token sequences over the same
blocks, which also spares the kernel a repack of the whole cache. Then a chain of drafts changes no bit of
any logit. A tree has to go as one sequence, and so does change them.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from ovspec.backends.base import ModelSpec
from ovspec.backends.block_runner import BlockRunner
from ovspec.backends.call import Call
from ovspec.backends.image_inputs import put_image_inputs
from ovspec.backends.image_rows import NO_IMAGES, ImageRows
from ovspec.backends.paged.cache import KV_TABLES, Tables
from ovspec.backends.runner import SequenceCache, SequenceInput, SequenceOutput
from ovspec.transforms.graph import HIDDEN_IN, HIDDEN_OUT


class _Subsequences:
    """PagedAttention's inputs, one run of rows at a time."""

    def __init__(self) -> None:
        self.past_lengths: list[int] = []
        self.row_ends = [0]
        self.blocks: list[int] = []
        self.block_ends = [0]
        self.tree_masks: list[int] = []
        self.tree_mask_ends = [0]

    def add(self, past_length: int, num_rows: int, blocks: Sequence[int], tree_mask: Sequence[int] = ()) -> None:
        self.past_lengths.append(past_length)
        self.row_ends.append(self.row_ends[-1] + num_rows)
        self.blocks += blocks
        self.block_ends.append(len(self.blocks))
        self.tree_masks += tree_mask
        self.tree_mask_ends.append(len(self.tree_masks))


class PagedRunner(BlockRunner):
    prefill_chunk = 512

    def __init__(self, call: Call, spec: ModelSpec) -> None:
        self._call = call
        self._wiring = spec.wiring
        self._tensors = Tables(call, spec.device, KV_TABLES)
        tensors = self._tensors
        super().__init__(spec, tensors.block_size, tensors.block_bytes, tensors.free_bytes(), tensors.grow)
        self._keeps_bits = spec.device.kind == "CPU" and not spec.device.quantises_cache
        self._min_subsequences = int(call.compiled.get_property("INFERENCE_NUM_THREADS")) if self._keeps_bits else 0
        # PagedAttention measures a window in rows, and a tree has more rows than positions.
        self.max_tree_context = min(filter(None, spec.windows), default=self.max_tree_context)

    def open(
        self, tokens: Sequence[int], salt: Hashable = None, prompt_length: int = 0, images: ImageRows = NO_IMAGES
    ) -> SequenceCache:
        cache = super().open(tokens, salt, prompt_length, images)
        if self._keeps_bits and cache.length == prompt_length - 1 > 0:  # the prompt's last row would go alone
            self.release(cache)
            return super().open(tokens[: cache.length - 1], salt, prompt_length, images)
        return cache

    def next_chunk(self, cache: SequenceCache, count: int) -> int:
        unread = cache.prompt_length - cache.length
        if unread <= 1 or not self._keeps_bits:
            return count
        if count == unread - 1:  # it would leave one row behind
            count -= 1
        return min(count, unread) if count > 1 else 0

    def forward(self, inputs: Sequence[SequenceInput], pad_to: int = 0) -> list[SequenceOutput]:
        self._put_inputs(inputs, pad_to)
        self._call.select(inputs)
        self.infer_seconds += self._call.infer()
        if self._call.gives_features:
            self._store_features(inputs, self._call.get(HIDDEN_OUT))
        for entry in inputs:
            entry.cache.tokens += entry.tokens
        return self._call.outputs(inputs)

    def _move_keys_and_values(self, moves: Sequence[tuple[int, int]]) -> None:
        self._tensors.move(moves)

    def _put_inputs(self, inputs: Sequence[SequenceInput], pad_to: int) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        runs = _Subsequences()
        for entry in inputs:
            tokens += entry.tokens
            positions += entry.positions()
            self._add_runs(runs, entry)
        while len(tokens) < pad_to:  # each a sequence of one token, in a spare block, with nothing to attend to
            tokens.append(0)
            positions.append(0)
            runs.add(0, 1, [self.pool.size])
        # With fewer sequences than threads, the third kernel would run. Empty ones cost nothing.
        while len(runs.past_lengths) < self._min_subsequences:
            runs.add(0, 0, [])

        put = self._call.put
        put("input_ids", tokens)
        if "position_ids" in self._call.inputs:
            put("position_ids", positions)
        put("past_lens", runs.past_lengths)
        put("subsequence_begins", runs.row_ends)
        put("block_indices", runs.blocks)
        put("block_indices_begins", runs.block_ends)
        put("max_context_len", max(entry.cache.length + len(entry.tokens) for entry in inputs), ())
        if "qq_bias" in self._call.inputs:
            put("qq_bias", runs.tree_masks)
            put("qq_bias_begins", runs.tree_mask_ends)
        if self._wiring:
            parts = [(entry.positions(), entry.given_rows()) for entry in inputs]
            put_image_inputs(self._call, self._wiring, parts, (len(tokens), 1))
        if self._call.is_head:
            hidden = np.concatenate([entry.hidden for entry in inputs if entry.hidden is not None])[:, None]
            put(HIDDEN_IN, hidden, hidden.shape)

    def _add_runs(self, runs: _Subsequences, entry: SequenceInput) -> None:
        cache = entry.cache
        start = cache.length
        end = start + len(entry.tokens)
        is_prompt = start + 1 < cache.prompt_length
        # Never both kinds for one cache in one pass: the prompt kernel clears the rest of its last block.
        if is_prompt or entry.parents or not self._keeps_bits:
            tree_mask = entry.tree_mask().ravel().tolist() if entry.parents else ()
            runs.add(start, end - start, cache.block_table[: self.pool.blocks_for(end)], tree_mask)
            return
        for row in range(start, end):
            runs.add(row, 1, cache.block_table[: self.pool.blocks_for(row + 1)])
