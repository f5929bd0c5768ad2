"""LFM2, dense or with experts: most layers have a gated short convolution in place of attention."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ovspec.architectures import layers
from ovspec.architectures.config import DecoderConfig, Mixture, MixtureConfig
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model
from ovspec.graph.ops import Routing, Value
from ovspec.graph.weights import Weight

_MLP_PARTS = ("w1", "w3", "w2")
_REMARKS = ("block_dim", "block_norm_eps", "block_use_swiglu", "block_mlp_init_scale", "block_out_init_scale")


class Lfm2Config(DecoderConfig):
    default_theta = 1_000_000.0
    remarks: ClassVar[tuple[str, ...]] = (*_REMARKS, "conv_dim", "conv_dim_out", "num_heads", "theta")
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 128_000
    rms_norm_eps: PositiveFloat = Field(1e-5, validation_alias="norm_eps")
    tie_word_embeddings: bool = True
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None
    conv_taps: PositiveInt = Field(3, validation_alias="conv_L_cache")
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_multiple_of: PositiveInt = 256

    @classmethod
    def with_rope_gathered(cls, keys: dict[str, Any]) -> dict[str, Any]:
        for old, new in (("block_ff_dim", "intermediate_size"), ("tie_embedding", "tie_word_embeddings")):
            if old in keys:
                keys[new] = keys.pop(old)
        return super().with_rope_gathered(keys)

    @property
    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(width * self.block_ffn_dim_multiplier) // self.block_multiple_of) * self.block_multiple_of

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return self.full_attn_idxs is None or layer in self.full_attn_idxs


class Lfm2MoeConfig(Lfm2Config, MixtureConfig):
    block_auto_adjust_ff_dim: bool = False
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1792
    num_dense_layers: NonNegativeInt = 2
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0

    def mixture(self, layer: int) -> Mixture | None:
        scales = Weight.of("routed_scaling_factor", np.full(self.num_experts, self.routed_scaling_factor, np.float32))
        routing = Routing(self.num_experts_per_tok, True, self.norm_topk_prob, expert_scales=scales)
        return (
            Mixture(self.num_experts, self.moe_intermediate_size, routing) if layer >= self.num_dense_layers else None
        )


def build(graph: Builder, config: Lfm2Config) -> Model:
    norm = partial(graph.rms_norm, epsilon=config.rms_norm_eps)
    x = graph.embed(layers.token_embedding(graph, config))

    for layer in range(config.num_hidden_layers):
        name = f"model.layers.{layer}"
        graph.tap(x)

        h = norm(x, f"{name}.operator_norm")
        if config.attends(layer):
            queries, keys, values = layers.project_qkv(graph, config, f"{name}.self_attn", h)
            queries = norm(queries, f"{name}.self_attn.q_layernorm", width=config.head_size)
            keys = norm(keys, f"{name}.self_attn.k_layernorm", width=config.head_size)
            h = layers.attend(graph, config, layer, (queries, keys, values))
            x = graph.add(x, graph.linear(h, f"{name}.self_attn.out_proj", x.width))
        else:
            x = graph.add(x, _short_convolution(graph, config, f"{name}.conv", h))

        h = norm(x, f"{name}.ffn_norm")
        x = graph.add(x, _feed_forward(graph, config, layer, f"{name}.feed_forward", h))

    graph.tap(x)
    normed = norm(x, "model.embedding_norm")
    return graph.finish(normed, layers.lm_head(graph, config, normed))


def _short_convolution(graph: Builder, config: Lfm2Config, name: str, x: Value) -> Value:
    projected = graph.linear(x, f"{name}.in_proj", 3 * x.width, bias=config.conv_bias)
    input_gate, output_gate, h = graph.split(projected, x.width, x.width, x.width)
    h = graph.gate(input_gate, h, "identity")
    h = graph.convolution(h, f"{name}.conv", config.conv_taps, bias=config.conv_bias)
    h = graph.gate(output_gate, h, "identity")
    return graph.linear(h, f"{name}.out_proj", x.width, bias=config.conv_bias)


def _feed_forward(graph: Builder, config: Lfm2Config, layer: int, name: str, x: Value) -> Value:
    mixture = config.mixture(layer)
    if mixture is None:
        return layers.gated_mlp(graph, config, name, x, config.mlp_width, _MLP_PARTS)
    if isinstance(config, Lfm2MoeConfig) and config.use_expert_bias:
        bias = graph.weight(f"{name}.expert_bias", mixture.num_experts)
        mixture = mixture._replace(routing=replace(mixture.routing, score_bias=bias))
    scores = layers.router(graph, f"{name}.gate", x, mixture.num_experts)
    return layers.experts(graph, config, f"{name}.experts", x, scores, mixture)
