"""The two families whose tower is SigLIP, which reads squares of one size: SmolVLM (Idefics 3) and Gemma 3."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from ovspec.errors import ModelError
from ovspec.graph import ops, views
from ovspec.graph.builder import Builder
from ovspec.graph.ops import Value
from ovspec.graph.weights import Weight
from ovspec.vision import base
from ovspec.vision.base import CHANNELS, Family, Layout, Patches, Preprocessor, RunGraph, Settings, Wiring

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_TILES_A_SIDE = 6  # SmolVLM has a token for each place up to this
_AROUND = "<fake_token_around_image>"
_OVERVIEW = f"{_AROUND}<global-img>"


class SiglipConfig(Settings):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    layer_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size


def _build_siglip(graph: Builder, config: SiglipConfig) -> Value:
    width = config.hidden_size
    head_size = width // config.num_attention_heads
    norm = partial(graph.layer_norm, epsilon=config.layer_norm_eps)
    linear = partial(graph.linear, bias=True)
    graph.ignore("vision_model.head.")

    name = "vision_model.embeddings"
    kernel = graph.weight(f"{name}.patch_embedding.weight", width, CHANNELS, config.patch_size, config.patch_size)
    kernel = views.reshape(kernel, kernel.name, width, kernel.size // width)
    pixels = graph.emit(ops.PatchPixels, "pixels", kernel.shape[1])
    x = graph.emit(ops.Linear, name, width, pixels, kernel, graph.weight(f"{name}.patch_embedding.bias", width))
    table = graph.weight(f"{name}.position_embedding.weight", config.side**2, width)
    x = graph.add(x, graph.emit(ops.EmbedPlaces, "places", width, table))

    for layer in range(config.num_hidden_layers):
        name = f"vision_model.encoder.layers.{layer}"
        h = norm(x, f"{name}.layer_norm1")
        qkv = [linear(h, f"{name}.self_attn.{part}_proj", width) for part in "qkv"]
        h = base.attend_to_all(graph, qkv, head_size, head_size**-0.5)
        x = graph.add(x, linear(h, f"{name}.self_attn.out_proj", width))

        h = linear(norm(x, f"{name}.layer_norm2"), f"{name}.mlp.fc1", config.intermediate_size)
        x = graph.add(x, linear(graph.activate(h, "gelu_tanh"), f"{name}.mlp.fc2", width))
    return norm(x, "vision_model.post_layernorm")


def _siglip_inputs(tile: np.ndarray, config: SiglipConfig, merge: int) -> Patches:
    pixels, places = base.cut_patches(tile, config.patch_size, merge)
    table_rows = places[:, :1] * config.side + places[:, 1:]
    return Patches(pixels, places, table_rows, np.ones(table_rows.shape, np.float32))


class _Edge(Settings):
    longest_edge: PositiveInt


class _SmolVlmPreprocessor(Preprocessor):
    resample: int = base.LANCZOS
    do_image_splitting: bool = True
    size: _Edge = _Edge(longest_edge=4 * 364)
    max_image_size: _Edge = _Edge(longest_edge=364)


class _SmolVlmConfig(Settings):
    scale_factor: PositiveInt = 2


class SmolVlm(Family):
    """A picture is scaled to a fixed length and cut into tiles. An overview of it, as one more tile, comes last."""

    template_mark = "<image>"
    image_token = "<image>"

    def __init__(self, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> None:
        defaults = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
        self._tower = SiglipConfig.parse(defaults | config["vision_config"])
        self._merge = _SmolVlmConfig.parse(config).scale_factor
        self._settings = _SmolVlmPreprocessor.parse(preprocessor)
        self.wiring = Wiring(config["text_config"]["hidden_size"])
        if self._settings.max_image_size.longest_edge != self._tower.image_size or self._tower.side % self._merge:
            raise ModelError("The model's tiles are not of its tower's image_size. Use its original configs.")

    def layout(self, width: int, height: int, max_tokens: int | None) -> Layout:
        tile = self._tower.image_size
        side = self._tower.side // self._merge
        most_tiles = math.inf if max_tokens is None else max_tokens // side**2
        if max_tokens and not most_tiles:
            raise base.too_few_tokens(side**2, max_tokens)
        longest = min(self._settings.size.longest_edge, _MOST_TILES_A_SIDE * tile)
        while True:
            size = _with_longest_edge(width, height, longest)
            columns, lines = self._tile_counts(size)
            if lines * columns == 1:
                return Layout(size, (side, side), (_OVERVIEW, _AROUND))
            if lines * columns + 1 <= most_tiles:
                break
            longest = (max(columns, lines) - 1) * tile
        texts = [
            ("\n" if line and not column else "") + f"{_AROUND}<row_{line + 1}_col_{column + 1}>"
            for line in range(lines)
            for column in range(columns)
        ]
        return Layout(size, (side, side), (*texts, f"\n\n{_OVERVIEW}", _AROUND))

    def tiles(self, image: "Image", layout: Layout) -> Iterator[np.ndarray]:
        """It is resized in two steps, as the model was trained."""
        settings = self._settings
        tile = self._tower.image_size
        columns, lines = self._tile_counts(layout.size)
        image = image.resize(layout.size, settings.resample).resize((columns * tile, lines * tile), settings.resample)
        for index in range(layout.num_tiles - 1):
            top, left = index // columns * tile, index % columns * tile
            yield settings.normalised(image.crop((left, top, left + tile, top + tile)))
        yield settings.normalised(image.resize((tile, tile), settings.resample))

    def build(self, graph: Builder) -> Value:
        x = _build_siglip(graph, self._tower)
        x = graph.emit(ops.MergeRows, "merge", x.width * self._merge**2, x)
        return graph.linear(x, "connector.modality_projection.proj", self.wiring.width)

    def tower_inputs(self, tile: np.ndarray) -> Patches:
        return _siglip_inputs(tile, self._tower, self._merge)

    def run_export(self, run: RunGraph, tile: np.ndarray) -> np.ndarray:
        side = self._tower.side
        inputs = {
            "pixel_values": tile[None],
            "patch_attention_mask": np.ones((1, side, side), bool),
            "patch_position_ids": np.arange(side**2)[None],
        }
        return run("vision_embeddings", inputs)[0]

    def _tile_counts(self, size: tuple[int, int]) -> tuple[int, int]:
        """Across and down. The longer edge is stretched to whole tiles, and the other follows before it is too."""
        if not self._settings.do_image_splitting:
            return 1, 1
        tile = self._tower.image_size
        longer = math.ceil(max(size) / tile)
        shorter = max(math.ceil(_other_edge(*size, longer * tile) / tile), 1)
        return (longer, shorter) if size[0] >= size[1] else (shorter, longer)


def _other_edge(width: int, height: int, longest: int) -> int:
    """With the very rounding of transformers."""
    ratio = width / height
    return int(longest / ratio) if width >= height else int(longest * ratio)


def _with_longest_edge(width: int, height: int, longest: int) -> tuple[int, int]:
    other = _other_edge(width, height, longest)
    other = max(other + other % 2, 1)
    return (longest, other) if width >= height else (other, longest)


class _Gemma3Preprocessor(Preprocessor):
    resample: int = base.BILINEAR


class _Gemma3Config(Settings):
    mm_tokens_per_image: PositiveInt = 256


class Gemma3(Family):
    """Every picture is stretched to one square."""

    template_mark = "<start_of_image>"
    image_token = "<image_soft_token>"
    reads_padding = True  # the image token lies beyond the vocabulary of GGUF files, and of the smaller models

    def __init__(self, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> None:
        self._tower = SiglipConfig.parse(config["vision_config"])
        self._settings = _Gemma3Preprocessor.parse(preprocessor)
        self._side = math.isqrt(_Gemma3Config.parse(config).mm_tokens_per_image)
        self._merge = self._tower.side // self._side
        self.wiring = Wiring(config["text_config"]["hidden_size"], bidirectional="all")

    def most_bidirectional_rows(self, max_tokens: int | None) -> int:
        return self._side**2

    def layout(self, width: int, height: int, max_tokens: int | None) -> Layout:
        if max_tokens and max_tokens < self._side**2:
            raise base.too_few_tokens(self._side**2, max_tokens)
        edge = self._tower.image_size
        return Layout((edge, edge), (self._side, self._side), ("\n\n<start_of_image>", "<end_of_image>\n\n"))

    def tiles(self, image: "Image", layout: Layout) -> Iterator[np.ndarray]:
        yield self._settings.normalised(image.resize(layout.size, self._settings.resample))

    def build(self, graph: Builder) -> Value:
        x = _build_siglip(graph, self._tower)
        x = graph.emit(ops.AverageRows, "average", x.width, x, self._merge**2)
        x = graph.rms_norm(x, "multi_modal_projector.mm_soft_emb_norm", self._tower.layer_norm_eps, plus_one=True)
        stored = graph.weight("multi_modal_projector.mm_input_projection_weight", x.width, self.wiring.width)
        return graph.emit(ops.Linear, "projection", self.wiring.width, x, Weight.of(stored.name, stored.floats().T))

    def tower_inputs(self, tile: np.ndarray) -> Patches:
        return _siglip_inputs(tile, self._tower, self._merge)

    def run_export(self, run: RunGraph, tile: np.ndarray) -> np.ndarray:
        return run("vision_embeddings", {"pixel_values": tile[None]})[0]
