"""A prompt's images as runs of rows in its cache: what each run is known by, and what a pass needs for it."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import zip_longest
from typing import NamedTuple, Protocol

import numpy as np

from ovspec.vision.base import POSITION_AXES, PromptImage, Wiring


class Encoder(Protocol):
    """As `ImageEncoder` has them."""

    wiring: Wiring

    def key_of(self, image: PromptImage) -> str: ...

    def request(self, image: PromptImage, scope: str, user: object) -> Future[np.ndarray]: ...

    def withdraw(self, user: object) -> None: ...


class _Tile(NamedTuple):
    key: str  # its image's
    start: int
    stop: int
    image: PromptImage
    offset: int  # of its rows among its image's


class GivenRows(NamedTuple):
    """What images mean for one sequence's rows in a pass."""

    indices: np.ndarray  # of those that belong to an image
    values: np.ndarray  # for each of those, its embedding and whatever later layers add
    ends: np.ndarray  # for each of those, the cache's row after its tile
    rope_positions: np.ndarray | None  # [row, axis] for all the rows, if positions have several axes


class ImageRows:
    """One sequence's. An empty one is false."""

    def __init__(self, images: Sequence[PromptImage] = (), encoder: Encoder | None = None, scope: str = ""):
        self._encoder = encoder
        self._scope = scope
        self._requested: dict[PromptImage, Future[np.ndarray]] = {}
        self._tiles: list[_Tile] = []
        self._has_axes = self._is_bidirectional = False
        if encoder:
            wiring = encoder.wiring
            self._has_axes = wiring.rotation is not None
            self._is_bidirectional = wiring.bidirectional != "none"
            for image in images:
                key = encoder.key_of(image)
                size = image.layout.tile_tokens
                self._tiles += [
                    _Tile(key, start, start + size, image, n * size) for n, start in enumerate(image.starts)
                ]

    def __bool__(self) -> bool:
        return bool(self._tiles)

    # ---- For the caches. Every image has the same tokens, so its rows are told apart by these ----

    def keys(self, start: int = 0, stop: int = sys.maxsize) -> tuple[tuple[str, int], ...]:
        """Of the tiles that have any of these rows."""
        return tuple((tile.key, tile.start) for tile in self._within(start, stop)) if self._tiles else ()

    def shared_length(self, other: "ImageRows") -> int:
        """The rows before the first tile that differs."""
        for pair in zip_longest(self.keys(), other.keys()):
            if pair[0] != pair[1]:
                return min(key[1] for key in pair if key)
        return sys.maxsize

    # ---- For the scheduler ----

    def request_from(self, start: int) -> list[Future[np.ndarray]]:
        """Have the images encoded that have rows from `start` on."""
        return [self._request(tile.image) for tile in self._within(start, sys.maxsize)]

    def release(self) -> None:
        if self._encoder and self._requested:
            self._requested = {}
            self._encoder.withdraw(self)

    def end_of_chunk(self, start: int, stop: int) -> int:
        """Rows that see each other must share a pass. So it ends before their tile, or if it starts there, after."""
        if self._is_bidirectional:
            for tile in self._tiles:
                if tile.start < stop < tile.stop and start < stop:
                    return tile.start if start < tile.start else tile.stop
        return stop

    # ---- For the runners ----

    def for_pass(self, start: int, positions: Sequence[int]) -> GivenRows | None:
        """Of the rows from `start` on, which have these positions. None if they are like those of any text."""
        if not self._tiles or (start >= self._tiles[-1].stop and not self._has_axes):
            return None
        stop = start + len(positions)
        indices: list[int] = []
        ends: list[int] = []
        values = []
        for tile in self._within(start, stop):
            rows = range(max(tile.start, start), min(tile.stop, stop))
            first = tile.offset + rows.start - tile.start
            values.append(self._request(tile.image).result()[first : first + len(rows)])
            indices += range(rows.start - start, rows.stop - start)
            ends += [tile.stop] * len(rows)
        return GivenRows(
            np.array(indices, int),
            np.concatenate(values) if values else np.empty((0, 0), np.float32),
            np.array(ends, int),
            self._rope_positions(np.array(positions)) if self._has_axes else None,
        )

    def _rope_positions(self, positions: np.ndarray) -> np.ndarray:
        """An image's rows count along its lines and columns, and the text goes on after the longer of those."""
        found = np.repeat(positions[:, None], POSITION_AXES, 1)
        skipped = 0
        for tile in self._tiles:
            lines, columns = tile.image.layout.grid
            inside = (tile.start <= positions) & (positions < tile.stop)
            if inside.any():
                line, column = np.divmod(positions[inside] - tile.start, columns)
                found[inside] = tile.start - skipped + np.stack([0 * line, line, column], 1)
            saved = lines * columns - max(lines, columns)
            found[positions >= tile.stop] -= saved
            skipped += saved
        return found

    def _within(self, start: int, stop: int) -> list[_Tile]:
        return [tile for tile in self._tiles if tile.start < stop and start < tile.stop]

    def _request(self, image: PromptImage) -> Future[np.ndarray]:
        assert self._encoder is not None
        if image not in self._requested:
            self._requested[image] = self._encoder.request(image, self._scope, self)
        return self._requested[image]


NO_IMAGES = ImageRows()
