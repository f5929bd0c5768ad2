"""GGML's block formats, each as the grid that holds exactly its values. The layouts are those of `ggml-common.h`."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import gguf
import numpy as np

from ovspec.errors import ModelError
from ovspec.graph.weights import FLOAT_TYPES, Grid, Quantised, Weight
from ovspec.loaders.gguf.file import GgufTensor
from ovspec.loaders.stored import FP4_LEVELS, stored_tensor

FLOATS = ("F64", "F32", "F16", "BF16")

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# Each takes blocks as a record array, and gives the arrays of a `Quantised` with a row for each block.
Arrays = dict[str, np.ndarray]


def _fields(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """A `run` of bytes holds as many values in its lowest `bits`, the next ones above those, and so on."""
    runs = packed.reshape(len(packed), -1, run)
    values = np.empty((*runs.shape[:2], 8 // bits, run), np.uint8)
    runs = np.ascontiguousarray(runs)
    for place in range(8 // bits):
        values[:, :, place] = (runs >> place * bits) & (2**bits - 1)
    return values.reshape(len(packed), -1)


def _q8_0(blocks: np.ndarray) -> Arrays:
    return {"codes": blocks["qs"] ^ 0x80, "scales": blocks["d"]}


def _of_32(blocks: np.ndarray) -> Arrays:
    """Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL and MXFP4: four low bits, perhaps a fifth, and perhaps a minimum."""
    names = blocks.dtype.names or ()
    arrays = {"codes": _fields(blocks["qs"], 4, 16), "scales": blocks["d"]}
    if "qh" in names:
        arrays["codes"] |= np.unpackbits(blocks["qh"], axis=1, bitorder="little") << 4
    if "m" in names:
        arrays["offsets"] = -blocks["m"]
    return arrays


def _q2_k(blocks: np.ndarray) -> Arrays:
    return {
        "codes": _fields(blocks["qs"], 2, 32),
        "scales": (blocks["scales"] & 0x0F).view(np.int8),
        "offsets": (blocks["scales"] >> 4).view(np.int8),
        "super_scales": blocks["d"],
        "super_offsets": blocks["dmin"],
    }


def _q3_k(blocks: np.ndarray) -> Arrays:
    codes = _fields(blocks["qs"], 2, 32) | _fields(blocks["hmask"], 1, 32) << 2
    scales = _fields(blocks["scales_l"], 4, 8) | _fields(blocks["scales_h"], 2, 4) << 4
    # Its zero is 4. Moved to the middle of four bits, the grid is symmetric.
    return {"codes": codes + 4, "scales": scales.view(np.int8) - 32, "super_scales": blocks["d"]}


def _q4_k_or_q5_k(blocks: np.ndarray) -> Arrays:
    codes = _fields(blocks["qs"], 4, 32)
    if "qh" in (blocks.dtype.names or ()):
        codes |= _fields(blocks["qh"], 1, 32) << 4
    # Six bits each. The last four groups have their low bits in `rest`, and their high bits above the first four's.
    scales, offsets, rest = np.split(blocks["scales"], 3, axis=1)
    return {
        "codes": codes,
        "scales": np.hstack([scales & 0x3F, (rest & 0x0F) | (scales >> 6) << 4]).view(np.int8),
        "offsets": np.hstack([offsets & 0x3F, (rest >> 4) | (offsets >> 6) << 4]).view(np.int8),
        "super_scales": blocks["d"],
        "super_offsets": blocks["dmin"],
    }


def _q6_k(blocks: np.ndarray) -> Arrays:
    codes = _fields(blocks["ql"], 4, 64) | _fields(blocks["qh"], 2, 32) << 4
    return {"codes": codes, "scales": blocks["scales"], "super_scales": blocks["d"]}


def _iq4_xs(blocks: np.ndarray) -> Arrays:
    scales = _fields(blocks["scales_l"], 4, 1) | _fields(blocks["scales_h"], 2, 1) << 4
    return {"codes": _fields(blocks["qs"], 4, 16), "scales": scales.view(np.int8) - 32, "super_scales": blocks["d"]}


@dataclass(frozen=True)
class _Format:
    grid: Grid
    block: np.dtype
    unpack: Callable[[np.ndarray], Arrays]

    def read(self, rows: np.ndarray) -> Quantised:
        arrays = self.unpack(rows.reshape(-1).view(self.block))
        width = rows.shape[1] // self.block.itemsize
        by_row = {
            name: np.ascontiguousarray(array).reshape(len(rows), width * prod(array.shape[1:]))
            for name, array in arrays.items()
        }
        return Quantised(self.grid, **by_row)


def _block(**members: str) -> np.dtype:
    return np.dtype(list(members.items()))


_FORMATS = {
    "Q8_0": _Format(Grid(8, 32, zero_point=128), _block(d="f2", qs="32u1"), _q8_0),
    "Q4_0": _Format(Grid(4, 32, zero_point=8), _block(d="f2", qs="16u1"), _of_32),
    "Q4_1": _Format(Grid(4, 32, has_offsets=True), _block(d="f2", m="f2", qs="16u1"), _of_32),
    "Q5_0": _Format(Grid(5, 32, zero_point=16), _block(d="f2", qh="4u1", qs="16u1"), _of_32),
    "Q5_1": _Format(Grid(5, 32, has_offsets=True), _block(d="f2", m="f2", qh="4u1", qs="16u1"), _of_32),
    "IQ4_NL": _Format(Grid(4, 32, table=_IQ4_LEVELS), _block(d="f2", qs="16u1"), _of_32),
    "MXFP4": _Format(Grid(4, 32, table=FP4_LEVELS, scale_format="e8m0"), _block(d="u1", qs="16u1"), _of_32),
    "Q2_K": _Format(
        Grid(4, 16, has_offsets=True, scale_format="i8"),
        _block(scales="16u1", qs="64u1", d="f2", dmin="f2"),
        _q2_k,
    ),
    "Q3_K": _Format(
        Grid(4, 16, zero_point=8, scale_format="i8"),
        _block(hmask="32u1", qs="64u1", scales_l="8u1", scales_h="4u1", d="f2"),
        _q3_k,
    ),
    "Q4_K": _Format(
        Grid(4, 32, has_offsets=True, scale_format="i8"),
        _block(d="f2", dmin="f2", scales="12u1", qs="128u1"),
        _q4_k_or_q5_k,
    ),
    "Q5_K": _Format(
        Grid(5, 32, has_offsets=True, scale_format="i8"),
        _block(d="f2", dmin="f2", scales="12u1", qh="32u1", qs="128u1"),
        _q4_k_or_q5_k,
    ),
    "Q6_K": _Format(
        Grid(6, 16, zero_point=32, scale_format="i8"),
        _block(ql="128u1", qh="64u1", scales="16i1", d="f2"),
        _q6_k,
    ),
    "IQ4_XS": _Format(
        Grid(4, 32, table=_IQ4_LEVELS, scale_format="i8"),
        _block(d="f2", scales_h="2u1", scales_l="4u1", qs="128u1"),
        _iq4_xs,
    ),
}


def as_weight(name: str, tensor: GgufTensor) -> Weight:
    """Of a vector or a matrix. A rarer type, all of which have fewer than five bits, is widened to Q8_0's grid."""
    kind = tensor.type.name
    if kind in FLOATS:
        return stored_tensor(name, tensor.file, tensor.offset, tensor.shape, FLOAT_TYPES[kind.lower()])
    if len(tensor.shape) != 2 or not (kind in _FORMATS or _can_widen(tensor)):
        raise ModelError(f"{tensor.file.name} holds {name} as {kind}, which ovspec cannot read. Use another file.")
    stored = stored_tensor(name, tensor.file, tensor.offset, (tensor.shape[0], tensor.row_bytes), np.dtype(np.uint8))
    layout = _FORMATS.get(kind, _FORMATS["Q8_0"])

    def read_rows(rows: slice) -> Quantised:
        blocks = stored.array(rows)
        if kind not in _FORMATS:
            with np.errstate(all="ignore"):
                blocks = gguf.quantize(gguf.dequantize(blocks, tensor.type), gguf.GGMLQuantizationType.Q8_0)
        values = layout.read(blocks)
        if not all(np.isfinite(array).all() for array in values.arrays.values() if array.dtype == np.float16):
            raise ModelError(f"{tensor.file} holds NaN or infinity in {name}. Download it again.")
        return values

    return Weight(name, tensor.shape, layout.grid, read_rows)


def _can_widen(tensor: GgufTensor) -> bool:
    try:
        gguf.dequantize(np.zeros((1, tensor.row_bytes), np.uint8), tensor.type)
    except NotImplementedError:
        return False
    return True
