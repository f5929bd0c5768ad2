"""Random models for the kernels, made with no graph, and a float64 forward pass written apart from them."""

import io
import os
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels.binding import Packed
from ovspec.backends.kernels.library import Library, load_library, runnable_isas
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.kernels.packing import Packer, Weights
from ovspec.backends.kernels.plan import Decoder, Geometry, HeadParts, Layer, Rope
from ovspec.backends.kernels.threads import ThreadPool

VOCAB, EPSILON, BLOCKS = 83, 1e-5, 24


@cache
def libraries():
    """By name. `workflows/check_kernels.py` gives a folder of its own builds."""
    if folder := os.environ.get("OVSPEC_TEST_LIBRARIES"):
        return {file.stem: Library.open(file.stem, file) for file in sorted(Path(folder).glob("*.so"))}
    try:
        return {isa: load_library(isa) for isa in runnable_isas()}
    except UnsupportedError:
        return {}


@dataclass(frozen=True)
class Shape:
    seed: int = 0
    hidden: int = 64
    intermediate: int = 96
    kv_heads: int = 2
    group: int = 2
    head_size: int = 16
    is_half_rotated: bool = False
    has_head_norms: bool = False
    is_like_gemma: bool = False
    window: int | None = None


shapes = st.builds(
    Shape,
    seed=st.integers(0, 2**32),
    hidden=st.sampled_from([40, 64, 75, 96]),
    intermediate=st.sampled_from([7, 50, 128, 288]),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 7]),
    head_size=st.sampled_from([8, 24, 64, 80, 96, 128]),
    is_half_rotated=st.booleans(),
    has_head_norms=st.booleans(),
    is_like_gemma=st.booleans(),
    window=st.sampled_from([None, None, 1, 3, 20, 45]),
)


def random_weights(random, outputs, inputs):
    """In a random one of the forms that NNCF writes. Also returns them as floats, with AWQ's scales left out."""
    group_size = int(random.choice([size for size in (inputs, 8, 16, 24, 32, 48, 64, 128) if inputs % size == 0]))
    bits = int(random.choice([4, 8])) if group_size % 2 == 0 else 8
    is_signed, by_group = random.random() < 0.5, (outputs, inputs // group_size)
    integers = random.integers(2**bits, size=(*by_group, group_size)) - is_signed * 2 ** (bits - 1)
    zero_points = (random.integers(-2, 2, by_group) + 2 ** (bits - 1)) * (not is_signed)
    scales = (random.uniform(2, 4, by_group) * random.choice([-1, 1], by_group) / 2**bits / inputs**0.5).astype("f2")
    stored = (integers % 2**bits).astype(np.uint8)
    stored = stored[..., 0::2] | stored[..., 1::2] << 4 if bits == 4 else stored
    bias = random.normal(0, 0.3, outputs) if random.random() < 0.3 else None
    input_scales = random.uniform(0.5, 1.5, inputs) if random.random() < 0.3 else None
    weights = Weights(bits, stored, is_signed, scales, zero_points.astype(np.uint8), bias, input_scales)
    return weights, ((integers - zero_points[..., None]) * scales[..., None].astype(float)).reshape(outputs, inputs)


def apply(parts, x):
    outputs = []
    for weights, floats in parts:
        scaled = x if weights.input_scales is None else x * weights.input_scales
        outputs.append(scaled @ floats.T + (0 if weights.bias is None else weights.bias))
    return np.concatenate(outputs, -1)


def rms_norm(x, weight):
    return x if weight is None else weight * x / np.sqrt((x**2).mean(-1, keepdims=True) + EPSILON)


class Synthetic:
    """Two layers. With `fc`, a list of random weights, it is packed as a head, of which only that is of use.

    With `block_attention`, the layers' flags for a lookahead, it is packed as DFlash.
    """

    def __init__(self, shape, fc=None, block_attention=None):
        self.block_attention = block_attention
        random, hidden, size = np.random.default_rng(shape.seed), shape.hidden, shape.head_size
        self.shape, self.fc, self.heads = shape, fc, shape.kv_heads * shape.group
        self.frequencies = np.geomspace(1, 1e-3, size // (4 if shape.is_half_rotated else 2))

        def linear(inputs, *outputs):
            return [random_weights(random, count, inputs) for count in outputs]

        def norm(width, exists=True):
            return random.uniform(0.5, 1.5, width) if exists else None

        self.layers = [
            {
                "attention_norm": norm(hidden),
                "qkv": linear(hidden * (2 if fc else 1), self.heads * size, *[shape.kv_heads * size] * 2),
                "query_norm": norm(size, shape.has_head_norms),
                "key_norm": norm(size, shape.has_head_norms),
                "output": linear(self.heads * size, hidden),
                "mlp_norm": norm(hidden),
                "gate_up": linear(hidden, shape.intermediate, shape.intermediate),
                "down": linear(shape.intermediate, hidden),
                "output_norm": norm(hidden, shape.is_like_gemma),
                "down_norm": norm(hidden, shape.is_like_gemma),
            }
            for _ in range(2)
        ]
        self.embedding, self.final_norm, self.lm_head = linear(hidden, VOCAB), norm(hidden), linear(hidden, VOCAB)

    def packed(self, library):
        packer, shape = Packer(library), self.shape

        def pack(part):
            if isinstance(part, list):
                return packer.linear([weights for weights, _ in part])
            return None if part is None else packer.norm(part, EPSILON)

        layers = [Layer(**{name: pack(part) for name, part in own.items()}, window=shape.window) for own in self.layers]
        sizes = (shape.hidden, shape.intermediate, self.heads, shape.kv_heads, shape.head_size)
        geometry = Geometry(*sizes, shape.head_size**-0.5, (Rope(tuple(self.frequencies), 1.1),), shape.is_like_gemma)
        plan = Decoder(geometry, pack(self.embedding)[0], tuple(layers), pack(self.final_norm), pack(self.lm_head))
        if self.fc:
            target_ids = packer.array(np.arange(VOCAB, dtype=np.int64))
            plan = replace(plan, head=HeadParts((), pack(self.fc), target_ids, embedding_norm=plan.final_norm))
        if self.block_attention is not None:
            fc = pack([random_weights(np.random.default_rng(0), shape.hidden, shape.hidden)])
            layers = tuple(replace(layer, **self.block_attention) for layer in layers)
            plan = replace(plan, layers=layers, head=HeadParts((), fc, None, context_norm=plan.final_norm))
        packer.write(file := io.BytesIO())
        return Packed(plan, np.frombuffer(file.getvalue(), np.uint8).copy(), library)

    def model(self, library, threads=1, taps=()):
        model = KernelModel(self.packed(library), ThreadPool(library, threads), taps=taps)
        model.grow_cache(BLOCKS // 2)
        model.grow_cache(BLOCKS)
        return model

    def reference(self, tokens):
        """The logits, and the input of each layer followed by the last one's output."""
        streams = [self.embedding[0][1][tokens]]
        for layer in self.layers:
            x = streams[-1]
            attended = self._attend(layer, apply(layer["qkv"], rms_norm(x, layer["attention_norm"])))
            x = x + rms_norm(apply(layer["output"], attended), layer["output_norm"])
            gate, up = np.split(apply(layer["gate_up"], rms_norm(x, layer["mlp_norm"])), 2, -1)
            gelu = gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2
            activated = gelu if self.shape.is_like_gemma else gate / (1 + np.exp(-gate))
            streams.append(x + rms_norm(apply(layer["down"], activated * up), layer["down_norm"]))
        return apply(self.lm_head, rms_norm(streams[-1], self.final_norm)), streams

    def _attend(self, layer, qkv):
        shape, positions = self.shape, np.arange(len(qkv))
        heads = qkv.reshape(len(qkv), -1, shape.head_size).transpose(1, 0, 2)
        queries, keys, values = np.split(heads, [self.heads, self.heads + shape.kv_heads])
        queries = self._rotate(rms_norm(queries, layer["query_norm"]))
        keys = self._rotate(rms_norm(keys, layer["key_norm"]))
        distances = positions[:, None] - positions
        scores = queries @ keys.repeat(shape.group, 0).transpose(0, 2, 1) / shape.head_size**0.5
        weights = np.exp(scores) * ((distances >= 0) & (distances < (shape.window or len(qkv))))
        mixed = weights / weights.sum(-1, keepdims=True) @ values.repeat(shape.group, 0)
        return mixed.transpose(1, 0, 2).reshape(len(qkv), -1)

    def _rotate(self, heads):
        first, second, rest = np.split(heads, [len(self.frequencies), 2 * len(self.frequencies)], -1)
        turned = (first + 1j * second) * 1.1 * np.exp(1j * np.outer(np.arange(heads.shape[1]), self.frequencies))
        return np.concatenate([turned.real, turned.imag, rest], -1)
