"""The PagedAttention runner: many sequences in one pass, over a cache that they share in blocks.

The CPU has three attention kernels, which round differently, and dynamic quantisation blows a last-bit
difference up into a different token. So a row's kernel must not depend on what else is in the pass:
prompt rows always go two or more at a time, and answer rows always as one-token sequences over the same
blocks, which also spares the kernel a repack of the whole cache. Then drafts change no bit of any logit.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from ovspec.backends.block_runner import BlockRunner, CacheLimits
from ovspec.backends.call import Call
from ovspec.backends.devices import Device
from ovspec.backends.paged_cache import PagedCache
from ovspec.backends.runner import Feed, Rows, Slot
from ovspec.transforms.graph import HIDDEN_IN, HIDDEN_OUT


class PagedRunner(BlockRunner):
    prefill_chunk = 512
    pads_freely = True

    def __init__(self, call: Call, device: Device, limits: CacheLimits) -> None:
        self._call, self._cache = call, PagedCache(call, device)
        super().__init__(limits, self._cache.block_size, self._cache.block_bytes, self._cache.free_bytes())
        self.reads_prompts_apart = device.kind == "CPU" and not self._cache.is_quantised
        self._least_sequences = (
            int(call.compiled.get_property("INFERENCE_NUM_THREADS")) if self.reads_prompts_apart else 0
        )

    def open(self, tokens: Sequence[int], salt: Hashable = None) -> Slot | None:
        return super().open(tokens[:-1], salt)  # so that at least two prompt rows are left to run

    def _grow(self, blocks: int) -> None:
        self._cache.grow(blocks + 1)  # padding is written to the block after the pool's

    def run(self, feeds: Sequence[Feed], least_rows: int = 0) -> list[Rows]:
        self._put_inputs(feeds, least_rows)
        self._call.select(feeds)
        self.infer_seconds += self._call.infer()
        if self._call.gives_features:
            self._store_features(feeds, self._call.get(HIDDEN_OUT))
        for feed in feeds:
            feed.slot.tokens += feed.tokens
        return self._call.rows(feeds)

    def _put_inputs(self, feeds: Sequence[Feed], least_rows: int) -> None:
        size = self.pool.block_size
        tokens: list[int] = []
        positions: list[int] = []
        pasts: list[int] = []
        blocks: list[int] = []
        row_ends, block_ends, longest = [0], [0], 0
        for feed in feeds:
            start, count = feed.slot.length, len(feed.tokens)
            tokens += feed.tokens
            positions += range(start, start + count)
            longest = max(longest, start + count)
            # Never both for one slot in one call: the prompt kernel clears the rest of its last block.
            stride = 1 if self.reads_prompts_apart and not feed.is_prompt else count
            for past in range(start, start + count, stride):
                pasts.append(past)
                row_ends.append(row_ends[-1] + stride)
                blocks += feed.slot.blocks[: -(-(past + stride) // size)]
                block_ends.append(len(blocks))
        for _ in range(least_rows - len(tokens)):  # each a sequence of one token, with nothing to attend to
            tokens.append(0)
            positions.append(0)
            pasts.append(0)
            row_ends.append(len(tokens))
            blocks.append(self.pool.size)
            block_ends.append(len(blocks))
        # With fewer sequences than threads, the third kernel would run. Empty ones cost nothing.
        for _ in range(self._least_sequences - len(pasts)):
            pasts.append(0)
            row_ends.append(row_ends[-1])
            block_ends.append(block_ends[-1])
        put = self._call.put
        put("input_ids", tokens)
        put("position_ids", positions)
        put("past_lens", pasts)
        put("subsequence_begins", row_ends)
        put("block_indices", blocks)
        put("block_indices_begins", block_ends)
        put("max_context_len", longest, ())
        if self._call.is_head:
            hidden = np.concatenate([feed.hidden for feed in feeds if feed.hidden is not None])[:, None]
            put(HIDDEN_IN, hidden, hidden.shape)
