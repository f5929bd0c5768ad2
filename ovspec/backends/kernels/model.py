"""A model on the kernels: one native call for each pass, during which other Python threads run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ovspec.backends.kernels.batch import Batch, Segment, pack_moves
from ovspec.backends.kernels.binding import Binding, Packed
from ovspec.backends.kernels.threads import ThreadPool
from ovspec.backends.kernels.workspace import MAX_TOP_K, Workspace
from ovspec.errors import InferenceError

_PROJECTED_ROWS = 256  # in one call, so that a long prompt does not enlarge every buffer


class Outputs(NamedTuple):
    """Valid until the model's next call. `features` has all the rows, and the others have the scored ones."""

    top_ids: np.ndarray  # [row, k], best first
    top_scores: np.ndarray
    logits: np.ndarray
    stream: np.ndarray  # the last layer's output
    normed: np.ndarray  # what the LM head read
    features: np.ndarray


class KernelModel:
    """One thread at a time may call the models that share a pool."""

    def __init__(
        self, packed: Packed, pool: ThreadPool, *, embedding_of: Packed | None = None, taps: Sequence[int] = ()
    ) -> None:
        if pool.library is not packed.library:
            raise ValueError("The weights were packed for another library than the pool's.")
        self.plan = packed.plan
        self.target_ids = packed.target_ids
        self._binding = Binding(packed, embedding_of, taps)
        self._functions = packed.library.functions
        self._space = Workspace(self.plan, self._binding, pool)
        self.feature_width = self._binding.feature_width
        self._feature_scale = np.float32(self.plan.head.feature_scale if self.plan.head else 1)
        self.vocab_size = self._binding.vocab_size
        self.block_bytes = self._space.block_bytes

    def grow_cache(self, block_count: int) -> None:
        self._space.grow_cache(block_count)

    def forward(
        self,
        segments: Sequence[Segment],
        hidden: Sequence[np.ndarray] = (),
        *,
        top_k: int = 1,
        probabilities: bool = False,
    ) -> Outputs:
        """`hidden` is a head's input for each segment. The top scores are logits, or else `probabilities`."""
        if not 1 <= top_k <= MAX_TOP_K or bool(hidden) != bool(self.plan.head):
            raise ValueError(f"top_k is from 1 to {MAX_TOP_K}, and a head, but no other model, takes hidden states.")
        if any(bool(segment.lookahead) != self.plan.is_dflash for segment in segments):
            raise ValueError("DFlash, and no other model, takes a lookahead.")
        batch = Batch(segments, self._binding.token_count, self._space.block_count)
        rows, scored = batch.row_count, batch.scored_count
        arrays = self._fit(rows + batch.context_count, scored, batch.longest)
        if hidden:
            first = rows if self.plan.is_dflash else 0
            np.concatenate(hidden, out=arrays["stream"][first : rows + batch.context_count])
        self._functions.ovspec_forward(self._binding.model, self._space.struct, batch.struct(top_k, probabilities))
        return Outputs(
            top_ids=arrays["top_ids"][: scored * top_k].reshape(scored, top_k),
            top_scores=arrays["top_scores"][: scored * top_k].reshape(scored, top_k),
            logits=arrays["logits"][:scored],
            stream=arrays["stream"][:scored],
            normed=arrays["normed"][:scored, : self.plan.geometry.hidden_size],
            features=arrays["features"][:rows],
        )

    def move_slots(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copy the keys and values of each pair's first slot to its second, in order."""
        slots = pack_moves(moves, self._space.block_count)
        self._functions.ovspec_move_slots(self._binding.model, self._space.struct, slots.buffer_info()[0], len(moves))

    def project(self, features: np.ndarray) -> np.ndarray:
        """A head's `fc`: from the target's taps to the head's hidden states."""
        binding = self._binding
        hidden = np.empty((len(features), self.plan.geometry.hidden_size), np.float32)
        for start in range(0, len(features), _PROJECTED_ROWS):
            rows = min(len(features) - start, _PROJECTED_ROWS)
            arrays = self._fit(rows, 0, 1)
            np.multiply(features[start : start + rows], self._feature_scale, out=arrays["features"][:rows])
            norms = binding.tap_norms
            self._functions.ovspec_project(binding.fc, norms, len(norms), self._space.struct, rows)
            hidden[start : start + rows] = arrays["stream"][:rows]
        return hidden

    def _fit(self, rows: int, scored_rows: int, context: int) -> dict[str, np.ndarray]:
        try:
            self._space.fit(rows, scored_rows, context)
        except MemoryError:
            raise InferenceError(
                f"There is no memory left for a pass of {rows} rows. Close other programs, or lower --max-batch-size."
            ) from None
        return self._space.arrays
