"""What the runners that hold one sequence share: reuse of the last one's prefix, and failure handling."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence

import numpy as np

from ovspec.backends.call import Call
from ovspec.backends.image_rows import NO_IMAGES, ImageRows
from ovspec.backends.runner import Runner, SequenceCache, SequenceInput, SequenceOutput
from ovspec.transforms.fp16_scaling import FP16_MAX
from ovspec.transforms.graph import HIDDEN_IN, HIDDEN_OUT
from ovspec.transforms.tree_mask import TREE_MASK
from ovspec.utils.sequences import common_prefix_length

_NO_TREE = np.zeros((1, 1), np.float32)


class RowBuffer:
    """Rows by position, in an array that grows as they come."""

    def __init__(self) -> None:
        self.data = np.empty((0, 0), np.float32)

    def write(self, start: int, rows: np.ndarray) -> None:
        stop = start + len(rows)
        if stop > len(self.data):
            grown = np.empty((2 * stop, rows.shape[1]), np.float32)
            if start:
                grown[:start] = self.data[:start]
            self.data = grown
        self.data[start:stop] = rows


def additive_tree_mask(entry: SequenceInput) -> np.ndarray | None:
    return np.where(entry.tree_mask(), np.float32(0), np.float32(-FP16_MAX)) if entry.parents else None


class SingleSequenceRunner(Runner):
    max_sequences = 1

    def __init__(self, call: Call, max_context: int) -> None:
        self.capacity = max_context
        self._call = call
        self._cache = SequenceCache([])
        self._is_open = False
        self._num_published = 0
        self._features = RowBuffer()

    @abstractmethod
    def _append(self, entry: SequenceInput) -> None:
        """Run `entry` after the cached rows, leaving its scored rows in the request's outputs."""

    @abstractmethod
    def _cut(self, length: int) -> None:
        """Hide the rows from `length` on."""

    @abstractmethod
    def _keep_only(self, rows: Sequence[int], start: int) -> None:
        """Of the rows from `start` on, hide all but these."""

    def open(
        self, tokens: Sequence[int], salt: Hashable = None, prompt_length: int = 0, images: ImageRows = NO_IMAGES
    ) -> SequenceCache | None:
        if self._is_open:
            return None
        cache = self._cache
        self.commit(cache, self.reusable_length(tokens, salt, images))
        cache.salt = salt
        cache.images = images
        self._is_open = True
        return cache

    def reusable_length(self, tokens: Sequence[int], salt: Hashable, images: ImageRows) -> int:
        known = self._cache.tokens[: self._num_published] if salt == self._cache.salt else []
        return min(common_prefix_length(known, tokens), images.shared_length(self._cache.images))

    def reserve(self, cache: SequenceCache, length: int) -> bool:
        return length <= self.capacity

    def forward(self, inputs: Sequence[SequenceInput], pad_to: int = 0) -> list[SequenceOutput]:
        (entry,) = inputs
        try:
            self._append(entry)
            entry.cache.tokens += entry.tokens
        except BaseException:
            self.commit(entry.cache, 0)  # some layers may have taken the new rows and others not
            raise
        return self._call.outputs(inputs)

    def rewind(self, cache: SequenceCache, length: int) -> None:
        self._cut(length)
        del cache.tokens[length:]

    def release(self, cache: SequenceCache) -> None:
        self._is_open = False

    def features(self, cache: SequenceCache, start: int, stop: int) -> np.ndarray:
        return self._features.data[start:stop]

    def clear_prefix_cache(self) -> None:
        if not self._is_open:
            self.commit(self._cache, 0)

    def reset(self) -> None:
        self._is_open = False
        self._call.request.reset_state()
        self.commit(self._cache, 0)

    def _publish(self, cache: SequenceCache) -> None:
        self._num_published = cache.length

    def _move_rows(self, cache: SequenceCache, rows: Sequence[int], start: int) -> None:
        self._keep_only(rows, start)
        if self._call.gives_features:
            self._features.write(start, self._features.data[list(rows)])

    def _infer(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        attention_mask: np.ndarray,
        hidden: np.ndarray | None,
        tree_mask: np.ndarray | None = None,
    ) -> None:
        call = self._call
        count = len(tokens)
        call.put("input_ids", tokens, (1, count))
        if "position_ids" in call.inputs:
            call.put("position_ids", positions, (1, len(positions)))
        if "attention_mask" in call.inputs:
            call.put("attention_mask", attention_mask, (1, len(attention_mask)))
        if hidden is not None:
            call.put(HIDDEN_IN, hidden, (1, *hidden.shape))
        if TREE_MASK in call.inputs:
            tree_mask = _NO_TREE if tree_mask is None else tree_mask
            call.put(TREE_MASK, tree_mask, (1, 1, *tree_mask.shape))
        self.infer_seconds += call.infer()
        if call.gives_features:
            self._features.write(positions[0], call.get(HIDDEN_OUT)[-count:])
