"""Reads the tensors of a safetensors file, and writes any checkpoint as one."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from ovspec.errors import ModelError
from ovspec.graph.weights import FLOAT_TYPES, Weight
from ovspec.loaders.stored import Checkpoint, stored_tensor
from ovspec.utils.files import replacing, write_json

_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U32": np.uint32,
    "U8": np.uint8,
    "BOOL": np.bool_,
}
_TYPE_NAMES = {np.dtype(dtype): name for name, dtype in _TYPES.items()}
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


def write_checkpoint(checkpoint: Checkpoint, folder: Path, *, fp32: bool) -> None:
    """As `config.json` and `model.safetensors`, in floats that transformers loads. The caller adds the tokenizer."""
    floats = np.dtype(np.float32 if fp32 else np.float16)
    dtypes = {
        name: floats if weight.grid or weight.format in FLOAT_TYPES else np.dtype(str(weight.format))
        for name, weight in checkpoint.tensors.items()
    }
    header = _header(checkpoint.tensors, dtypes)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "model.safetensors") as scratch, scratch.open("wb") as stream:
        stream.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        for name, weight in checkpoint.tensors.items():
            for rows in weight.chunks():
                stream.write(weight.array(rows).astype(dtypes[name], copy=False).tobytes())
    for index in folder.glob("*.index.json"):  # copied with the tokenizer, it would name the original's shards
        index.unlink()
    config = {key: value for key, value in checkpoint.config.items() if key != "torch_dtype"}
    write_json(folder / "config.json", config | {"dtype": floats.name})


def _header(tensors: dict[str, Weight], dtypes: dict[str, np.dtype]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, weight in tensors.items():
        end = start + weight.size * dtypes[name].itemsize
        entries[name] = {"dtype": _TYPE_NAMES[dtypes[name]], "shape": weight.shape, "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries).encode("utf-8")
    return header + b" " * (-len(header) % _LENGTH_BYTES)
