"""Random models for the kernels, made with no file, with weights on every kind of grid."""

import io
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels.binding import Packed
from ovspec.backends.kernels.library import Library, load_library, runnable_isas
from ovspec.backends.kernels.lowering import lower
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.kernels.packing import Packer
from ovspec.backends.kernels.threads import ThreadPool
from ovspec.graph import ops
from ovspec.graph.builder import Builder
from ovspec.graph.model import Head
from ovspec.graph.reference import Reference, Rows
from ovspec.graph.weights import E8M0_BIAS, SUPER_GROUP, Grid, Quantised, Weight
from ovspec.quantisation.compact import compact_grid

VOCAB, EPSILON, BLOCKS = 83, 1e-5, 24

UNEVEN = (-127, -101, -80, -61, -44, -30, -18, -8, 0, 9, 21, 36, 54, 75, 99, 127)
FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# Each has the layout of the type that it is named after, and that type's bits per weight.
GGUF_GRIDS = {
    "Q8_0": (Grid(8, 32, 128), 8.5),
    "Q4_0": (Grid(4, 32, 8), 4.5),
    "Q4_1": (Grid(4, 32, has_offsets=True), 5),
    "Q5_0": (Grid(5, 32, 16), 5.5),
    "Q5_1": (Grid(5, 32, has_offsets=True), 6),
    "Q4_K": (Grid(4, 32, has_offsets=True, scale_format="i8"), 4.5),
    "Q5_K": (Grid(5, 32, has_offsets=True, scale_format="i8"), 5.5),
    "Q6_K": (Grid(6, 16, 32, scale_format="i8"), 6.5625),
    "IQ4_NL": (Grid(4, 32, table=UNEVEN), 4.5),
    "IQ4_XS": (Grid(4, 32, table=UNEVEN, scale_format="i8"), 4.25),
    "MXFP4": (Grid(4, 32, table=FP4, scale_format="e8m0"), 4.25),
}
GRIDS = {name: grid for name, (grid, _) in GGUF_GRIDS.items()} | {
    "compact": compact_grid(4, SUPER_GROUP),
    "Q2_K": Grid(4, 16, has_offsets=True, scale_format="i8"),
    "Q3_K": Grid(4, 16, 4, scale_format="i8"),
    "int4": Grid(4, 128, None),
    "int8": Grid(8, 256, None),
}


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
    is_joined: bool = False  # q/k/v and gate/up are stored as one matrix each
    is_irregular: bool = False  # scales and second readers where they keep ops from being fused, and two head sizes
    grid: Grid | None = None  # of every matrix, in place of a random one for each


shapes = st.builds(
    Shape,
    seed=st.integers(0, 2**32),
    hidden=st.sampled_from([40, 64, 75, 96, 256]),
    intermediate=st.sampled_from([7, 50, 128, 288, 512]),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 7]),
    head_size=st.sampled_from([8, 24, 64, 80, 96, 128]),
    is_half_rotated=st.booleans(),
    has_head_norms=st.booleans(),
    is_like_gemma=st.booleans(),
    window=st.sampled_from([None, None, 1, 3, 20, 45]),
    is_joined=st.booleans(),
    is_irregular=st.booleans(),
)


def random_grid(random, inputs):
    """Any mix of a grid's features, whether or not a file format has it."""
    scale_format = str(random.choice(["f16", "f16", "e8m0", *(["i8"] * 2 if inputs % SUPER_GROUP == 0 else [])]))
    span = SUPER_GROUP if scale_format == "i8" else inputs
    group_size = int(random.choice([size for size in (span, 8, 16, 24, 32, 48, 64, 128) if span % size == 0]))
    has_offsets = bool(random.random() < 0.3)
    if random.random() < 0.2:
        return Grid(4, group_size, [0, None][random.integers(2)], has_offsets, UNEVEN, scale_format)
    bits = int(random.choice([4, 5, 6, 8]))
    zero_point = [0 if has_offsets else 2 ** (bits - 1), None][random.integers(2)]
    return Grid(bits, group_size, zero_point, has_offsets, None, scale_format)


def random_matrix(random, outputs, inputs, grid=None):
    """Its weights are about centred, and keep a row's size."""
    grid = grid or random_grid(random, inputs)
    groups, supers = (outputs, inputs // grid.group_size), (outputs, inputs // SUPER_GROUP)
    arrays = {"codes": random.integers(2**grid.bits, size=(outputs, inputs), dtype=np.uint8)}
    levels = np.array(grid.table or range(2**grid.bits))
    middle = round(levels.mean())
    if grid.zero_point is None:
        arrays["zero_points"] = (max(middle, 2) + random.integers(-2, 2, groups)).astype(np.uint8)
    zero_point = middle if grid.zero_point is None else grid.zero_point
    step = 1 / inputs**0.5 / (levels.std() if grid.has_offsets else np.sqrt(np.mean((levels - zero_point) ** 2)))

    if grid.scale_format == "i8":
        arrays["scales"] = (random.integers(32, 128, groups) * random.choice([-1, 1], groups)).astype(np.int8)
        arrays["super_scales"] = (random.uniform(0.5, 1, supers) * step / 64).astype(np.float16)
    elif grid.scale_format == "e8m0":
        arrays["scales"] = (E8M0_BIAS + round(np.log2(step)) - random.integers(2, size=groups)).astype(np.uint8)
    else:
        arrays["scales"] = (random.uniform(0.5, 1.2, groups) * random.choice([-1, 1], groups) * step).astype(np.float16)

    if grid.has_offsets and grid.scale_format == "i8":
        arrays["offsets"] = arrays["scales"] // 2 + random.integers(-3, 3, groups, np.int8)
        arrays["super_offsets"] = arrays["super_scales"] * np.float16(2 * (middle - zero_point) + 1)
    elif grid.has_offsets:
        shifts = middle - zero_point + random.uniform(-1, 1, groups)
        arrays["offsets"] = (Quantised(grid, **arrays).float_scales() * shifts).astype(np.float16)
    return Weight.of("matrix", Quantised(grid, **arrays))


def pack(model, library, borrowed=None):
    packer = Packer(library)
    plan = lower(model, packer, borrowed)
    packer.write(file := io.BytesIO())
    return Packed(plan, np.frombuffer(file.getvalue(), np.uint8).copy(), library)


def load(model, library, threads=1, borrowed=None, **options):
    loaded = KernelModel(pack(model, library, borrowed), ThreadPool(library, threads), **options)
    loaded.grow_cache(BLOCKS // 2)
    loaded.grow_cache(BLOCKS)
    loaded.grow_cache(BLOCKS, slides=True)
    return loaded


class Synthetic:
    """A decoder of two layers. With a `lookahead` it is DFlash.

    With `fc`, a list of matrices whose outputs lie side by side, it is a head of which only that is of use.
    """

    def __init__(self, shape, fc=None, lookahead=None):
        self.shape, self.lookahead = shape, lookahead
        self.random = np.random.default_rng(shape.seed)
        graph = self.graph = Builder({})
        head = None
        self.embedding = random_matrix(self.random, VOCAB, shape.hidden, shape.grid)
        x = graph.scale(graph.embed(self.embedding), 2 if shape.is_like_gemma else 1)
        if fc:
            features = graph.features(fc[0].shape[1])
            hidden = graph.concat(*(graph.emit(ops.Linear, "fc", one.shape[0], features, one) for one in fc))
            head = Head("eagle3", features, hidden, np.arange(VOCAB))
            x = graph.add(x, hidden)
        if lookahead:
            features = graph.features(shape.hidden)
            head = Head("dflash", features, self.linear(features, shape.hidden), None)
            self.context = self.norm(head.hidden)
        for layer in range(2):
            graph.tap(x)
            x = self.add(x, self.attention(self.norm(x), shape.head_size + (8 * layer if shape.is_irregular else 0)))
            gate, up = self.linears(self.norm(x), shape.intermediate, shape.intermediate)
            x = self.add(x, graph.gate(gate, up, "gelu_tanh" if shape.is_like_gemma else "silu"))
        graph.tap(x)
        normed = self.norm(x)
        logits = graph.lm_head(normed, self.embedding) if shape.is_like_gemma else self.linear(normed, VOCAB)
        logits = graph.softcap(self.irregular_scale(logits), 2.0 if shape.is_like_gemma else None)
        self.description = graph.finish(normed, logits, head)

    def vector(self, values):
        return Weight.of("vector", values.astype(np.float32))

    def linear(self, x, outputs):
        random = self.random
        matrix = random_matrix(random, outputs, x.width, self.shape.grid)
        bias = self.vector(random.normal(0, 0.3, outputs)) if random.random() < 0.3 else None
        input_scales = self.vector(random.uniform(0.5, 1.5, x.width)) if random.random() < 0.3 else None
        return self.graph.emit(ops.Linear, "linear", outputs, x, matrix, bias, input_scales)

    def linears(self, x, *widths):
        if self.shape.is_joined:
            return self.graph.split(self.linear(x, sum(widths)), *widths)
        return [self.irregular_scale(self.linear(x, width)) for width in widths]

    def norm(self, x, width=None):
        weight = self.vector(self.random.uniform(0.5, 1.5, width or x.width))
        return self.irregular_scale(self.graph.emit(ops.RmsNorm, "norm", x.width, x, weight, EPSILON))

    def irregular_scale(self, x):
        if not self.shape.is_irregular:
            return x
        scaled = self.graph.scale(x, self.random.choice([1, 0.7, -0.8]))
        return self.graph.add(scaled, self.graph.scale(x, 0.2)) if self.random.random() < 0.3 else scaled

    def add(self, stream, x):
        branch = self.linear(x, stream.width)
        return self.graph.add(stream, self.norm(branch) if self.shape.is_like_gemma else self.irregular_scale(branch))

    def attention(self, x, size):
        shape, graph = self.shape, self.graph
        if self.lookahead:
            x = graph.prepend_context(self.context, x)
        kv_width = shape.kv_heads * size
        queries, keys, values = self.linears(x, shape.group * kv_width, kv_width, kv_width)
        if shape.has_head_norms:
            queries, keys = self.norm(queries, size), self.norm(keys, size)
        rotation = ops.Rotation(tuple(np.geomspace(1, 1e-3, size // (4 if shape.is_half_rotated else 2))), 1.1)
        queries, keys = (self.irregular_scale(graph.rope(heads, size, rotation)) for heads in (queries, keys))
        options = {"window": shape.window, "lookahead": self.lookahead, "softcap": 1.5 if shape.is_like_gemma else None}
        return graph.attention(queries, keys, values, head_size=size, scale=size**-0.5, **options)

    def packed(self, library):
        return pack(self.description, library)

    def model(self, library, threads=1, **options):
        return load(self.description, library, threads, **options)

    def reference(self, tokens):
        """The logits, and the input of each layer followed by the last one's output."""
        model = self.description
        logits, *streams = Reference(model).run(Rows.of_texts([tokens]), [model.logits, *model.streams])
        return logits, streams
