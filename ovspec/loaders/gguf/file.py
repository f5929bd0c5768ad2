"""A GGUF file's metadata and the places of its tensors, with those of its further parts if it is split.

The gguf library has a reader too, but it maps the whole file, and makes several arrays for each token.
"""

import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, LlamaFileType

from ovspec.errors import ModelError, last_line
from ovspec.loaders.gguf.parts import MAGIC, parts_of

_VERSIONS = (2, 3)
_MOST_AXES = 4
_LENGTH = struct.Struct("<Q")
_NUMBERS = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}


@dataclass(frozen=True)
class GgufTensor:
    file: Path
    offset: int
    shape: tuple[int, ...]  # in NumPy's order
    type: GGMLQuantizationType

    @property
    def row_bytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_weights * block_bytes

    @property
    def total_bytes(self) -> int:
        return prod(self.shape[:-1]) * self.row_bytes


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        parts = [_read_part(part) for part in parts_of(path)]
        self._fields = parts[0][0]
        self.tensors = {name: tensor for _, tensors in parts for name, tensor in tensors.items()}
        self._read_keys: set[str] = set()
        self.architecture = str(self.require("general.architecture"))
        if self.get("general.type") == "adapter":
            raise ModelError(
                f"{path.name} is a LoRA adapter in GGUF's format, not a model. "
                "Give the PEFT adapter that it was made from to --lora."
            )

    def get(self, key: str, default: Any = None) -> Any:
        self._read_keys.add(key)
        return self._fields.get(key, default)

    def require(self, key: str) -> Any:
        if key not in self._fields:
            raise ModelError(f"{self.path} has no {key}, so it is not a whole language model. Download it again.")
        return self.get(key)

    @contextmanager
    def checking_values(self) -> Iterator[None]:
        """Any key may hold a value of any type."""
        try:
            yield
        except ModelError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{self.path} has damaged metadata ({last_line(error)}). Download it again.") from None

    def unread_keys(self) -> list[str]:
        return [key for key in self._fields if key not in self._read_keys]

    @property
    def weight_type(self) -> str:
        """The name of its mix of types, such as Q4_K_M, or else the type of most of its weights."""
        mixes = {mix.value: mix.name.partition("_")[2] for mix in LlamaFileType}
        counts: Counter[str] = Counter()
        for tensor in self.tensors.values():
            counts[tensor.type.name] += prod(tensor.shape)
        stated = self.get("general.file_type")
        return (isinstance(stated, int) and mixes.get(stated)) or max(counts, key=counts.__getitem__)


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    try:
        with path.open("rb") as stream:
            return _Header(path, stream).read()
    except ModelError:
        raise
    except (OSError, ValueError, TypeError, ArithmeticError, RecursionError, struct.error):
        raise ModelError(f"{path} is missing, cut short or not a GGUF file. Download it again.") from None


class _Header:
    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path = path
        self._stream = stream
        self._file_bytes = path.stat().st_size

    def read(self) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
        if self._stream.read(len(MAGIC)) != MAGIC:
            raise ValueError
        if self._number("<I") not in _VERSIONS:
            raise ModelError(f"{self._path} is big-endian, or of a GGUF version other than 2 and 3. Use another file.")
        tensor_count = self._count()
        fields = {self._string(): self._value(self._number("<I")) for _ in range(self._count())}
        entries = {self._string(): self._tensor_entry() for _ in range(tensor_count)}

        start = self._stream.tell()
        start += -start % fields.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        tensors = {
            name: GgufTensor(self._path, start + offset, shape, kind) for name, (shape, kind, offset) in entries.items()
        }
        if any(tensor.offset + tensor.total_bytes > self._file_bytes for tensor in tensors.values()):
            raise ValueError
        return fields, tensors

    def _tensor_entry(self) -> tuple[tuple[int, ...], GGMLQuantizationType, int]:
        axes = self._number("<I")
        if not 0 < axes <= _MOST_AXES:
            raise ValueError
        shape = tuple(reversed([self._number("<Q") for _ in range(axes)]))
        kind = self._number("<I")
        if kind not in GGML_QUANT_SIZES:
            raise ModelError(
                f"{self._path.name} has weights of GGML type {kind}, which the gguf library does not know. "
                "Upgrade it with `pip install -U gguf`, or use a file of another type, such as Q4_K_M."
            )
        block_weights, _ = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block_weights:
            raise ValueError
        return shape, GGMLQuantizationType(kind), self._number("<Q")

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind == GGUFValueType.FLOAT32:
            return float(str(np.float32(self._number("<f"))))  # 0.6 as it was written, and not 0.6000000238
        if kind != GGUFValueType.ARRAY:
            return self._number(_NUMBERS[GGUFValueType(kind)])
        item = GGUFValueType(self._number("<I"))
        count = self._count()
        if item == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if item == GGUFValueType.ARRAY:
            return [self._value(item) for _ in range(count)]
        dtype = np.dtype(_NUMBERS[item])
        return np.frombuffer(self._stream.read(count * dtype.itemsize), dtype, count).tolist()

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self._stream.read(struct.calcsize(layout)))[0]

    def _count(self) -> int:
        """Checked, so that a damaged file cannot ask for more memory than its own size."""
        (count,) = _LENGTH.unpack(self._stream.read(_LENGTH.size))
        if count > self._file_bytes:
            raise ValueError
        return count

    def _string(self) -> str:
        return self._stream.read(self._count()).decode("utf-8", "replace")
