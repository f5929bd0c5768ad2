"""The blocks that most architectures share."""

from collections.abc import Callable, Sequence
from typing import Any

from ovspec.architectures.config import DecoderConfig, Mixture
from ovspec.graph.builder import Builder
from ovspec.graph.ops import Experts, Rotation, Value
from ovspec.graph.weights import Weight

Norm = Callable[..., Value]  # `Builder.rms_norm`, with its epsilon given
Qkv = tuple[Value, Value, Value]

_MLP_PARTS = ("gate_proj", "up_proj", "down_proj")


def token_embedding(graph: Builder, config: DecoderConfig) -> Weight:
    return graph.weight("model.embed_tokens.weight", config.vocab_size, config.hidden_size)


def lm_head(graph: Builder, config: DecoderConfig, x: Value) -> Value:
    """A stored matrix wins over the flag for tying, as it does in transformers."""
    if config.tie_word_embeddings and not graph.has("lm_head.weight"):
        return graph.lm_head(x, token_embedding(graph, config))
    return graph.lm_head(x, graph.weight("lm_head.weight", config.vocab_size, config.hidden_size))


def project_qkv(graph: Builder, config: DecoderConfig, name: str, x: Value, **options: Any) -> Qkv:
    """`options` are those of `Builder.linear`."""
    queries = graph.linear(x, f"{name}.q_proj", config.num_attention_heads * config.head_size, **options)
    keys = graph.linear(x, f"{name}.k_proj", config.kv_heads * config.head_size, **options)
    values = graph.linear(x, f"{name}.v_proj", config.kv_heads * config.head_size, **options)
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


def gated_mlp(
    graph: Builder, config: DecoderConfig, name: str, x: Value, width: int = 0, parts: Sequence[str] = _MLP_PARTS
) -> Value:
    gate_name, up_name, down_name = (f"{name}.{part}" for part in parts)
    gate = graph.linear(x, gate_name, width or config.intermediate_size, bias=config.mlp_bias)
    up = graph.linear(x, up_name, gate.width, bias=config.mlp_bias)
    gated = graph.gate(gate, up, config.activation)
    return graph.linear(gated, down_name, config.hidden_size, bias=config.mlp_bias)


def router(graph: Builder, name: str, x: Value, count: int, *, bias: bool = False) -> Value:
    """It stays in floats, since the least rounding can change which experts a token gets."""
    return graph.linear(x, name, count, bias=bias, least_bits=16)


def experts(graph: Builder, config: DecoderConfig, name: str, x: Value, scores: Value, mixture: Mixture) -> Value:
    gate = graph.stacked(f"{name}.gate_proj", mixture.num_experts, mixture.width, x.width)
    up = graph.stacked(f"{name}.up_proj", mixture.num_experts, mixture.width, x.width)
    down = graph.stacked(f"{name}.down_proj", mixture.num_experts, x.width, mixture.width)
    return graph.emit(Experts, name, x.width, x, scores, mixture.routing, gate, up, down, config.activation)


def feed_forward(graph: Builder, config: DecoderConfig, layer: int, name: str, x: Value) -> Value:
    """The layer's one MLP, or its router and experts."""
    mixture = config.mixture(layer)
    if mixture is None:
        return gated_mlp(graph, config, name, x)
    scores = router(graph, f"{name}.gate", x, mixture.num_experts)
    return experts(graph, config, f"{name}.experts", x, scores, mixture)
