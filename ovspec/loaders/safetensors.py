"""The tensors of safetensors files."""

import json
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from ovspec.errors import ModelError
from ovspec.graph.weights import Weight, format_of

_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U32": np.uint32,
    "U8": np.uint8,
    "BOOL": np.bool_,
}
_LENGTH_BYTES = 8


def read_safetensors(file: Path) -> dict[str, Weight]:
    try:
        with safe_open(file, "np"):  # it checks every offset against the file's size
            pass
        with file.open("rb") as stream:
            header_bytes = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            header = json.loads(stream.read(header_bytes))
    except (SafetensorError, OSError):
        raise ModelError(f"{file} is missing, cut short or damaged. Download it again.") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise ModelError(f"{file} holds {name} as {entry['dtype']}, which ovspec cannot read. Use another file.")
        offset = _LENGTH_BYTES + header_bytes + entry["data_offsets"][0]
        tensors[name] = stored_tensor(name, file, offset, tuple(entry["shape"]), np.dtype(_TYPES[entry["dtype"]]))
    return tensors


def stored_tensor(name: str, file: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Weight:
    """Its rows are read and not mapped, so that what has been converted does not count as the process's memory."""
    shape = shape or (1,)
    row_items = prod(shape[1:])

    def read_rows(rows: slice) -> np.ndarray:
        values = np.empty((rows.stop - rows.start, *shape[1:]), dtype)
        with file.open("rb") as stream:
            stream.seek(offset + rows.start * row_items * dtype.itemsize)
            if stream.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
                raise ModelError(f"{file} is cut short. Download or copy it again.")
        return values

    return Weight(name, shape, format_of(dtype), read_rows)
