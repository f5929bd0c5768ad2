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
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.kernels.packing import Packer, Weights
from ovspec.backends.kernels.plan import Decoder, Geometry, Layer, Linear, Rope
from ovspec.backends.kernels.threads import ThreadPool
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
    hidden = [] if features is None else [model.project(features)]
    if model.plan.is_dflash:
        segment = Segment(tokens[:-_CHECKED_LOOKAHEAD], 0, [0], _CHECKED_LOOKAHEAD, None, tokens[-_CHECKED_LOOKAHEAD:])
        return model.forward([segment], hidden).logits
    return model.forward([Segment(tokens, 0, [0], len(tokens))], hidden).logits


def check_against_openvino(model: KernelModel, original: ov.Model) -> None:
    """`original` is the graph that the plan was read from. This guards against a misreading of it."""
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
    found, wanted = (_logits(_small_model(built), tokens) for built in (library, load_library(PORTABLE)))
    if not logit_error(found, wanted) < _TOLERANCE:
        raise MismatchError("the native pass failed its self-check on this CPU")


def _small_model(library: Library) -> KernelModel:
    """One random layer, with int8 and int4 weights."""
    random, packer, width = np.random.default_rng(0), Packer(library), 64

    def linear(outputs: int, bits: int) -> Linear:
        groups = 2 if bits == 4 else 1
        values = random.integers(256, size=(outputs, groups, width * bits // 8 // groups), dtype=np.uint8)
        scales = np.full((outputs, groups), 0.5 / 2**bits)
        return packer.linear([Weights(bits, values, False, scales, np.full_like(scales, 2 ** (bits - 1)))])

    norm = packer.norm(np.ones(width), 1e-6)
    layer = Layer(
        norm, linear(2 * width, 8), None, None, linear(width, 4), norm, linear(2 * width, 4), linear(width, 8), None
    )
    rope = Rope(tuple(np.geomspace(1, 0.01, width // 4)), 1.0)
    geometry = Geometry(width, width, heads=2, kv_heads=1, head_size=width // 2, attention_scale=0.2, ropes=(rope,))
    lm_head = linear(width, 8)
    plan = Decoder(geometry, lm_head[0], (layer,), norm, lm_head)
    packer.write(file := io.BytesIO())
    return KernelModel(Packed(plan, np.frombuffer(file.getbuffer(), np.uint8), library), ThreadPool(library, 1))
