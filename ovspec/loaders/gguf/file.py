"""A GGUF file's metadata and tensors, with those of its further parts if it is split."""

from pathlib import Path
from typing import Any

import gguf

from ovspec.errors import ModelError, last_line
from ovspec.loaders.gguf.parts import parts_of


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        readers = [_read(part) for part in parts_of(path)]
        self._fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self._read_keys: set[str] = set()
        self.architecture = str(self.require("general.architecture"))
        if self.get("general.type") == "adapter":
            raise ModelError(
                f"{path.name} is a LoRA adapter, not a model. Merge it into its base model, and give that."
            )

    def get(self, key: str, default: Any = None) -> Any:
        self._read_keys.add(key)
        field = self._fields.get(key)
        return default if field is None else field.contents()

    def require(self, key: str) -> Any:
        if key not in self._fields:
            raise ModelError(f"{self.path} has no {key}, so it is not a whole language model. Download it again.")
        return self.get(key)

    def unread_keys(self) -> list[str]:
        return [key for key in self._fields if key not in self._read_keys]

    @property
    def weight_type(self) -> str:
        """That of most of its weights, such as Q8_0."""
        counts: dict[str, int] = {}
        for tensor in self.tensors.values():
            counts[tensor.tensor_type.name] = counts.get(tensor.tensor_type.name, 0) + tensor.n_elements
        return max(counts, key=counts.__getitem__)


def _read(path: Path) -> gguf.GGUFReader:
    try:
        return gguf.GGUFReader(path)
    except (OSError, ValueError, IndexError, KeyError, OverflowError, MemoryError) as error:
        raise ModelError(
            f"{path} is missing, cut short or not a GGUF file ({last_line(error)}). Download it again."
        ) from None
