"""Gemma 2: a norm before and after each branch, softcaps, and a window in every other layer."""

from functools import partial

from pydantic import Field, PositiveFloat, PositiveInt

from ovspec.architectures import layers
from ovspec.architectures.config import ActivationName, SlidingConfig
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model


class Gemma2Config(SlidingConfig):
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 8192
    hidden_act: ActivationName = Field("gelu_tanh", validation_alias="hidden_activation")
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0

    @property
    def norms_heads(self) -> bool:
        return False

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


def build(graph: Builder, config: Gemma2Config) -> Model:
    norm = partial(graph.rms_norm, epsilon=config.rms_norm_eps, plus_one=True)
    score_scale = config.query_pre_attn_scalar**-0.5
    x = graph.scale(graph.embed(layers.token_embedding(graph, config)), config.hidden_size**0.5)

    for layer in range(config.num_hidden_layers):
        name = f"model.layers.{layer}"
        graph.tap(x)

        h = norm(x, f"{name}.input_layernorm")
        qkv = layers.project_qkv(graph, config, f"{name}.self_attn", h, bias=config.attention_bias)
        if config.norms_heads:
            qkv = layers.norm_heads(norm, config, f"{name}.self_attn", qkv)
        h = layers.attend(graph, config, layer, qkv, scale=score_scale, softcap=config.attn_logit_softcapping)
        h = graph.linear(h, f"{name}.self_attn.o_proj", x.width, bias=config.attention_bias)
        x = graph.add(x, norm(h, f"{name}.post_attention_layernorm"))

        h = layers.gated_mlp(graph, config, f"{name}.mlp", norm(x, f"{name}.pre_feedforward_layernorm"))
        x = graph.add(x, norm(h, f"{name}.post_feedforward_layernorm"))

    graph.tap(x)
    normed = norm(x, "model.norm")
    logits = graph.softcap(layers.lm_head(graph, config, normed), config.final_logit_softcapping)
    return graph.finish(normed, logits)
