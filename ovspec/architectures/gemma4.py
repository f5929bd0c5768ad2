"""Gemma 4's text model. Each layer has an embedding of its own, and the last ones read earlier layers' KV cache.

Layers that see everything have wider heads than sliding ones. The larger models have experts beside each MLP.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ovspec.architectures import layers
from ovspec.architectures.config import ActivationName, Mixture, SlidingConfig
from ovspec.architectures.rope import RopeConfig, gather_rope
from ovspec.graph import views
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model
from ovspec.graph.ops import RmsNorm, Rotation, Routing, Value
from ovspec.graph.weights import Weight

_DEFAULT_ROPES = {
    "sliding_attention": {"rope_theta": 10_000.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
_WINDOW_PERIOD = 6

KvCaches = dict[bool, tuple[Value, Value]]  # the newest keys and values, by whether their layer slides


class Gemma4Config(SlidingConfig):
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    attention_k_eq_v: bool = False  # in the layers that see everything
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # in those
    max_position_embeddings: PositiveInt = 131_072
    hidden_act: ActivationName = Field("gelu_tanh", validation_alias="hidden_activation")
    tie_word_embeddings: bool = True
    sliding_window: PositiveInt | None = 512
    sliding_rope_parameters: RopeConfig
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    vocab_size_per_layer_input: NonNegativeInt = 262_144
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    @classmethod
    def with_rope_gathered(cls, keys: dict[str, Any]) -> dict[str, Any]:
        # Newer configs list the wide layers one by one. A tensor's shape shows any that differs from the first.
        wide: dict[str, Any] = next(iter((keys.pop("per_layer_config", None) or {}).values()), {})
        renamed = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
        keys |= {renamed.get(key, key): value for key, value in wide.items()}
        ropes = keys.pop("rope_parameters", None) or _DEFAULT_ROPES
        full, sliding = (
            gather_rope({"rope_parameters": ropes.get(f"{kind}_attention")}) for kind in ("full", "sliding")
        )
        return keys | {"rope_parameters": full, "sliding_rope_parameters": sliding}

    def slides(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - 1 and super().slides(layer)

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % _WINDOW_PERIOD != 0

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def head_size_of(self, layer: int) -> int:
        return self.head_size if self.slides(layer) else self.global_head_dim

    def kv_width(self, layer: int) -> int:
        keys_are_values = self.attention_k_eq_v and not self.slides(layer)
        return self.head_size_of(layer) * ((keys_are_values and self.num_global_key_value_heads) or self.kv_heads)

    def rotation(self, layer: int) -> Rotation:
        rope = self.sliding_rope_parameters if self.slides(layer) else self.rope_parameters
        return rope.rotation(self.head_size_of(layer), self.max_position_embeddings)


def build(graph: Builder, config: Gemma4Config) -> Model:
    norm = partial(graph.rms_norm, epsilon=config.rms_norm_eps)
    x = graph.scale(graph.embed(layers.token_embedding(graph, config)), config.hidden_size**0.5)
    layer_inputs = _layer_inputs(graph, config, x)
    caches: KvCaches = {}

    for layer in range(config.num_hidden_layers):
        name = f"model.layers.{layer}"
        graph.tap(x)

        h = _attention(graph, config, layer, norm(x, f"{name}.input_layernorm"), caches)
        x = graph.add(x, norm(h, f"{name}.post_attention_layernorm"))

        width = config.intermediate_size * (2 if config.use_double_wide_mlp and config.shares_kv(layer) else 1)
        h = layers.gated_mlp(graph, config, f"{name}.mlp", norm(x, f"{name}.pre_feedforward_layernorm"), width)
        if config.enable_moe_block:
            h = graph.add(norm(h, f"{name}.post_feedforward_layernorm_1"), _experts(graph, config, name, x))
        x = graph.add(x, norm(h, f"{name}.post_feedforward_layernorm"))

        if layer_inputs:
            gate = graph.linear(x, f"{name}.per_layer_input_gate", layer_inputs[layer].width)
            h = graph.gate(gate, layer_inputs[layer], config.activation)
            h = graph.linear(h, f"{name}.per_layer_projection", x.width)
            x = graph.add(x, norm(h, f"{name}.post_per_layer_input_norm"))
        x = graph.scale(x, graph.weight(f"{name}.layer_scalar", 1).floats().item())

    graph.tap(x)
    normed = norm(x, "model.norm")
    logits = graph.softcap(layers.lm_head(graph, config, normed), config.final_logit_softcapping)
    lent_kv = tuple(value for slides in (True, False) for value in caches.get(slides, ()))
    return replace(graph.finish(normed, logits), lent_kv=lent_kv)


def _layer_inputs(graph: Builder, config: Gemma4Config, embedded: Value) -> list[Value]:
    size = config.hidden_size_per_layer_input
    if not size:
        return []
    count = config.num_hidden_layers
    table = graph.weight("model.embed_tokens_per_layer.weight", config.vocab_size_per_layer_input, count * size)
    looked_up = graph.scale(graph.embed(table), size**0.5)
    h = graph.linear(embedded, "model.per_layer_model_projection", count * size, least_bits=8)
    h = graph.scale(h, config.hidden_size**-0.5)
    h = graph.rms_norm(h, "model.per_layer_projection_norm", config.rms_norm_eps, width=size)
    return graph.split(graph.scale(graph.add(looked_up, h), 0.5**0.5), *[size] * count)


def _attention(graph: Builder, config: Gemma4Config, layer: int, x: Value, caches: KvCaches) -> Value:
    name = f"model.layers.{layer}.self_attn"
    size = config.head_size_of(layer)
    slides = config.slides(layer)
    linear = partial(graph.linear, bias=config.attention_bias)

    def norm_and_rope(heads: Value, norm_name: str) -> Value:
        normed = graph.rms_norm(heads, f"{name}.{norm_name}", config.rms_norm_eps, width=size)
        return graph.rope(normed, size, config.rotation(layer))

    queries = norm_and_rope(linear(x, f"{name}.q_proj", config.num_attention_heads * size), "q_norm")
    if config.shares_kv(layer) and slides in caches:
        graph.ignore(f"{name}.k_", f"{name}.v_")  # which the first checkpoints have
    else:
        keys_are_values = config.attention_k_eq_v and not slides
        width = config.kv_width(layer)
        keys = linear(x, f"{name}.k_proj", width)
        values = keys if keys_are_values else linear(x, f"{name}.v_proj", width)
        ones = Weight.of("ones", np.ones(size, np.float32))
        values = graph.emit(RmsNorm, f"{name}.v_norm", width, values, ones, config.rms_norm_eps)
        caches[slides] = norm_and_rope(keys, "k_norm"), values
    h = graph.attention(queries, *caches[slides], head_size=size, scale=1.0, window=config.window(layer))
    return linear(h, f"{name}.o_proj", x.width)


def _experts(graph: Builder, config: Gemma4Config, name: str, x: Value) -> Value:
    count = config.num_experts or 0
    factors = views.computed(graph.weight(f"{name}.router.scale", x.width), name, lambda scale: scale * x.width**-0.5)
    h = graph.emit(RmsNorm, f"{name}.router.norm", x.width, x, factors, config.rms_norm_eps)
    scores = layers.router(graph, f"{name}.router.proj", h, count)
    routing = Routing(config.top_k_experts or 0, expert_scales=graph.weight(f"{name}.router.per_expert_scale", count))
    h = graph.rms_norm(x, f"{name}.pre_feedforward_layernorm_2", config.rms_norm_eps)
    h = layers.experts(
        graph, config, f"{name}.experts", h, scores, Mixture(count, config.moe_intermediate_size or 0, routing)
    )
    return graph.rms_norm(h, f"{name}.post_feedforward_layernorm_2", config.rms_norm_eps)
