"""The rows of one pass, as the kernels read them. Every index is checked here."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ovspec.backends.kernels import abi
from ovspec.errors import InferenceError


class SequenceInput(NamedTuple):
    """Tokens for the slots after the `cached` ones. The last `scored` of them get logits."""

    tokens: Sequence[int]
    cached: int
    block_table: Sequence[int]
    scored: int
    # For a tree, the slot that each of the sequence's last slots follows. Any other slot follows the one before it.
    parents: Sequence[int] = ()


class Batch:
    def __init__(self, sequences: Sequence[SequenceInput], token_count: int, block_count: int) -> None:
        rows: list[int] = []  # the fields of each native Row, in turn
        scored: list[int] = []
        indices: list[int] = []
        self.row_count = 0
        self.longest = 0  # in slots
        _check(len(sequences) > 0, "no sequence")
        for tokens, cached, block_table, wanted, parents in sequences:
            end = cached + len(tokens)
            _check(0 < wanted <= len(tokens), "more scored rows than tokens, or none")
            _check(0 <= min(tokens) <= max(tokens) < token_count, "a token that the embedding lacks")
            _check(0 <= cached < end <= len(block_table) * abi.BLOCK_SIZE, "too few blocks")
            _check(0 <= min(block_table) <= max(block_table) < block_count, "a block that does not exist")
            table = len(indices)
            indices += block_table
            if parents:
                for token, slot, (trunk, branch) in zip(
                    tokens, range(cached, end), _paths(parents, cached, end), strict=True
                ):
                    rows += (token, trunk + len(branch) - 1, slot, trunk, table, len(indices))
                    indices += branch
            else:
                for slot, token in enumerate(tokens, cached):
                    rows += (token, slot, slot, slot + 1, table, 0)
            self.row_count += len(tokens)
            scored += range(self.row_count - wanted, self.row_count)
            self.longest = max(self.longest, end)
        self.scored_count = len(scored)
        self._arrays = array("i", rows), array("i", scored), array("i", indices)

    def struct(self, top_k: int, wants_probabilities: bool) -> abi.Batch:
        """It points into this batch, and serves for one call."""
        rows, scored, indices = (values.buffer_info()[0] for values in self._arrays)
        return abi.Batch(rows, self.row_count, scored, self.scored_count, indices, top_k, wants_probabilities)


def _paths(parents: Sequence[int], cached: int, end: int) -> list[tuple[int, list[int]]]:
    """What each new slot sees: all the slots before a trunk's end, and then those of its branch."""
    first = end - len(parents)
    _check(first >= 0, "more parents than slots")
    paths: dict[int, tuple[int, list[int]]] = {}
    for slot, parent in enumerate(parents, first):
        _check(-1 <= parent < slot, "a row before its parent")
        trunk, branch = paths.get(parent, (parent + 1, []))
        paths[slot] = (trunk + 1, []) if slot == trunk else (trunk, [*branch, slot])
    return [paths.get(slot, (slot + 1, [])) for slot in range(cached, end)]


def _check(holds: bool, fault: str) -> None:
    if not holds:
        raise InferenceError(f"A pass was given {fault}. This is a fault in ovspec; --kernels openvino avoids it.")
