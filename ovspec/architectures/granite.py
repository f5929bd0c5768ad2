"""Granite, dense or with experts: Llama with a multiplier on the embedding, the scores, each branch and the logits."""

from functools import partial

from pydantic import PositiveFloat, PositiveInt

from ovspec.architectures import layers
from ovspec.architectures.config import DecoderConfig, MixtureConfig
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model


class GraniteConfig(DecoderConfig):
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0  # a divisor


class GraniteMoeConfig(GraniteConfig, MixtureConfig):
    num_experts_per_tok: PositiveInt = 2


def build(graph: Builder, config: GraniteConfig) -> Model:
    norm = partial(graph.rms_norm, epsilon=config.rms_norm_eps)
    x = graph.scale(graph.embed(layers.token_embedding(graph, config)), config.embedding_multiplier)

    for layer in range(config.num_hidden_layers):
        name = f"model.layers.{layer}"
        graph.tap(x)

        h = norm(x, f"{name}.input_layernorm")
        qkv = layers.project_qkv(graph, config, f"{name}.self_attn", h, bias=config.attention_bias)
        h = layers.attend(graph, config, layer, qkv, scale=config.attention_multiplier)
        h = graph.linear(h, f"{name}.self_attn.o_proj", x.width, bias=config.attention_bias)
        x = graph.add(x, graph.scale(h, config.residual_multiplier))

        h = layers.feed_forward(graph, config, layer, f"{name}.mlp", norm(x, f"{name}.post_attention_layernorm"))
        x = graph.add(x, graph.scale(h, config.residual_multiplier))

    graph.tap(x)
    normed = norm(x, "model.norm")
    logits = graph.scale(layers.lm_head(graph, config, normed), 1 / config.logits_scaling)
    return graph.finish(normed, logits)
