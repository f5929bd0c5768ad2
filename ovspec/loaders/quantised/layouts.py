"""Each maker's tensors for one quantised module, as that module's one weight."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np

from ovspec.errors import ModelError
from ovspec.graph.views import flatten
from ovspec.graph.weights import FLOAT_TYPES, Grid, Quantised, Weight
from ovspec.loaders.quantised.matrix import CodedMatrix, Rows, unpack_bits, words_for
from ovspec.loaders.quantised.scheme import Scheme
from ovspec.loaders.stored import FP4_LEVELS

_WORDS = ("int32", "uint32")
_FP8 = ("float8_e4m3fn", "float8_e5m2")
_SCALES = (*FLOAT_TYPES, "float8_e8m0fnu")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs is
_MXFP4 = Grid(4, 32, table=FP4_LEVELS, scale_format="e8m0")
# How the maker's engine rounds activations and the KV cache. Ours round theirs in their own way.
_OF_ACTIVATIONS = re.compile(r".*\.(input|output|activation|[qkv]|kv|prob)_(scale|scale_ub|zero_point)")
_OF_WEIGHTS = re.compile(r".*\.(scales|biases|qweight|qzeros|g_idx|weight_\w+|\w+_scale(_inv)?)")


class _Module:
    """Hands out the tensors of one module, and takes them from those that are left."""

    def __init__(self, name: str, left: dict[str, Weight], scheme: Scheme) -> None:
        self.name = name
        self.scheme = scheme.overrides.get(name, scheme)
        self._left = left

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._left

    def take(self, part: str, formats: tuple[str, ...], *shape: int | None) -> Weight:
        """An axis that is None may have any size. With no shape given, any shape will do."""
        if not self.has(part):
            raise ModelError(f"The model lacks the tensor {self.name}.{part}. Download the whole checkpoint again.")
        tensor = self._left.pop(f"{self.name}.{part}")
        sizes_fit = all(wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=False))
        shape_fits = not shape or (len(shape) == len(tensor.shape) and sizes_fit)
        if not (tensor.format in formats and tensor.size and shape_fits):
            raise self.misfit(tensor)
        return tensor

    def misfit(self, tensor: Weight) -> ModelError:
        return ModelError(
            f"The model's {tensor.name} is {tensor.format} of the shape {tensor.shape}, which does not fit its other "
            f"tensors and its config's {self.scheme.name} settings. Use the config that belongs to these weights."
        )

    def bits_of(self, packed: Weight, count: int) -> int:
        """By how many words a row of `count` codes takes."""
        for bits in self.scheme.bits:
            if words_for(count, bits) == packed.shape[-1]:
                return bits
        raise self.misfit(packed)

    def block_of(self, shape: tuple[int, int], scales: Weight, counts: tuple[int, ...]) -> tuple[int, int]:
        """The outputs and inputs that share a scale, if there are `counts` scales along those two axes."""
        whole_rows = [(1, shape[1]), shape]
        for block in (*self.scheme.blocks, *whole_rows):
            if counts == (-(-shape[0] // block[0]), -(-shape[1] // block[1])):
                return block
        raise self.misfit(scales)

    def groups(self, part: str, inputs: int, count: int) -> np.ndarray | None:
        """Each input's group, if the module lists them."""
        if not self.has(part):
            return None
        listed = self.take(part, ("int32", "int64"), inputs)
        groups = listed.array().astype(np.int32)
        if (groups == -1).all():  # never filled in
            return None
        if groups.min() < 0 or groups.max() >= count:
            raise self.misfit(listed)
        return groups


def unpack_tensors(stored: Mapping[str, Weight], scheme: Scheme) -> dict[str, Weight]:
    """A module that its maker left in floats stays as it is."""
    left = {name: tensor for name, tensor in stored.items() if not _OF_ACTIVATIONS.fullmatch(name)}
    weights = {}
    for name in list(left):
        if scheme.name == "MXFP4":
            if name.endswith("_blocks"):
                module = name.removesuffix("_blocks")
                weights[f"{module}.weight"] = _mxfp4_experts(module, left, scheme)
            continue
        module, _, part = name.rpartition(".")
        if name in left and (read := _READERS[scheme.name].get(part)):
            weights[f"{module}.weight"] = read(_Module(module, left, scheme))
    for name, tensor in left.items():
        if _OF_WEIGHTS.fullmatch(name) or tensor.format in (*_FP8, "int8", "uint32"):
            raise ModelError(
                f"The model's {name} is not in the {scheme.name} layout that its config names, or lacks its scales. "
                "Download the whole checkpoint again, or use the unquantised one."
            )
    return left | weights


def _mxfp4_experts(name: str, left: dict[str, Weight], scheme: Scheme) -> Weight:
    """gpt-oss's, with all the experts' rows in turn."""
    parent, _, projection = name.rpartition(".")
    module = _Module(parent, left, scheme)
    blocks = module.take(f"{projection}_blocks", ("uint8",), None, None, None, _MXFP4.group_size // 2)
    codes = flatten(blocks, name)
    exponents = flatten(module.take(f"{projection}_scales", ("uint8",), *blocks.shape[:3]), name)

    def read_rows(rows: slice) -> Quantised:
        return Quantised(_MXFP4, unpack_bits(codes.array(rows), _MXFP4.bits), exponents.array(rows))

    return Weight(f"{name}.weight", (codes.shape[0], 2 * codes.shape[1]), _MXFP4, read_rows)


@lru_cache(maxsize=9)  # the three tensors each of q, k and v
def _whole(tensor: Weight) -> np.ndarray:
    """AWQ and GPTQ store a matrix transposed, so each of our rows is spread over the whole of a tensor."""
    return tensor.array()


def _across(tensor: Weight, bits: int, order: list[int] | None = None) -> Rows:
    """The rows of a matrix that is stored as [input, packed outputs]."""

    def read(rows: slice) -> np.ndarray:
        first = rows.start // 32  # 32 codes fill whole words, whatever their bits
        codes = unpack_bits(_whole(tensor)[:, first * bits : words_for(rows.stop, bits)], bits).T
        places = np.arange(rows.start - first * 32, rows.stop - first * 32)
        return codes[places - places % 8 + np.array(order)[places % 8] if order else places]

    return read


def _columns(tensor: Weight) -> Rows:
    return lambda rows: _whole(tensor)[:, rows].T


def _one_if_alike(zero_points: Rows, rows: int, bits: int) -> Rows | int:
    """A symmetric matrix stores the middle code for every group."""
    middle = 2 ** (bits - 1)
    return middle if (zero_points(slice(0, rows)) == middle).all() else zero_points


def _awq(module: _Module) -> Weight:
    scales = module.take("scales", _SCALES, None, None)
    count, outputs = scales.shape
    packed = module.take("qweight", _WORDS, None, words_for(outputs, 4))
    zeros = module.take("qzeros", _WORDS, count, packed.shape[1])
    shape = (outputs, packed.shape[0])
    _, group_size = module.block_of(shape, scales, (outputs, count))
    return CodedMatrix(
        f"{module.name}.weight",
        shape,
        bits=4,
        codes=_across(packed, 4, _AWQ_ORDER),
        scales=_columns(scales),
        groups=np.arange(shape[1]) // group_size,
        zero_points=_one_if_alike(_across(zeros, 4, _AWQ_ORDER), outputs, 4),
    ).as_weight()


def _gptq(module: _Module) -> Weight:
    """The codes are packed along the inputs, and the zero points along the outputs."""
    scales = module.take("scales", _SCALES, None, None)
    count, outputs = scales.shape
    zeros = module.take("qzeros", _WORDS, count, None)
    bits = module.bits_of(zeros, outputs)
    packed = module.take("qweight", _WORDS, None, outputs)
    shape = (outputs, packed.shape[0] * 32 // bits)
    groups = module.groups("g_idx", shape[1], count)
    if groups is None:
        groups = np.arange(shape[1]) // module.block_of(shape, scales, (outputs, count))[1]

    def zero_points(rows: slice) -> np.ndarray:
        return (_across(zeros, bits)(rows) + np.uint8(module.scheme.zero_points_less_one)) & (2**bits - 1)

    return CodedMatrix(
        f"{module.name}.weight",
        shape,
        bits,
        codes=lambda rows: unpack_bits(_columns(packed)(rows), bits),
        scales=_columns(scales),
        groups=groups,
        zero_points=_one_if_alike(zero_points, outputs, bits),
    ).as_weight()


def _scaled(module: _Module) -> Weight:
    """FP8 and compressed-tensors: a scale for the whole matrix, or for each row, group or block."""
    scales = module.take("weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale", _SCALES)
    counts = (*scales.shape, 1) if len(scales.shape) == 1 else scales.shape
    shape, bits, codes = _packed_codes(module) if module.has("weight_packed") else _plain_codes(module)
    block_outputs, block_inputs = module.block_of(shape, scales, counts)
    groups = module.groups("weight_g_idx", shape[1], counts[1])

    def by_row(values: Callable[[], np.ndarray]) -> Rows:
        return lambda rows: values().reshape(counts)[np.arange(rows.start, rows.stop) // block_outputs]

    zero_points: Rows | int = 2 ** (bits - 1) if bits else 0
    if module.has("weight_zero_point"):
        zeros = _zero_points(module, counts, bits)
        zero_points = _one_if_alike(by_row(zeros), shape[0], bits) if bits else by_row(zeros)
    return CodedMatrix(
        f"{module.name}.weight",
        shape,
        bits,
        codes,
        scales=by_row(lambda: _whole(scales)),
        groups=np.arange(shape[1]) // block_inputs if groups is None else groups,
        zero_points=zero_points,
    ).as_weight()


def _zero_points(module: _Module, counts: tuple[int, ...], bits: int | None) -> Callable[[], np.ndarray]:
    """One for each scale. Newer releases pack them, along the outputs."""
    zeros = module.take("weight_zero_point", ("int8", "int32") if bits else _FP8)
    if bits and zeros.format == "int32" and zeros.shape == (words_for(counts[0], bits), counts[1]):
        return lambda: unpack_bits(_whole(zeros).T, bits).T[: counts[0]]
    if zeros.size != counts[0] * counts[1]:
        raise module.misfit(zeros)
    return lambda: _unsigned(_whole(zeros), bits) if bits else _whole(zeros)


_Codes = tuple[tuple[int, int], int | None, Rows]  # the matrix's shape, the bits of a code, and the codes


def _packed_codes(module: _Module) -> _Codes:
    outputs, inputs = module.take("weight_shape", ("int32", "int64"), 2).array().tolist()
    packed = module.take("weight_packed", _WORDS, outputs, None)
    bits = module.bits_of(packed, inputs)
    return (outputs, inputs), bits, lambda rows: unpack_bits(packed.array(rows), bits)[:, :inputs]


def _plain_codes(module: _Module) -> _Codes:
    stored = module.take("weight", ("int8", *_FP8), None, None)
    outputs, inputs = stored.shape
    if stored.format == "int8":
        return (outputs, inputs), 8, lambda rows: _unsigned(stored.array(rows), 8)
    values = (
        np.arange(256, dtype=np.uint8).view(str(stored.format)).astype(np.float32)
    )  # far quicker than converting each
    return (outputs, inputs), None, lambda rows: values[stored.array(rows).view(np.uint8)]


def _unsigned(codes: np.ndarray, bits: int) -> np.ndarray:
    return codes.astype(np.uint8) + np.uint8(2 ** (bits - 1))


def _mlx(module: _Module) -> Weight:
    """weight = scale * code + bias, or else MXFP4."""
    name = f"{module.name}.weight"
    (bits,) = module.scheme.bits
    packed = module.take("weight", _WORDS, None, None)
    shape = (packed.shape[0], packed.shape[1] * 32 // bits)

    def codes(rows: slice) -> np.ndarray:
        return unpack_bits(packed.array(rows), bits)

    if bits == _MXFP4.bits and not module.has("biases"):
        exponents = module.take("scales", ("uint8",), shape[0], shape[1] // _MXFP4.group_size)
        return Weight(name, shape, _MXFP4, lambda rows: Quantised(_MXFP4, codes(rows), exponents.array(rows)))
    scales = module.take("scales", _SCALES, shape[0], None)
    biases = module.take("biases", _SCALES, *scales.shape)
    groups = np.arange(shape[1]) // module.block_of(shape, scales, scales.shape)[1]
    matrix = CodedMatrix(name, shape, bits, codes, scales.floats, groups, offsets=lambda rows: -biases.floats(rows))
    return matrix.as_weight()


# By the tensor that shows a module to be quantised.
_READERS: dict[str, dict[str, Callable[[_Module], Weight]]] = {
    "AWQ": {"qweight": _awq},
    "GPTQ": {"qweight": _gptq},
    "compressed-tensors": {"weight_scale": _scaled},
    "FP8": {"weight_scale": _scaled, "weight_scale_inv": _scaled},
    "MLX": {"scales": _mlx},
}
