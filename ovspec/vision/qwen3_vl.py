"""Qwen3-VL and Qwen3.5, which read a picture whole, at its own size, and give its rows positions on three axes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from ovspec.architectures.registry import parse_config
from ovspec.errors import InputError, ModelError
from ovspec.graph import ops
from ovspec.graph.builder import Builder
from ovspec.graph.ops import Rotation, Value
from ovspec.graph.weights import Weight
from ovspec.vision import base
from ovspec.vision.base import (
    CHANNELS,
    POSITION_AXES,
    Family,
    Layout,
    Patches,
    Preprocessor,
    RunGraph,
    Settings,
    Wiring,
)

if TYPE_CHECKING:
    from PIL.Image import Image

# The models' own limit is 16,384, at which a phone's photo keeps a laptop busy for many minutes.
DEFAULT_MAX_TOKENS = 4096

_MOST_ELONGATED = 200
_EPSILON = 1e-6
_TOWER_THETA = 10_000.0
_DEFAULT_SECTIONS = {False: [24, 20, 20], True: [11, 11, 10]}  # by whether it is Qwen3.5


class _TowerConfig(Settings):
    depth: PositiveInt = 27
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_heads: PositiveInt = 16
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = (8, 16, 24)
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class _Area(Settings):
    """Despite their names, these are numbers of pixels."""

    shortest_edge: PositiveInt = 56 * 56
    longest_edge: PositiveInt = 28 * 28 * 1280


class _Preprocessor(Preprocessor):
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    size: _Area = _Area()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


class Qwen3Vl(Family):
    template_mark = "<|image_pad|>"
    image_token = "<|image_pad|>"
    tower_rotation: Rotation

    def __init__(self, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> None:
        is_qwen3_5 = config["model_type"].startswith("qwen3_5")
        without_deepstack = {"deepstack_visual_indexes": ()} if is_qwen3_5 else {}
        self._tower = tower = _TowerConfig.parse(config["vision_config"] | without_deepstack)
        self._settings = _Preprocessor.parse(preprocessor)
        self.tower_rotation = base.grid_rotation(tower.hidden_size // tower.num_heads, _TOWER_THETA, (0, 1))
        text = parse_config(config["text_config"])
        rotation = _with_axes(text.rotation(0), text.rope_parameters.mrope_section or _DEFAULT_SECTIONS[is_qwen3_5])
        self.wiring = Wiring(text.hidden_size, 1 + len(tower.deepstack_visual_indexes), rotation)
        if self.wiring.num_layers > text.num_hidden_layers + 1:
            raise ModelError("The model's tower feeds more layers than its decoder has. Use its original config.")

    @property
    def written_mark(self) -> str:
        return f"<|vision_start|>{self.template_mark}<|vision_end|>"

    def layout(self, width: int, height: int, max_tokens: int | None) -> Layout:
        if max(width, height) > _MOST_ELONGATED * min(width, height):
            raise InputError(
                f"An image of {width} x {height} pixels is more than {_MOST_ELONGATED} times as long as it is wide, "
                "which this model does not take. Cut it into parts."
            )
        settings = self._settings
        step = self._tower.patch_size * self._tower.spatial_merge_size  # a token's edge
        max_tokens = max_tokens or DEFAULT_MAX_TOKENS
        most = min(settings.max_pixels or settings.size.longest_edge, max_tokens * step**2)
        least = settings.min_pixels or settings.size.shortest_edge

        def scaled_down() -> list[int]:
            return [max(math.floor(edge / math.sqrt(width * height / most) / step), 1) for edge in (width, height)]

        columns, lines = round(width / step), round(height / step)
        if columns * lines * step**2 > most:
            columns, lines = scaled_down()
        elif columns * lines * step**2 < least:
            columns, lines = (math.ceil(edge * math.sqrt(least / (width * height)) / step) for edge in (width, height))
        if columns * lines > max_tokens:
            columns, lines = (min(count, max_tokens) for count in scaled_down())
        return Layout((columns * step, lines * step), (lines, columns), ("", ""))

    def tiles(self, image: "Image", layout: Layout) -> Iterator[np.ndarray]:
        yield self._settings.normalised(image.resize(layout.size, self._settings.resample))

    def build(self, graph: Builder) -> Value:
        tower = self._tower
        width = tower.hidden_size
        head_size = width // tower.num_heads
        norm = partial(graph.layer_norm, epsilon=_EPSILON)
        linear = partial(graph.linear, bias=True)

        # A still picture is the same in each frame of a patch, so the frames' weights add up.
        shape = (width, CHANNELS, tower.temporal_patch_size, tower.patch_size, tower.patch_size)
        stored = graph.weight("visual.patch_embed.proj.weight", *shape)
        kernel = Weight.of(stored.name, stored.floats().sum(2).reshape(width, -1))
        pixels = graph.emit(ops.PatchPixels, "pixels", kernel.shape[1])
        x = graph.emit(ops.Linear, "patch", width, pixels, kernel, graph.weight("visual.patch_embed.proj.bias", width))
        table = graph.weight("visual.pos_embed.weight", tower.num_position_embeddings, width)
        x = graph.add(x, graph.emit(ops.EmbedPlaces, "places", width, table))

        deepstack: list[Value] = []
        for layer in range(tower.depth):
            name = f"visual.blocks.{layer}"
            qkv = graph.split(linear(norm(x, f"{name}.norm1"), f"{name}.attn.qkv", 3 * width), width, width, width)
            qkv[:2] = [graph.rope(heads, head_size, self.tower_rotation) for heads in qkv[:2]]
            h = base.attend_to_all(graph, qkv, head_size, head_size**-0.5)
            x = graph.add(x, linear(h, f"{name}.attn.proj", width))

            h = linear(norm(x, f"{name}.norm2"), f"{name}.mlp.linear_fc1", tower.intermediate_size)
            x = graph.add(x, linear(graph.activate(h, "gelu_tanh"), f"{name}.mlp.linear_fc2", width))
            if layer in tower.deepstack_visual_indexes:
                merger = f"visual.deepstack_merger_list.{tower.deepstack_visual_indexes.index(layer)}"
                deepstack.append(self._project(graph, merger, norm(self._merged(graph, x), f"{merger}.norm")))

        x = self._merged(graph, norm(x, "visual.merger.norm"))
        return graph.concat(self._project(graph, "visual.merger", x), *deepstack)

    def tower_inputs(self, tile: np.ndarray) -> Patches:
        """The table of positions is a square, which is stretched over the picture."""
        pixels, places = base.cut_patches(tile, self._tower.patch_size, self._tower.spatial_merge_size)
        side = math.isqrt(self._tower.num_position_embeddings)
        exact = places * (side - 1) / np.maximum(places.max(0), 1)
        before = exact.astype(int)
        neighbours = np.stack([before, np.minimum(before + 1, side - 1)], -1)  # [patch, axis, which]
        shares = np.stack([1 - (exact - before), exact - before], -1)
        rows = neighbours[:, 0, :, None] * side + neighbours[:, 1, None, :]
        weights = shares[:, 0, :, None] * shares[:, 1, None, :]
        return Patches(pixels, places, rows.reshape(len(rows), -1), weights.reshape(len(rows), -1).astype(np.float32))

    def run_export(self, run: RunGraph, tile: np.ndarray) -> np.ndarray:
        patches = self.tower_inputs(tile)
        count = len(patches.pixels)
        frames = np.repeat(patches.pixels[:, :, None], self._tower.temporal_patch_size, 2)
        (embedded,) = run("vision_embeddings", {"hidden_states": frames.reshape(count, -1)})
        (table_rows,) = run("vision_embeddings_pos", {"input": patches.table_rows.T})
        inputs = {
            "hidden_states": embedded + (table_rows * patches.table_weights.T[..., None]).sum(0),
            "attention_mask": np.zeros((1, 1, 1), np.float32),
            "rotary_pos_emb": self.tower_rotation.angles(patches.places),
        }
        merged, *deepstack = run("vision_embeddings_merger", inputs)
        return np.concatenate([merged, *(rows for layers in deepstack for rows in layers)], -1)

    def _merged(self, graph: Builder, x: Value) -> Value:
        return graph.emit(ops.MergeRows, "merge", x.width * self._tower.spatial_merge_size**2, x)

    def _project(self, graph: Builder, name: str, x: Value) -> Value:
        h = graph.activate(graph.linear(x, f"{name}.linear_fc1", x.width, bias=True), "gelu")
        return graph.linear(h, f"{name}.linear_fc2", self.wiring.width, bias=True)


def _with_axes(rotation: Rotation | None, sections: list[int]) -> Rotation:
    """The frequencies go to the axes in turn, until an axis has its section's number. Time gets the rest."""
    assert rotation is not None
    indices = range(len(rotation.frequencies))
    axes = (
        index % POSITION_AXES if index // POSITION_AXES < sections[index % POSITION_AXES] else 0 for index in indices
    )
    return replace(rotation, axes=tuple(axes))
