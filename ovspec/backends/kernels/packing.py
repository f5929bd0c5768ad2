"""Gives each weight its place in the packed file, and then streams them all into it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from ovspec.backends.kernels import tiles
from ovspec.backends.kernels.library import Library
from ovspec.backends.kernels.memory import CACHE_LINE
from ovspec.backends.kernels.plan import FLOAT_BYTES, Matrix, Span
from ovspec.graph.views import Rows, join_rows, share
from ovspec.graph.weights import Quantised, Weight
from ovspec.utils import progress
from ovspec.utils.integers import round_up

_HUGE_PAGE = 2 * 2**20

_Contents = Callable[[], Iterable[np.ndarray]]


class Packer:
    """No matrix is read before `write`, which reads each once, a few rows at a time."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.size = 0
        self._pending: list[tuple[Span, _Contents]] = []
        self._spans: dict[Weight | tuple[Weight, ...], Span] = {}  # so that a shared weight is stored once

    def array(self, values: np.ndarray) -> Span:
        return self._reserve(values.nbytes, lambda: [values])

    def vector(self, weight: Weight) -> Span:
        if weight not in self._spans:
            self._spans[weight] = self._reserve(weight.size * FLOAT_BYTES, lambda: [weight.floats()])
        return self._spans[weight]

    def matrix(self, parts: Sequence[Weight], *, is_sensitive: bool = False, experts: int = 1) -> Matrix:
        """The parts are on one grid, and their outputs follow each other. Each holds its share of all the `experts`.

        A matrix that `is_sensitive` to the rounding of its inputs gets smaller blocks, for a fifth more arithmetic.
        """
        parts = tuple(parts)
        grid = parts[0].grid
        inputs = parts[0].shape[1]
        outputs = sum(part.shape[0] for part in parts) // experts
        tile = self.library.tile
        if parts not in self._spans:
            size = experts * round_up(outputs, tile) * tiles.bytes_per_output(grid, inputs)
            self._spans[parts] = self._reserve(size, lambda: _tiles_by_expert(parts, experts, tile))
        sizes = tiles.block_sizes(grid, self.library) if grid else [0]
        # Without VNNI, int8 weights have gained the accuracy from their wide inputs.
        block_size = sizes[-1] if is_sensitive and not self.library.has_wide_inputs else sizes[0]
        return Matrix(self._spans[parts], (outputs, inputs), grid, block_size, experts)

    def write(self, file: BinaryIO) -> None:
        """In whole huge pages, since Linux then keeps the file in such pages, which are quicker to read."""
        page = np.empty(min(_HUGE_PAGE, self.size), np.uint8)
        written = 0
        for piece in self._pieces():
            while len(piece):
                filled = written % _HUGE_PAGE
                count = min(len(piece), _HUGE_PAGE - filled)
                page[filled : filled + count] = piece[:count]
                piece = piece[count:]
                written += count
                if written % _HUGE_PAGE == 0 or written == self.size:
                    file.write(page[: filled + count].data)
                    progress.report(written / self.size)

    def _pieces(self) -> Iterator[np.ndarray]:
        end = 0
        for span, contents in self._pending:
            yield np.zeros(span.offset - end, np.uint8)
            end = span.offset
            for piece in contents():
                end += piece.nbytes
                yield np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
            assert end == span.offset + span.size, "a weight's arrays are not those that its format calls for"

    def _reserve(self, size: int, contents: _Contents) -> Span:
        span = Span(round_up(self.size, CACHE_LINE), size)
        self._pending.append((span, contents))
        self.size = span.offset + size
        return span


def _tiles_by_expert(parts: Sequence[Weight], experts: int, tile: int) -> Iterator[np.ndarray]:
    for expert in range(experts):
        yield from _tiles([share(part, expert, experts) for part in parts], tile)


def _tiles(parts: Sequence[Weight], tile: int) -> Iterator[np.ndarray]:
    """Rows that do not fill a tile wait for the next part's. The last ones are repeated to fill theirs."""
    waiting: Rows | None = None
    for part in parts:
        for chunk in part.chunks(tile):
            rows = part.read(chunk) if part.grid else part.array(chunk).astype(np.float16)
            if waiting is not None:
                rows = join_rows([waiting, rows])
            whole = _count(rows) // tile * tile
            waiting = rows[whole:] if whole < _count(rows) else None
            if whole:
                yield tiles.to_tiles(rows[:whole], tile)
    if waiting is not None:
        yield tiles.to_tiles(waiting[np.arange(tile) % _count(waiting)], tile)


def _count(rows: Rows) -> int:
    return len(rows.codes if isinstance(rows, Quantised) else rows)
