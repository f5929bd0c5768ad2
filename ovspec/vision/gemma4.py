"""Gemma 4, which scales a picture to a budget of tokens and keeps its shape."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from ovspec.graph import ops, views
from ovspec.graph.builder import Builder
from ovspec.graph.ops import Rotation, Value
from ovspec.graph.weights import Weight
from ovspec.vision import base
from ovspec.vision.base import CHANNELS, Family, Layout, Patches, Preprocessor, RunGraph, Settings, Wiring

if TYPE_CHECKING:
    from PIL.Image import Image

_TRAINED_BUDGETS = (70, 140, 280, 560, 1120)  # tokens


class _Rope(Settings):
    rope_theta: PositiveFloat = 100.0


class _TowerConfig(Settings):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 16
    num_attention_heads: PositiveInt = 12
    num_key_value_heads: PositiveInt = 12
    head_dim: PositiveInt = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: _Rope = _Rope()
    pooling_kernel_size: PositiveInt = 3
    patch_size: PositiveInt = 16
    position_embedding_size: PositiveInt = 10 * 1024
    use_clipped_linears: bool = False
    standardize: bool = False


class _Preprocessor(Preprocessor):
    do_normalize: bool = False
    max_soft_tokens: PositiveInt = 280


class Gemma4(Family):
    template_mark = "<|image|>"
    image_token = "<|image|>"
    tower_rotation: Rotation
    reads_padding = True  # in the embedding that each layer has

    def __init__(self, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> None:
        self._tower = _TowerConfig.parse(config["vision_config"])
        self._settings = _Preprocessor.parse(preprocessor)
        self.tower_rotation = base.grid_rotation(self._tower.head_dim, self._tower.rope_parameters.rope_theta, (1, 0))
        text = config["text_config"]
        is_bidirectional = text.get("use_bidirectional_attention") == "vision"
        self.wiring = Wiring(text["hidden_size"], bidirectional="sliding" if is_bidirectional else "none")

    def most_bidirectional_rows(self, max_tokens: int | None) -> int:
        return 0 if self.wiring.bidirectional == "none" else self._budget(max_tokens)

    def layout(self, width: int, height: int, max_tokens: int | None) -> Layout:
        budget = self._budget(max_tokens)
        step = self._tower.patch_size * self._tower.pooling_kernel_size  # a token's edge
        factor = math.sqrt(budget * step**2 / (width * height))
        columns, lines = (math.floor(factor * edge / step) for edge in (width, height))
        if not lines:
            columns, lines = min(width // height, budget), 1
        elif not columns:
            columns, lines = 1, min(height // width, budget)
        return Layout((columns * step, lines * step), (lines, columns), ("<|image>", "<image|>"))

    def tiles(self, image: "Image", layout: Layout) -> Iterator[np.ndarray]:
        yield self._settings.normalised(image.resize(layout.size, self._settings.resample))

    def build(self, graph: Builder) -> Value:
        tower = self._tower
        width = tower.hidden_size
        norm = partial(graph.rms_norm, epsilon=tower.rms_norm_eps)

        name = "vision_tower.patch_embedder"
        x = graph.emit(ops.PatchPixels, "pixels", CHANNELS * tower.patch_size**2)
        x = graph.linear(x, f"{name}.input_proj", width)
        table = graph.weight(f"{name}.position_embedding_table", 2, tower.position_embedding_size, width)
        x = graph.add(x, graph.emit(ops.EmbedPlaces, "places", width, views.flatten(table, table.name)))

        for layer in range(tower.num_hidden_layers):
            name = f"vision_tower.encoder.layers.{layer}"
            h = self._attention(graph, f"{name}.self_attn", norm(x, f"{name}.input_layernorm"))
            x = graph.add(x, norm(h, f"{name}.post_attention_layernorm"))

            h = norm(x, f"{name}.pre_feedforward_layernorm")
            gate = self._linear(graph, h, f"{name}.mlp.gate_proj", tower.intermediate_size)
            up = self._linear(graph, h, f"{name}.mlp.up_proj", tower.intermediate_size)
            h = self._linear(graph, graph.gate(gate, up, "gelu_tanh"), f"{name}.mlp.down_proj", width)
            x = graph.add(x, norm(h, f"{name}.post_feedforward_layernorm"))

        # The model multiplies by the root of its width here, which overflows FP16. The norm below undoes that factor,
        # so it is taken out of the bias and the epsilon instead.
        x = graph.emit(ops.AverageRows, "average", width, x, tower.pooling_kernel_size**2)
        if tower.standardize:
            mean = views.computed(graph.weight("vision_tower.std_bias", width), "mean", lambda bias: bias / width**0.5)
            x = graph.emit(
                ops.Standardise, "standardise", width, x, mean, graph.weight("vision_tower.std_scale", width)
            )
        x = graph.emit(ops.RmsNorm, "norm", width, x, _ones(width), tower.rms_norm_eps / width)
        return graph.linear(x, "embed_vision.embedding_projection", self.wiring.width)

    def tower_inputs(self, tile: np.ndarray) -> Patches:
        """The table has the columns' embeddings, and then the lines'."""
        pixels, places = base.cut_patches(2 * tile - 1, self._tower.patch_size, self._tower.pooling_kernel_size)
        table_rows = places[:, ::-1] + [0, self._tower.position_embedding_size]
        return Patches(pixels.transpose(0, 2, 3, 1), places, table_rows, np.ones(table_rows.shape, np.float32))

    def run_export(self, run: RunGraph, tile: np.ndarray) -> np.ndarray:
        pixels, places = base.cut_patches(tile, self._tower.patch_size, 1)
        inputs = {
            "pixel_values": pixels.transpose(0, 2, 3, 1).reshape(1, len(pixels), -1),
            "image_position_ids": places[None, :, ::-1],
        }
        return run("vision_embeddings", inputs)[0]

    def _budget(self, max_tokens: int | None) -> int:
        if max_tokens is None:
            return self._settings.max_soft_tokens
        if max_tokens < _TRAINED_BUDGETS[0]:
            raise base.too_few_tokens(_TRAINED_BUDGETS[0], max_tokens)
        return max(count for count in _TRAINED_BUDGETS if count <= max_tokens)

    def _attention(self, graph: Builder, name: str, x: Value) -> Value:
        tower = self._tower
        size = tower.head_dim

        def rotated(part: str, heads: int) -> Value:
            h = self._linear(graph, x, f"{name}.{part}_proj", heads * size, is_rotated=True)
            factors = self._in_rope_order(graph.weight(f"{name}.{part}_norm.weight", size))
            h = graph.emit(ops.RmsNorm, f"{name}.{part}_norm", h.width, h, factors, tower.rms_norm_eps)
            return graph.rope(h, size, self.tower_rotation)

        values = self._linear(graph, x, f"{name}.v_proj", tower.num_key_value_heads * size)
        values = graph.emit(ops.RmsNorm, f"{name}.v_norm", values.width, values, _ones(size), tower.rms_norm_eps)
        qkv = [rotated("q", tower.num_attention_heads), rotated("k", tower.num_key_value_heads), values]
        return self._linear(graph, base.attend_to_all(graph, qkv, size, 1.0), f"{name}.o_proj", x.width)

    def _linear(self, graph: Builder, x: Value, name: str, outputs: int, *, is_rotated: bool = False) -> Value:
        def clamped(value: Value, side: str) -> Value:
            if not self._tower.use_clipped_linears:
                return value
            low, high = (graph.weight(f"{name}.{side}_{end}", 1).floats().item() for end in ("min", "max"))
            return graph.emit(ops.Clamp, f"{name}.{side}", value.width, value, low, high)

        weight = graph.weight(f"{name}.linear.weight", outputs, x.width)
        weight = self._in_rope_order(weight) if is_rotated else weight
        return clamped(graph.emit(ops.Linear, name, outputs, clamped(x, "input"), weight), "output")

    def _in_rope_order(self, weight: Weight) -> Weight:
        """The model turns each half of a head on its own. With the middle quarters swapped, one rope does both."""
        size = self._tower.head_dim
        order = np.arange(size).reshape(2, 2, -1).swapaxes(0, 1).ravel()
        return views.take_rows(
            weight, weight.name, weight.shape[0], lambda rows: rows - rows % size + order[rows % size]
        )


def _ones(width: int) -> Weight:
    return Weight.of("ones", np.ones(width, np.float32))
