"""The blocks that most architectures share."""

from collections.abc import Callable
from typing import Any

from ovspec.architectures.config import DecoderConfig
from ovspec.graph.builder import Builder
from ovspec.graph.ops import Rotation, Value
from ovspec.graph.weights import Weight

Norm = Callable[..., Value]  # `Builder.rms_norm`, with its epsilon given
Qkv = tuple[Value, Value, Value]


def token_embedding(graph: Builder, config: DecoderConfig) -> Weight:
    return graph.weight("model.embed_tokens.weight", config.vocab_size, config.hidden_size)


def lm_head(graph: Builder, config: DecoderConfig, x: Value) -> Value:
    """A stored matrix wins over the flag for tying, as it does in transformers."""
    if config.tie_word_embeddings and not graph.has("lm_head.weight"):
        return graph.lm_head(x, token_embedding(graph, config))
    return graph.lm_head(x, graph.weight("lm_head.weight", config.vocab_size, config.hidden_size))


def project_qkv(graph: Builder, config: DecoderConfig, name: str, x: Value, *, bias: bool) -> Qkv:
    queries = graph.linear(x, f"{name}.q_proj", config.num_attention_heads * config.head_size, bias=bias)
    keys = graph.linear(x, f"{name}.k_proj", config.kv_heads * config.head_size, bias=bias)
    values = graph.linear(x, f"{name}.v_proj", config.kv_heads * config.head_size, bias=bias)
    return queries, keys, values


def norm_heads(norm: Norm, config: DecoderConfig, name: str, qkv: Qkv) -> Qkv:
    queries, keys, values = qkv
    queries = norm(queries, f"{name}.q_norm", width=config.head_size)
    keys = norm(keys, f"{name}.k_norm", width=config.head_size)
    return queries, keys, values


def attend(graph: Builder, config: DecoderConfig, layer: int, qkv: Qkv, **options: Any) -> Value:
    """With the layer's rotary embedding and window. `options` are those of the op."""
    queries, keys, values = qkv
    rotation: Rotation | None = config.rotation(layer)
    if rotation:
        queries = graph.rope(queries, config.head_size, rotation)
        keys = graph.rope(keys, config.head_size, rotation)
    defaults = {"scale": config.head_size**-0.5, "window": config.window(layer)}
    return graph.attention(queries, keys, values, head_size=config.head_size, **defaults | options)


def gated_mlp(graph: Builder, config: DecoderConfig, name: str, x: Value) -> Value:
    gate = graph.linear(x, f"{name}.gate_proj", config.intermediate_size, bias=config.mlp_bias)
    up = graph.linear(x, f"{name}.up_proj", config.intermediate_size, bias=config.mlp_bias)
    gated = graph.gate(gate, up, config.activation)
    return graph.linear(gated, f"{name}.down_proj", config.hidden_size, bias=config.mlp_bias)
