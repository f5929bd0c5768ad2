"""The Eagle3 head: one Llama layer that reads a token's embedding beside a hidden state.

Row j pairs token j+1 with the target's features at j, and predicts token j+2.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ovspec.architectures import layers
from ovspec.architectures.config import SlidingConfig
from ovspec.graph.builder import Builder
from ovspec.graph.model import Head, Model
from ovspec.graph.weights import Borrowed, Weight


@dataclass(frozen=True)
class HeadConfig:
    hidden_size: int
    target_hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    draft_vocab_size: int
    rms_norm_eps: float = 1e-6
    rope: Mapping[str, Any] = field(default_factory=lambda: {"rope_type": "default", "rope_theta": 10000.0})
    max_positions: int = 2048
    taps: tuple[int, ...] | None = None  # inputs of these layers; None leaves the choice to the default
    window: int | None = None  # the positions that a row sees, its own included
    attention_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    final_norm: bool = True
    feed_normed_state: bool = False
    rope_is_known: bool = False  # other trainers are known to have ignored the base in their own config

    @property
    def tap_count(self) -> int:
        return len(self.taps) if self.taps else 3

    @property
    def layer(self) -> SlidingConfig:
        """Its layer's sizes, as a decoder's config has them."""
        return SlidingConfig.parse(
            {
                "vocab_size": self.vocab_size,
                "hidden_size": self.hidden_size,
                "intermediate_size": self.intermediate_size,
                "num_hidden_layers": 1,
                "num_attention_heads": self.heads,
                "num_key_value_heads": self.kv_heads,
                "head_dim": self.head_dim,
                "max_position_embeddings": self.max_positions,
                "mlp_bias": self.mlp_bias,
                "rope_parameters": self.rope,
                "sliding_window": self.window,
            }
        )


def own_or_targets_embedding(graph: Builder, config: HeadConfig) -> Weight | Borrowed:
    shape = (config.vocab_size, config.hidden_size)
    has_own = graph.has("embed_tokens.weight")
    return graph.weight("embed_tokens.weight", *shape) if has_own else Borrowed("embedding", shape)


def build(graph: Builder, config: HeadConfig, target_ids: np.ndarray) -> Model:
    norm = partial(graph.rms_norm, epsilon=config.rms_norm_eps)
    layer = config.layer

    features = taps = graph.features(config.tap_count * config.target_hidden_size)
    if config.norm_before_fc:
        taps = norm(taps, "input_norm")
    if config.fc_norm:
        parts = graph.split(taps, *[config.target_hidden_size] * config.tap_count)
        taps = graph.concat(*(norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)))
    hidden = graph.linear(taps, "fc", config.hidden_size, least_bits=16)  # its inputs have outliers
    graph.tap(hidden)

    embedded = norm(graph.embed(own_or_targets_embedding(graph, config)), "midlayer.input_layernorm")
    normed_hidden = norm(hidden, "midlayer.hidden_norm")
    h = graph.concat(embedded, normed_hidden)
    qkv = layers.project_qkv(graph, layer, "midlayer.self_attn", h, bias=config.attention_bias)
    if config.qk_norm:
        qkv = layers.norm_heads(norm, layer, "midlayer.self_attn", qkv)
    h = layers.attend(graph, layer, 0, qkv)
    h = graph.linear(h, "midlayer.self_attn.o_proj", config.hidden_size, bias=config.attention_bias)
    x = graph.add(normed_hidden if config.norm_before_residual else hidden, h)

    h = norm(x, "midlayer.post_attention_layernorm")
    x = graph.add(x, layers.gated_mlp(graph, layer, "midlayer.mlp", h))

    graph.tap(x)
    normed = norm(x, "norm") if config.final_norm else x
    logits = graph.linear(normed, "lm_head", config.draft_vocab_size)
    return graph.finish(normed, logits, Head("eagle3", features, hidden, target_ids))
