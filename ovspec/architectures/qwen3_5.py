"""Qwen3.5 and later, dense or with experts, and its MTP head. Three layers in four have the gated delta rule."""

from functools import partial
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from ovspec.architectures import layers
from ovspec.architectures.config import DecoderConfig, Mixture, MixtureConfig
from ovspec.architectures.rope import gather_rope
from ovspec.graph.builder import Builder
from ovspec.graph.model import Head, Model
from ovspec.graph.ops import DeltaRule, Routing, Value
from ovspec.graph.weights import Borrowed

_ROTATED_SHARE = 0.25


class Qwen35Config(DecoderConfig):
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 32_768
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "silu"
    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_cycles_key_heads: bool = False  # as llama.cpp's converter orders the value heads
    mtp_num_hidden_layers: NonNegativeInt = 0

    @classmethod
    def with_rope_gathered(cls, keys: dict[str, Any]) -> dict[str, Any]:
        rope = gather_rope(keys)
        rope.setdefault("partial_rotary_factor", keys.get("partial_rotary_factor", _ROTATED_SHARE))
        keys.pop("partial_rotary_factor", None)
        return keys | {"rope_parameters": rope}

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return (layer + 1) % self.full_attention_interval == 0


class Qwen35MoeConfig(Qwen35Config, MixtureConfig):
    intermediate_size: PositiveInt = 1  # no layer has it
    num_key_value_heads: PositiveInt | None = 2
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: Literal[True] = True

    def mixture(self, layer: int) -> Mixture:
        return Mixture(self.num_experts, self.moe_intermediate_size, Routing(self.num_experts_per_tok))


def build(graph: Builder, config: Qwen35Config) -> Model:
    x = graph.embed(layers.token_embedding(graph, config))
    for layer in range(config.num_hidden_layers):
        graph.tap(x)
        x = _layer(graph, config, f"model.layers.{layer}", x, attends=config.attends(layer))
    graph.tap(x)
    normed = _norm(graph, config)(x, "model.norm")
    return graph.finish(normed, layers.lm_head(graph, config, normed))


def build_mtp(graph: Builder, config: Qwen35Config) -> Model:
    """One more layer, which reads what the target's LM head read, and the token that came of it."""
    norm = _norm(graph, config)
    table_shape = (config.vocab_size, config.hidden_size)
    features = graph.features(config.hidden_size)
    embedded = norm(graph.embed(Borrowed("embedding", table_shape)), "mtp.pre_fc_norm_embedding")
    h = graph.concat(embedded, norm(features, "mtp.pre_fc_norm_hidden"))
    x = graph.linear(h, "mtp.fc", config.hidden_size, least_bits=16)  # its inputs have outliers
    graph.tap(x)
    x = _layer(graph, config, "mtp.layers.0", x, attends=True)
    graph.tap(x)
    normed = norm(x, "mtp.norm")
    logits = graph.lm_head(normed, Borrowed("lm_head", table_shape))
    return graph.finish(normed, logits, Head("mtp", features, features, None))


def _norm(graph: Builder, config: Qwen35Config) -> layers.Norm:
    return partial(graph.rms_norm, epsilon=config.rms_norm_eps, plus_one=True)


def _layer(graph: Builder, config: Qwen35Config, name: str, x: Value, *, attends: bool) -> Value:
    norm = _norm(graph, config)
    h = norm(x, f"{name}.input_layernorm")
    if attends:
        x = graph.add(x, _gated_attention(graph, config, f"{name}.self_attn", h))
    else:
        x = graph.add(x, _delta_net(graph, config, f"{name}.linear_attn", h))

    h = norm(x, f"{name}.post_attention_layernorm")
    output = layers.feed_forward(graph, config, 0, f"{name}.mlp", h)
    if isinstance(config, Qwen35MoeConfig):
        width = config.shared_expert_intermediate_size
        shared = layers.gated_mlp(graph, config, f"{name}.mlp.shared_expert", h, width)
        gate = layers.router(graph, f"{name}.mlp.shared_expert_gate", h, 1)
        output = graph.add(output, graph.gate(gate, shared, "sigmoid"))
    return graph.add(x, output)


def _gated_attention(graph: Builder, config: Qwen35Config, name: str, x: Value) -> Value:
    qkv = layers.project_qkv(graph, config, name, x, bias=config.attention_bias)
    gate = graph.linear(x, f"{name}.gate_proj", qkv[0].width, bias=config.attention_bias)
    h = layers.attend(graph, config, 0, layers.norm_heads(_norm(graph, config), config, name, qkv))
    return graph.linear(graph.gate(gate, h, "sigmoid"), f"{name}.o_proj", x.width, bias=config.attention_bias)


def _delta_net(graph: Builder, config: Qwen35Config, name: str, x: Value) -> Value:
    heads = config.linear_num_value_heads
    key_width = config.linear_num_key_heads * config.linear_key_head_dim
    value_width = heads * config.linear_value_head_dim

    h = graph.linear(x, f"{name}.in_proj_qkv", 2 * key_width + value_width)
    h = graph.convolution(h, f"{name}.conv1d", config.linear_conv_kernel_dim, activation=config.activation)
    h = graph.emit(
        DeltaRule,
        name,
        value_width,
        *graph.split(h, key_width, key_width, value_width),
        decays=graph.linear(x, f"{name}.in_proj_a", heads, least_bits=16),
        strengths=graph.linear(x, f"{name}.in_proj_b", heads, least_bits=16),
        log_rates=graph.weight(f"{name}.A_log", heads),
        decay_biases=graph.weight(f"{name}.dt_bias", heads),
        key_size=config.linear_key_head_dim,
        cycles_keys=config.linear_cycles_key_heads,
    )
    h = graph.rms_norm(h, f"{name}.norm", config.rms_norm_eps, width=config.linear_value_head_dim)
    h = graph.gate(graph.linear(x, f"{name}.in_proj_z", value_width), h, "silu")
    return graph.linear(h, f"{name}.out_proj", x.width)
