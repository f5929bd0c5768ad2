"""SmolLM3: Llama, with no rotary embedding in every fourth layer."""

from pydantic import PositiveInt, model_validator

from ovspec.architectures.config import SlidingConfig
from ovspec.architectures.llama import LlamaConfig
from ovspec.graph.ops import Rotation


class SmolLM3Config(LlamaConfig, SlidingConfig):
    default_theta = 2_000_000.0
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32_768
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: list[bool] | None = None  # in spite of its name, true for a layer that has one
    no_rope_layer_interval: PositiveInt = 4

    @model_validator(mode="after")
    def _has_a_flag_for_each_layer(self) -> "SmolLM3Config":
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers has fewer entries than there are layers")
        return self

    def has_rope(self, layer: int) -> bool:
        return self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval != 0

    def rotation(self, layer: int) -> Rotation | None:
        return super().rotation(layer) if self.has_rope(layer) else None

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and not self.has_rope(layer)
