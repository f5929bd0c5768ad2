"""What a fit has done so far, on disk, so that it can go on after a kill. Each file appears whole or not at all."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from ovspec.graph.weights import Grid, Quantised, Weight
from ovspec.ir.storage import StoredTensor, read_tensor, write_rows
from ovspec.utils.files import digest, replacing

Arrays = dict[str, np.ndarray]


class Workspace:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def load(self, name: str) -> Arrays | None:
        file = self._folder / f"{name}.safetensors"
        return load_file(file) if file.is_file() else None

    def save(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        with replacing(self._folder / f"{name}.safetensors") as scratch:
            save_file({key: np.ascontiguousarray(array) for key, array in arrays.items()}, scratch)

    def once(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        arrays = self.load(name)
        if arrays is None:
            arrays = make()
            self.save(name, arrays)
        return arrays

    def save_matrix(self, weight: Weight, values: Quantised) -> None:
        stored = StoredTensor(weight.shape, values.grid, 0)
        with replacing(self._file_of(weight)) as scratch, scratch.open("wb") as file:
            for rows in weight.chunks(multiple=2):
                write_rows(file, stored, rows, values[rows])

    def matrix(self, weight: Weight, grid: Grid) -> Weight:
        return read_tensor(weight.name, self._file_of(weight), StoredTensor(weight.shape, grid, 0))

    def _file_of(self, weight: Weight) -> Path:
        return self._folder / f"{digest(weight.name)}.bin"
