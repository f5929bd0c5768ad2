"""Llama and SmolLM2. Mistral, Mixtral, Qwen and SmolLM3 have this pass too, and differ only in their configs."""

from functools import partial

from ovspec.architectures import layers
from ovspec.architectures.config import DecoderConfig
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model


class LlamaConfig(DecoderConfig):
    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def has_output_bias(self) -> bool:
        return self.attention_bias

    @property
    def norms_heads(self) -> bool:
        return False


def build(graph: Builder, config: LlamaConfig) -> Model:
    norm = partial(graph.rms_norm, epsilon=config.rms_norm_eps)
    x = graph.embed(layers.token_embedding(graph, config))

    for layer in range(config.num_hidden_layers):
        name = f"model.layers.{layer}"
        graph.tap(x)

        h = norm(x, f"{name}.input_layernorm")
        qkv = layers.project_qkv(graph, config, f"{name}.self_attn", h, bias=config.has_qkv_bias)
        if config.norms_heads:
            qkv = layers.norm_heads(norm, config, f"{name}.self_attn", qkv)
        h = layers.attend(graph, config, layer, qkv)
        x = graph.add(x, graph.linear(h, f"{name}.self_attn.o_proj", x.width, bias=config.has_output_bias))

        h = norm(x, f"{name}.post_attention_layernorm")
        x = graph.add(x, layers.feed_forward(graph, config, layer, f"{name}.mlp", h))

    graph.tap(x)
    normed = norm(x, "model.norm")
    return graph.finish(normed, layers.lm_head(graph, config, normed))
