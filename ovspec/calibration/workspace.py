"""What a fit has done so far, on disk, so that it can go on after a kill. Each file appears whole or not at all."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from ovspec.graph.views import stack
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
        return load(file.read_bytes()) if file.is_file() else None

    def save(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        with replacing(self._folder / f"{name}.safetensors") as scratch:
            scratch.write_bytes(save({key: np.ascontiguousarray(array) for key, array in arrays.items()}))

    def once(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        arrays = self.load(name)
        if arrays is None:
            arrays = make()
            self.save(name, arrays)
        return arrays

    def save_matrix(self, weight: Weight, values: Quantised, expert: int = 0) -> None:
        stored = StoredTensor(values.codes.shape, values.grid, 0)
        with replacing(self._file_of(weight, expert)) as scratch, scratch.open("wb") as file:
            write_rows(file, stored, slice(0, len(values.codes)), values)

    def matrix(self, weight: Weight, grid: Grid, experts: int) -> Weight:
        outputs, inputs = weight.shape
        stored = StoredTensor((outputs // experts, inputs), grid, 0)
        files = [self._file_of(weight, expert) for expert in range(experts)]
        return stack(weight.name, [read_tensor(weight.name, file, stored) for file in files])

    def _file_of(self, weight: Weight, expert: int) -> Path:
        return self._folder / f"{digest(weight.name, expert)}.bin"
