"""Gemma 3's text model: a norm before and after each branch, and five sliding layers to each that sees everything."""

from functools import partial
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from ovspec.architectures import layers
from ovspec.architectures.config import ActivationName, SlidingConfig
from ovspec.architectures.rope import DEFAULT_THETA, RopeConfig, gather_rope
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model
from ovspec.graph.ops import Rotation

_GLOBAL_THETA = 1_000_000.0


class Gemma3Config(SlidingConfig):
    vocab_size: PositiveInt = 262_208
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131_072
    hidden_act: ActivationName = Field("gelu_tanh", validation_alias="hidden_activation")
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal[False] | None = False
    sliding_rope_parameters: RopeConfig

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


def build(graph: Builder, config: Gemma3Config) -> Model:
    norm = partial(graph.rms_norm, epsilon=config.rms_norm_eps, plus_one=True)
    x = graph.scale(graph.embed(layers.token_embedding(graph, config)), config.hidden_size**0.5)

    for layer in range(config.num_hidden_layers):
        name = f"model.layers.{layer}"
        graph.tap(x)

        h = norm(x, f"{name}.input_layernorm")
        qkv = layers.project_qkv(graph, config, f"{name}.self_attn", h, bias=config.attention_bias)
        qkv = layers.norm_heads(norm, config, f"{name}.self_attn", qkv)
        h = layers.attend(graph, config, layer, qkv, scale=config.query_pre_attn_scalar**-0.5)
        h = graph.linear(h, f"{name}.self_attn.o_proj", x.width, bias=config.attention_bias)
        x = graph.add(x, norm(h, f"{name}.post_attention_layernorm"))

        h = layers.gated_mlp(graph, config, f"{name}.mlp", norm(x, f"{name}.pre_feedforward_layernorm"))
        x = graph.add(x, norm(h, f"{name}.post_feedforward_layernorm"))

    graph.tap(x)
    normed = norm(x, "model.norm")
    logits = graph.softcap(layers.lm_head(graph, config, normed), config.final_logit_softcapping)
    return graph.finish(normed, logits)
