"""A GGUF file's metadata and tensors, with those of its further parts if it is split."""

import re
from pathlib import Path
from typing import Any

import gguf

from ovspec.errors import ModelError, last_line

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        readers = [_read(part) for part in _parts(path)]
        self._fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.architecture = str(self.require("general.architecture"))

    def get(self, key: str, default: Any = None) -> Any:
        field = self._fields.get(key)
        return default if field is None else field.contents()

    def require(self, key: str) -> Any:
        if key not in self._fields:
            raise ModelError(f"{self.path} has no {key}, so it is not a whole language model. Download it again.")
        return self.get(key)

    @property
    def weight_type(self) -> str:
        """That of most of its weights, such as Q8_0."""
        counts: dict[str, int] = {}
        for tensor in self.tensors.values():
            counts[tensor.tensor_type.name] = counts.get(tensor.tensor_type.name, 0) + tensor.n_elements
        return max(counts, key=counts.__getitem__)


def _parts(path: Path) -> list[Path]:
    if not (split := _PART.search(path.name)):
        return [path]
    stem = path.name[: split.start()]
    return [path.with_name(f"{stem}-{number:05}-of-{split[1]}.gguf") for number in range(1, int(split[1]) + 1)]


def _read(path: Path) -> gguf.GGUFReader:
    try:
        return gguf.GGUFReader(path)
    except (OSError, ValueError, IndexError, KeyError, OverflowError, MemoryError) as error:
        raise ModelError(
            f"{path} is missing, cut short or not a GGUF file ({last_line(error)}). Download it again."
        ) from None
