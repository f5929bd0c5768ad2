"""Lays weights out for the kernels. No weight changes its value, but for float ones, which round to FP16.

A matrix is a run of tiles, each for `tile` outputs:

    integer tile = for each group: its lines, then `tile` scales and `tile` zero points in FP16
    line         = for each output: the next 4 bytes of its weights, unsigned
    FP16 tile    = for each input: `tile` weights
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from ovspec.backends.kernels import abi
from ovspec.backends.kernels.library import Library
from ovspec.backends.kernels.memory import CACHE_LINE, round_up
from ovspec.backends.kernels.plan import Linear, Matrix, Norm, Span

FLOAT_BITS = 16
# The inputs that share a scale, as 8-bit and as 16-bit integers. These are also the most whose sums cannot overflow.
NARROW_BLOCK, WIDE_BLOCK = 32, 256
_GROUP_TRAILER_BYTES = 4  # for one output
_HUGE_PAGE = 2 * 2**20


@dataclass(frozen=True)
class Weights:
    """A matrix as its graph stores it: (values - zero_points) * scales, for each output and group."""

    bits: int
    values: np.ndarray  # [output, group, bytes], two to a byte at 4 bits; or floats as [output, 1, input]
    is_signed: bool
    scales: np.ndarray  # [output, group]
    zero_points: np.ndarray
    bias: np.ndarray | None = None
    input_scales: np.ndarray | None = None

    @property
    def outputs(self) -> int:
        return len(self.values)

    @property
    def group_size(self) -> int:
        return self.values.shape[2] * (2 if self.bits == 4 else 1)

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * self.group_size

    def only(self, outputs: slice) -> "Weights":
        bias = None if self.bias is None else self.bias[outputs]
        scales, zero_points = self.scales[outputs], self.zero_points[outputs]
        return replace(self, values=self.values[outputs], scales=scales, zero_points=zero_points, bias=bias)


def packed_size(matrix: Matrix, tile: int) -> int:
    outputs = round_up(matrix.outputs, tile)
    if matrix.bits == FLOAT_BITS:
        return outputs * matrix.inputs * FLOAT_BITS // 8
    group_bytes = round_up(matrix.group_size, matrix.block_size) * matrix.bits // 8 + _GROUP_TRAILER_BYTES
    return outputs * (matrix.inputs // matrix.group_size) * group_bytes


def largest_block(bits: int, library: Library) -> int:
    return WIDE_BLOCK if bits == 8 and library.has_wide_inputs else NARROW_BLOCK


def unpack_nibbles(values: np.ndarray) -> np.ndarray:
    return np.stack([values & 0x0F, values >> 4], -1).reshape(*values.shape[:-1], -1)


class Packer:
    """Gives each weight its place at once, and does the work only in `write`, one matrix at a time."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._pending: list[tuple[Span, Callable[[], np.ndarray]]] = []
        self.size = 0

    def array(self, values: np.ndarray) -> Span:
        return self._reserve(values.nbytes, lambda: values)

    def norm(self, weight: np.ndarray, epsilon: float) -> Norm:
        return Norm(self.array(weight.astype(np.float32)), len(weight), epsilon)

    def linear(self, parts: Sequence[Weights], *, is_sensitive: bool = False) -> Linear:
        """Neighbours that are stored alike become one matrix, which the threads then share out in one go.

        A matrix that `is_sensitive` to the rounding of its inputs gets smaller blocks, for a fifth more arithmetic.
        """
        return tuple(self._matrix(list(alike), is_sensitive) for _, alike in itertools.groupby(parts, _storage))

    def write(self, file: BinaryIO) -> None:
        """In whole huge pages, since Linux then keeps the file in such pages, which are quicker to read."""
        unwritten, end = bytearray(), 0
        for span, make in self._pending:
            unwritten += bytes(span.offset - end)
            unwritten += np.ascontiguousarray(make()).data
            end = span.offset + span.size
            whole = len(unwritten) // _HUGE_PAGE * _HUGE_PAGE
            file.write(memoryview(unwritten)[:whole])
            unwritten = unwritten[whole:]
        file.write(unwritten)

    def _reserve(self, size: int, make: Callable[[], np.ndarray]) -> Span:
        span = Span(round_up(self.size, CACHE_LINE), size)
        self._pending.append((span, make))
        self.size = span.offset + size
        return span

    def _matrix(self, parts: list[Weights], is_sensitive: bool) -> Matrix:
        first, tile = parts[0], self._library.tile
        outputs = sum(part.outputs for part in parts)
        bias = input_scales = None
        if any(part.bias is not None for part in parts):
            biases = [np.zeros(part.outputs) if part.bias is None else part.bias for part in parts]
            bias = self.array(_join(biases, tile).astype(np.float32))
        if first.input_scales is not None:
            input_scales = self.array(first.input_scales.astype(np.float32))
        block_size = self._block_size(first, is_sensitive)
        matrix = Matrix(Span(0, 0), bias, input_scales, first.bits, first.inputs, outputs, first.group_size, block_size)
        tiles = self._reserve(packed_size(matrix, tile), lambda: _tiles(parts, tile, block_size))
        return replace(matrix, tiles=tiles)

    def _block_size(self, weights: Weights, is_sensitive: bool) -> int:
        """The largest that needs no more padding than the smallest."""
        largest = largest_block(weights.bits, self._library)
        if is_sensitive and not self._library.has_wide_inputs:  # wide inputs have gained the accuracy elsewhere
            largest = abi.INPUT_STEP
        padded = round_up(weights.group_size, abi.INPUT_STEP)
        return next(size for size in range(largest, 0, -abi.INPUT_STEP) if padded % size == 0)


def _storage(weights: Weights) -> tuple[object, ...]:
    return weights.bits, weights.group_size, None if weights.input_scales is None else weights.input_scales.tobytes()


def _join(parts: Sequence[np.ndarray], tile: int) -> np.ndarray:
    """One after the other, and then zeros up to a whole tile."""
    missing = -sum(map(len, parts)) % tile
    return np.concatenate([*parts, np.zeros((missing, *parts[0].shape[1:]), parts[0].dtype)])


def _by_tile(rows: np.ndarray, tile: int) -> np.ndarray:
    """From [output, group, item] to [tile, group, bytes], with the outputs of one item side by side."""
    outputs, groups, items = rows.shape
    tiled = rows.reshape(outputs // tile, tile, groups, items).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(tiled).reshape(outputs // tile, groups, -1).view(np.uint8)


def _tiles(parts: Sequence[Weights], tile: int, block_size: int) -> np.ndarray:
    if parts[0].bits == FLOAT_BITS:
        return _by_tile(_join([part.values.astype(np.float16) for part in parts], tile), tile)
    parts = [_pad_groups(_unsigned(part), block_size) for part in parts]
    words = _join([part.values for part in parts], tile).view(np.uint32)
    trailers = [np.stack([part.scales, part.zero_points], -1).astype(np.float16) for part in parts]
    return np.concatenate([_by_tile(words, tile), _by_tile(_join(trailers, tile), tile)], -1)


def _unsigned(weights: Weights) -> Weights:
    """Flipping the sign bit adds half the range, which the zero point takes off again."""
    if not weights.is_signed:
        return weights
    sign_bits = np.uint8(0x88 if weights.bits == 4 else 0x80)
    zero_points = weights.zero_points.astype(np.int16) + 2 ** (weights.bits - 1)
    return replace(weights, values=weights.values ^ sign_bits, zero_points=zero_points, is_signed=False)


def _pad_groups(weights: Weights, block_size: int) -> Weights:
    """To whole blocks, with the zero point."""
    missing = -weights.group_size % block_size * weights.bits // 8
    if not missing:
        return weights
    zero_bytes = weights.zero_points.astype(np.uint8) * np.uint8(0x11 if weights.bits == 4 else 1)
    return replace(weights, values=np.concatenate([weights.values, np.repeat(zero_bytes[..., None], missing, -1)], -1))
