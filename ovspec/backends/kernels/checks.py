"""The kernels are compared with two references before they are trusted with a user's text."""

import io
from functools import cache

import numpy as np
import openvino as ov

from ovspec.backends.devices import Device
from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels import abi
from ovspec.backends.kernels.batch import Segment
from ovspec.backends.kernels.binding import Packed
from ovspec.backends.kernels.library import PORTABLE, Library, load_library
from ovspec.backends.kernels.lowering import lower
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.kernels.packing import Packer
from ovspec.backends.kernels.threads import ThreadPool
from ovspec.graph import ops
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model
from ovspec.graph.ops import Value
from ovspec.graph.weights import Grid, Quantised, Weight
from ovspec.transforms import graph
from ovspec.utils.core import core
from ovspec.utils.logit_error import logit_error

_CHECKED_TOKENS = 21  # more rows than fit in the registers, and not a multiple of those
_CHECKED_LOOKAHEAD = 8  # of them, for DFlash
# Of `logit_error`. Quantised activations give up to about a quarter of this, and a wrong plan far more.
_TOLERANCE = 0.15


class MismatchError(UnsupportedError):
    """Unlike a graph that the kernels do not take, this is a fault, and so gets a warning."""


def _logits(model: KernelModel, tokens: list[int], features: np.ndarray | None = None) -> np.ndarray:
    assert len(tokens) <= abi.BLOCK_SIZE
    model.grow_cache(1)
    model.grow_cache(1, slides=True)
    hidden = [] if features is None else [model.project(features)]
    if model.plan.is_dflash:
        segment = Segment(tokens[:-_CHECKED_LOOKAHEAD], 0, [0], _CHECKED_LOOKAHEAD, None, tokens[-_CHECKED_LOOKAHEAD:])
        return model.forward([segment], hidden).logits
    return model.forward([Segment(tokens, 0, [0], len(tokens))], hidden).logits


def check_against_openvino(model: KernelModel, original: ov.Model) -> None:
    """`original` is the graph that the model was imported from. This guards against a misreading of it."""
    random = np.random.default_rng(0)
    tokens = random.integers(model.vocab_size, size=_CHECKED_TOKENS)
    inputs = {
        "input_ids": tokens[None],
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(len(tokens))[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    features = None
    if model.plan.head:
        num_lookahead = _CHECKED_LOOKAHEAD if model.plan.is_dflash else 0
        inputs["input_ids"] = tokens[None, -num_lookahead:]
        features = random.standard_normal((len(tokens) - num_lookahead, model.feature_width), np.float32)
        inputs[graph.HIDDEN_IN] = features[None]
    names = {name for port in original.inputs for name in port.get_names()}
    compiled = core().compile_model(original, "CPU", Device("CPU", exact=True).properties())
    wanted = compiled({name: values for name, values in inputs.items() if name in names})["logits"][0]
    if not logit_error(_logits(model, tokens.tolist(), features), wanted) < _TOLERANCE:
        raise MismatchError("the native pass did not give OpenVINO's logits for this model")


@cache
def check_instruction_set(library: Library) -> None:
    """Against the portable build, in milliseconds. This guards the CPUs on which the tests have never run."""
    tokens = list(range(_CHECKED_TOKENS))
    model = _small_model()
    found, wanted = (_logits(_in_memory(model, built), tokens) for built in (library, load_library(PORTABLE)))
    if not logit_error(found, wanted) < _TOLERANCE:
        raise MismatchError("the native pass failed its self-check on this CPU")


def _in_memory(model: Model, library: Library) -> KernelModel:
    packer = Packer(library)
    plan = lower(model, packer)
    packer.write(file := io.BytesIO())
    return KernelModel(Packed(plan, np.frombuffer(file.getbuffer(), np.uint8), library), ThreadPool(library, 1))


def _small_model() -> Model:
    """One random layer, with every kind of code."""
    random = np.random.default_rng(0)
    width = 64
    head_size = 32
    builder = Builder({})

    def matrix(outputs: int, grid: Grid) -> Weight:
        codes = random.integers(2**grid.bits, size=(outputs, width), dtype=np.uint8)
        spread = np.ptp(grid.table) if grid.table else 2**grid.bits
        scales = np.full((outputs, width // grid.group_size), 0.5 / spread, np.float16)
        return Weight.of("matrix", Quantised(grid, codes, scales))

    def linear(x: Value, outputs: int, grid: Grid) -> Value:
        return builder.emit(ops.Linear, "linear", outputs, x, matrix(outputs, grid))

    int4, int5, int6, int8 = (Grid(bits, 32, zero_point=2 ** (bits - 1)) for bits in (4, 5, 6, 8))
    table = Grid(4, 32, table=tuple(range(-120, 128, 16)))
    rotation = ops.Rotation(tuple(np.geomspace(1, 0.01, head_size // 2)))
    embedding = matrix(width, int8)

    x = builder.embed(embedding)
    builder.tap(x)
    h = builder.emit(ops.RmsNorm, "norm", width, x, Weight.of("ones", np.ones(width)), 1e-6)
    queries, keys, values = builder.split(linear(h, 2 * width, int8), width, head_size, head_size)
    queries, keys = (builder.rope(heads, head_size, rotation) for heads in (queries, keys))
    x = builder.add(x, linear(builder.attention(queries, keys, values, head_size=head_size, scale=0.2), width, int4))
    x = builder.add(x, linear(builder.gate(linear(h, width, int5), linear(h, width, int6), "silu"), width, table))
    builder.tap(x)
    return builder.finish(x, builder.lm_head(x, embedding))
