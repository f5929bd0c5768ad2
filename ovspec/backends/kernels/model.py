"""A model on the kernels: one native call for each pass, during which other Python threads run."""

from collections.abc import Sequence
from ctypes import Array, Structure, addressof, byref
from typing import NamedTuple

import numpy as np

from ovspec.backends.kernels import abi
from ovspec.backends.kernels.batch import Batch, Segment, pack_moves
from ovspec.backends.kernels.binding import Binding, Packed
from ovspec.backends.kernels.state import RecurrentState
from ovspec.backends.kernels.threads import ThreadPool
from ovspec.backends.kernels.workspace import Workspace
from ovspec.errors import InferenceError
from ovspec.vision.base import Wiring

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
        self,
        packed: Packed,
        pool: ThreadPool,
        *,
        target: Packed | None = None,
        taps: Sequence[int] = (),
        has_int8_cache: bool = False,
        wiring: Wiring | None = None,
    ) -> None:
        if pool.library is not packed.library:
            raise ValueError("The weights were packed for another library than the pool's.")
        self.plan = packed.plan
        self.target_ids = packed.target_ids
        self._binding = Binding(packed, target, taps, has_int8_cache, wiring)
        self._wiring = wiring
        self._functions = packed.library.functions
        self._space = Workspace(self.plan, self._binding, pool)
        self.feature_width = self._binding.feature_width
        self.tile = packed.library.tile
        self.vocab_size = self._binding.vocab_size
        self.block_bytes = self._space.block_bytes[False]
        self.window_block_bytes = self._space.block_bytes[True]
        self.window = self._binding.window  # the widest of its sliding layers, or 0
        self.state_size = self._binding.state_size
        self.is_recurrent = self.state_size.log > 0

    def grow_cache(self, block_count: int, *, slides: bool = False) -> None:
        self._space.grow_cache(block_count, slides)

    def block(self, number: int, *, slides: bool = False) -> np.ndarray:
        """Its bytes, which may be written."""
        return self._space.block(number, slides)

    def forward(
        self,
        segments: Sequence[Segment],
        hidden: Sequence[np.ndarray] = (),
        *,
        top_k: int = 1,
        probabilities: bool = False,
        logit_tiles: np.ndarray | None = None,
    ) -> Outputs:
        """`hidden` is a head's input for each segment. The top scores are logits, or else `probabilities`.

        With `logit_tiles`, only those tiles of the vocabulary get logits, and the top ids count within them.
        """
        logit_count = self.vocab_size
        if logit_tiles is not None:
            logit_tiles = logit_tiles.astype(np.int32)
            logit_count = len(logit_tiles) * self.tile
            if (
                logit_count > self.vocab_size
                or not 0 <= logit_tiles.min() <= logit_tiles.max() < self.vocab_size // self.tile
            ):
                raise ValueError("The vocabulary has no such tiles.")
        if not 1 <= top_k <= abi.MAX_TOP_K or bool(hidden) != bool(self.plan.head):
            raise ValueError(f"top_k is from 1 to {abi.MAX_TOP_K}, and only a head takes hidden states.")
        if any(bool(segment.lookahead) != self.plan.is_dflash for segment in segments):
            raise ValueError("DFlash, and no other model, takes a lookahead.")
        if any(bool(segment.state) != self.is_recurrent for segment in segments):
            raise ValueError("A model with recurrent layers, and no other, takes a state.")
        batch = Batch(segments, self._binding.token_count, self._space.block_counts, self.window, self._wiring)
        rows, scored = batch.row_count, batch.scored_count
        self._fit(rows + batch.context_count, scored, batch.longest)
        space = self._space
        if head := self.plan.head:
            first = rows if self.plan.is_dflash else 0
            np.concatenate(hidden, out=space.view(head.hidden)[first : rows + batch.context_count])
        if self._wiring:
            space.set_image_rows(self._image_rows(batch) if batch.image_values else None)
        self._run(self._binding.ops, batch.struct(top_k, probabilities, logit_tiles))
        for segment in segments:
            if segment.state:
                segment.state.length = segment.settled
        schedule = self._binding.schedule
        return Outputs(
            top_ids=space.arrays["top_ids"][: scored * top_k].reshape(scored, top_k),
            top_scores=space.arrays["top_scores"][: scored * top_k].reshape(scored, top_k),
            logits=space.view(self.plan.logits)[:scored, :logit_count],
            stream=space.view(schedule.stream)[:scored],
            normed=space.view(schedule.normed)[:scored],
            features=space.view(schedule.features)[:rows],
        )

    def move_slots(self, moves: Sequence[tuple[int, int]], *, slides: bool = False) -> None:
        """Copy the keys and values of each pair's first slot to its second, in order."""
        slots = pack_moves(moves, self._space.block_counts[slides])
        layers = self._binding.kv_layers[slides]
        space = byref(self._space.struct)
        self._functions.ovspec_move_slots(layers, len(layers), space, slots.buffer_info()[0], len(moves))

    def settle(self, state: RecurrentState, length: int, num_cached: int) -> None:
        """Let the state read its log as far as `length`, with no pass. The rest of the log moves to the front."""
        if not state.length <= length <= num_cached <= state.length + len(state.log):
            raise ValueError("A state can read only the rows that its log holds.")
        self._fit(1, 0, 1)
        recurrence = state.struct(0, 0, length, length)
        self._run(self._binding.recurrent_ops, abi.Batch(recurrences=addressof(recurrence), recurrence_count=1))
        state.move_rows(range(length, num_cached), state.length)
        state.length = length

    def project(self, features: np.ndarray) -> np.ndarray:
        """A head's `fc`: from the target's taps to the head's hidden states."""
        head = self.plan.head
        assert head is not None
        hidden = np.empty((len(features), head.projected.width), np.float32)
        for start in range(0, len(features), _PROJECTED_ROWS):
            rows = min(len(features) - start, _PROJECTED_ROWS)
            self._fit(rows, 0, 1)
            self._space.view(head.features)[:rows] = features[start : start + rows]
            self._run(self._binding.projection, abi.Batch(row_count=rows))
            hidden[start : start + rows] = self._space.view(head.projected)[:rows]
        return hidden

    def _image_rows(self, batch: Batch) -> np.ndarray:
        """Each angle comes from the table that text reads, at the row's position on that angle's axis."""
        assert self._wiring is not None
        rotation = self._wiring.rotation
        columns = np.arange(self.plan.angle_count)
        axes = np.tile(rotation.axes, 2) if rotation else np.zeros_like(columns)  # cosines, and then sines
        angles = self._space.arrays["angles"][np.concatenate(batch.image_positions)[:, axes], columns]
        spare = np.zeros((len(angles), self.tile), np.float32)
        return np.concatenate([angles, np.concatenate(batch.image_values), spare], 1, dtype=np.float32)

    def _run(self, ops: Array, batch: Structure) -> None:
        self._functions.ovspec_run(ops, len(ops), byref(self._space.struct), byref(batch))

    def _fit(self, rows: int, scored_rows: int, context: int) -> None:
        try:
            self._space.fit(rows, scored_rows, context)
        except MemoryError:
            raise InferenceError(
                f"There is no memory left for a pass of {rows} rows. Close other programs, or lower --max-batch-size."
            ) from None
