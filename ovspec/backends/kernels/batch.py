"""The rows of one pass, as the kernels read them. Every index is checked here."""

import ctypes
from array import array
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ovspec.backends.image_rows import GivenRows
from ovspec.backends.kernels import abi
from ovspec.backends.kernels.state import LOG_ROWS, RecurrentState
from ovspec.errors import InferenceError
from ovspec.vision.base import Wiring

_ROW_FIELDS = [name for name, *_ in abi.Row._fields_]
_AS_TEXT = (0, 0)  # a row's last two fields, which only images set


class Segment(NamedTuple):
    """One sequence's tokens, for the slots after its `num_cached` ones. The last `num_scored` of them get logits."""

    tokens: Sequence[int]
    num_cached: int
    block_table: Sequence[int]
    num_scored: int
    parents: Sequence[int] | None = None  # in a tree: the index of the token that each follows, or -1
    lookahead: Sequence[int] = ()  # DFlash's block, after the tokens. Its last rows are then the scored ones
    state: RecurrentState | None = None
    settled: int = 0  # the rows that the state is to have read after the pass
    window_table: Sequence[int] | None = None  # if it is not the block table. What no row can see may be -1
    given: GivenRows | None = None


class Batch:
    def __init__(
        self,
        segments: Sequence[Segment],
        token_count: int,
        block_counts: Mapping[bool, int],
        window: int,
        wiring: Wiring | None = None,
    ) -> None:
        """`block_counts` are by whether the blocks' layers slide."""
        rows: list[int] = []  # the fields of each native Row, in turn
        context_rows: list[int] = []
        scored: list[int] = []
        indices: list[int] = []
        self.row_count = 0
        self.context_count = 0
        self.longest = 0  # in slots
        self.most_branch_slots = 0
        self.image_values: list[np.ndarray] = []
        self.image_positions: list[np.ndarray] = []  # [row, axis]
        _check(len(segments) > 0, "no sequence")
        recurrences = []
        for segment in segments:
            tokens, num_cached, block_table, num_scored, parents, lookahead, state, *_ = segment
            end = num_cached + len(tokens) + len(lookahead)
            embedded = lookahead or tokens
            _check(0 < num_scored <= len(embedded), "more scored rows than tokens, or none")
            _check(0 <= min(embedded) <= max(embedded) < token_count, "a token that the embedding lacks")
            _check(0 <= num_cached < end <= len(block_table) * abi.BLOCK_SIZE, "too few blocks")
            _check(0 <= min(block_table) <= max(block_table) < block_counts[False], "a block that does not exist")
            tables = len(indices), len(indices) + len(block_table)
            indices += block_table
            if window:
                indices += _checked_window_table(segment, window, block_counts[True])
            if lookahead:
                anchor = end - len(lookahead)
                for slot in range(num_cached, anchor):
                    context_rows += (0, slot, slot, 0, *tables, 0, 0, *_AS_TEXT)
                for slot, token in enumerate(lookahead, anchor):
                    rows += (token, slot, slot, end, *tables, 0, anchor, *_AS_TEXT)
                self.context_count += len(tokens)
            elif parents:
                _check(len(parents) == len(tokens), "not one parent for each token")
                self.most_branch_slots = max(self.most_branch_slots, len(tokens))
                for row, (trunk, branch) in enumerate(_paths(parents, num_cached)):
                    position = trunk + len(branch) - 1
                    rows += (tokens[row], position, num_cached + row, trunk, *tables, len(indices), 0, *_AS_TEXT)
                    indices += branch
            else:
                for slot, token in enumerate(tokens, num_cached):
                    rows += (token, slot, slot, slot + 1, *tables, 0, 0, *_AS_TEXT)
            if segment.given:
                own = slice(self.row_count * len(_ROW_FIELDS), None)
                rows[own] = self._with_images(rows[own], segment.given, wiring, end)
            if state:
                _check_settling(segment, state)
                recurrences.append(state.struct(self.row_count, len(tokens), num_cached, segment.settled))
            self.row_count += len(embedded)
            scored += range(self.row_count - num_scored, self.row_count)
            self.longest = max(self.longest, end)
        self.scored_count = len(scored)
        self._recurrences = (abi.Recurrence * len(recurrences))(*recurrences)
        self._arrays = array("i", rows + context_rows), array("i", scored), array("i", indices)

    def _with_images(self, fields: list[int], given: GivenRows, wiring: Wiring | None, end: int) -> list[int]:
        """The fields of one sequence's rows, which were filled in as if all were text."""
        assert wiring is not None
        table = np.array(fields).reshape(-1, len(_ROW_FIELDS))
        column = dict(zip(_ROW_FIELDS, table.T, strict=True))
        positions = column["position"][:, None] if given.rope_positions is None else given.rope_positions
        _check(0 <= positions.min() <= positions.max() < end, "a rotary position beyond its sequence")
        column["rope_lag"][:] = column["position"] - positions[:, 0]
        if count := len(given.indices):
            _check(given.values.shape == (count, wiring.row_width), "an image's rows of another width")
            column["image_row"][given.indices] = 1 + sum(map(len, self.image_values)) + np.arange(count)
            self.image_values.append(given.values)
            self.image_positions.append(positions[given.indices])
            if wiring.bidirectional != "none":
                _check(given.ends.max() <= end, "a part of an image whose rows see each other")
                column["trunk"][given.indices] = given.ends
        return table.ravel().tolist()

    def struct(self, top_k: int, wants_probabilities: bool, logit_tiles: np.ndarray | None) -> ctypes.Structure:
        """It points into this batch, and serves for one call."""
        rows, scored, indices = (values.buffer_info()[0] for values in self._arrays)
        counts = self.row_count, self.context_count
        recurrences = ctypes.addressof(self._recurrences), len(self._recurrences)
        tiles = (None, 0) if logit_tiles is None else (logit_tiles.ctypes.data, len(logit_tiles))
        outputs = top_k, wants_probabilities, *tiles
        return abi.Batch(
            rows, *counts, scored, self.scored_count, indices, self.most_branch_slots, *outputs, *recurrences
        )


def _checked_window_table(segment: Segment, window: int, block_count: int) -> Sequence[int]:
    table = segment.block_table if segment.window_table is None else segment.window_table
    first = max(segment.num_cached + 1 - window, 0) // abi.BLOCK_SIZE
    last = (segment.num_cached + len(segment.tokens) - 1) // abi.BLOCK_SIZE
    seen = table[first : last + 1]
    _check(last < len(table) and 0 <= min(seen) <= max(seen) < block_count, "a window whose blocks are gone")
    return table


def _check_settling(segment: Segment, state: RecurrentState) -> None:
    num_cached, settled = segment.num_cached, segment.settled
    end = num_cached + len(segment.tokens)
    _check(0 <= num_cached - state.length <= LOG_ROWS, "a state that does not fit its cache")
    _check(settled == state.length or num_cached <= settled <= end, "a state that reads only a part of its log")
    _check(end - settled <= LOG_ROWS, "more rows than a state's log holds")
    read = (segment.parents or ())[: max(settled - num_cached, 0)]
    _check(all(parent == row - 1 for row, parent in enumerate(read)), "a tree for a state to read")


def _paths(parents: Sequence[int], num_cached: int) -> list[tuple[int, list[int]]]:
    """What each new slot sees: all the slots before a trunk's end, and then those of its branch."""
    paths: list[tuple[int, list[int]]] = []
    for row, parent in enumerate(parents):
        _check(-1 <= parent < row, "a row before its parent")
        trunk, branch = paths[parent] if parent >= 0 else (num_cached, [])
        slot = num_cached + row
        paths.append((trunk + 1, []) if slot == trunk else (trunk, [*branch, slot]))
    return paths


def pack_moves(moves: Sequence[tuple[int, int]], block_count: int) -> "array[int]":
    slots = array("i", chain.from_iterable(moves))
    _check(0 <= min(slots) <= max(slots) < block_count * abi.BLOCK_SIZE, "a slot that does not exist")
    return slots


def _check(holds: bool, fault: str) -> None:
    if not holds:
        raise InferenceError(f"A pass was given {fault}. This is a fault in ovspec; --kernels openvino avoids it.")
