"""The tensors of a file that `torch.save` wrote: a zip of raw storages, and a pickle that says how to view them.

A pickle can call any function that it names. Here each name that weights need stands for a plain record, and every
other name is refused, so no code runs.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ovspec.errors import ModelError
from ovspec.graph.weights import Weight
from ovspec.loaders.stored import stored_tensor

_STORAGES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
_PICKLE = "data.pkl"
_MEMBER_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields that come before the data
_BEFORE_ZIP = b"\x80\x02\x8a\x0a"  # how the files of PyTorch 1.5 and older begin


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype


class _View(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _WeightsUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return name
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, start, shape, strides, *_: _View(storage, start, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda view, *_: view
        raise pickle.UnpicklingError(f"{module}.{name}")

    def persistent_load(self, saved: Any) -> _Storage:
        _, storage_class, key, *_ = saved
        return _Storage(key, np.dtype(_STORAGES[storage_class]))


def read_pickled(file: Path) -> dict[str, Weight]:
    try:
        with zipfile.ZipFile(file) as archive:
            (index,) = (name for name in archive.namelist() if name.endswith(f"/{_PICKLE}"))
            with archive.open(index) as stream:
                entries = _WeightsUnpickler(stream).load()
            tensors = {}
            for name, view in entries.items():
                if not isinstance(view, _View):
                    raise ModelError(f"{file}'s entry {name} is not a tensor. Save the weights alone, as a state dict.")
                member = archive.getinfo(f"{index.removesuffix(_PICKLE)}data/{view.storage.key}")
                tensors[str(name)] = _tensor(str(name), file, member, view)
            return tensors
    except ModelError:
        raise
    except Exception:  # a damaged pickle can raise anything
        raise _unreadable(file) from None


def _unreadable(file: Path) -> ModelError:
    if not file.is_file():
        return ModelError(f"{file} is missing. Download it again.")
    with file.open("rb") as stream:
        if stream.read(len(_BEFORE_ZIP)) == _BEFORE_ZIP:
            return ModelError(f"{file} is in the format of PyTorch 1.5 and older. Save it again, as safetensors.")
    return ModelError(f"{file} is cut short, damaged or holds more than weights. Download it again.")


def _tensor(name: str, file: Path, member: zipfile.ZipInfo, view: _View) -> Weight:
    dtype = view.storage.dtype
    span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    is_inside = (view.start + span) * dtype.itemsize <= member.file_size and prod(view.shape) <= span
    if member.compress_type != zipfile.ZIP_STORED or min((view.start, *view.shape, *view.strides)) < 0 or not is_inside:
        raise ValueError(name)
    with file.open("rb") as stream:
        stream.seek(member.header_offset)
        fields = sum(_MEMBER_HEADER.unpack(stream.read(_MEMBER_HEADER.size)))
    offset = member.header_offset + _MEMBER_HEADER.size + fields + view.start * dtype.itemsize
    if all(size == 1 or view.strides[axis] == prod(view.shape[axis + 1 :]) for axis, size in enumerate(view.shape)):
        return stored_tensor(name, file, offset, view.shape, dtype)

    storage = stored_tensor(name, file, offset, (span,), dtype)
    strides = [stride * dtype.itemsize for stride in view.strides]

    def read_rows(rows: slice) -> np.ndarray:
        """Of a transposed tensor, say, whose every row is spread over the whole storage."""
        return np.ndarray(view.shape, dtype, storage.array().view(np.uint8), strides=strides)[rows].copy()

    return Weight(name, view.shape, storage.format, read_rows)
