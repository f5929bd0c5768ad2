"""Gemma 3's text model: Gemma 2's pass with normed heads, and five sliding layers to each that sees everything."""

from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from ovspec.architectures.gemma2 import Gemma2Config
from ovspec.architectures.rope import DEFAULT_THETA, RopeConfig, gather_rope
from ovspec.graph.ops import Rotation

_GLOBAL_THETA = 1_000_000.0


class Gemma3Config(Gemma2Config):
    vocab_size: PositiveInt = 262_208
    num_attention_heads: PositiveInt = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window_pattern: PositiveInt = 6
    attn_logit_softcapping: None = None
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal[False] | None = False
    sliding_rope_parameters: RopeConfig

    @property
    def norms_heads(self) -> bool:
        return True

    @classmethod
    def with_rope_gathered(cls, keys: dict[str, Any]) -> dict[str, Any]:
        by_layer_type = keys.pop("rope_parameters", None) or {}
        keys["rope_parameters"] = by_layer_type.get("full_attention")
        full = gather_rope(keys, _GLOBAL_THETA)
        local_theta = keys.pop("rope_local_base_freq", DEFAULT_THETA)
        sliding = gather_rope({"rope_parameters": by_layer_type.get("sliding_attention")}, local_theta)
        return keys | {"rope_parameters": full, "sliding_rope_parameters": sliding}

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rotation(self, layer: int) -> Rotation:
        rope = self.sliding_rope_parameters if self.slides(layer) else self.rope_parameters
        return rope.rotation(self.head_size, self.max_position_embeddings)
