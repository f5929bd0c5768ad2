"""DFlash: a few Qwen3 layers that turn a block of masked tokens into drafts, in one pass.

The context is the target's features, a row for each new token of the text. Every layer reads the same context.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ovspec.architectures import layers
from ovspec.architectures.eagle3 import HeadConfig, own_or_targets_embedding
from ovspec.graph import ops
from ovspec.graph.builder import Builder
from ovspec.graph.model import Head, Model
from ovspec.graph.ops import Lookahead, Value
from ovspec.graph.weights import Borrowed, Weight


class BlockAttention(BaseModel):
    """What the rows of the block see in one layer."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)

    window: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    is_causal: bool = False
    window_ends_at_anchor: bool = False  # in place of each row's own position

    @property
    def lookahead(self) -> Lookahead:
        return Lookahead(self.is_causal, self.window_ends_at_anchor)


@dataclass(frozen=True)
class DFlashConfig:
    layer: HeadConfig  # the sizes that all layers share
    attention: tuple[BlockAttention, ...]  # one for each layer
    block_size: int
    mask_token_id: int
    sample_from_anchor: bool  # whether each row predicts the token after its own, so that the anchor's is scored too
    taps: tuple[int, ...] | None  # inputs of these layers of the target
    target_layers: int | None
    # Powers of two that keep it inside FP16. A norm does not see a scale, once its epsilon is scaled too.
    feature_scale: float = 1.0
    stream_scale: float = 1.0

    def default_taps(self, target_layers: int) -> tuple[int, ...]:
        """One for each of its layers, spread over the outputs of the target's layers 1 to n-3."""
        count = len(self.attention)
        if count == 1:
            return (target_layers // 2 + 1,)
        return tuple(round(1 + tap * (target_layers - 4) / (count - 1)) + 1 for tap in range(count))


def build(graph: Builder, config: DFlashConfig, target_ids: np.ndarray | None) -> Model:
    sizes = config.layer
    layer = sizes.layer
    width = sizes.hidden_size
    norm = partial(graph.rms_norm, epsilon=sizes.rms_norm_eps)
    stream_norm = partial(graph.rms_norm, epsilon=sizes.rms_norm_eps * config.stream_scale**2)
    to_stream = partial(_scaled_linear, graph, width, config.stream_scale)

    features = graph.features(len(config.taps or config.attention) * width)
    hidden = graph.linear(graph.scale(features, config.feature_scale), "fc", width, least_bits=16)  # for its outliers
    context = graph.rms_norm(hidden, "hidden_norm", sizes.rms_norm_eps * config.feature_scale**2)
    x = graph.scale(graph.embed(own_or_targets_embedding(graph, sizes)), config.stream_scale)

    for index, seen in enumerate(config.attention):
        name = f"layers.{index}"
        graph.tap(x)

        h = graph.prepend_context(context, stream_norm(x, f"{name}.input_layernorm"))
        qkv = layers.project_qkv(graph, layer, f"{name}.self_attn", h, bias=sizes.attention_bias)
        qkv = layers.norm_heads(norm, layer, f"{name}.self_attn", qkv)
        h = layers.attend(graph, layer, 0, qkv, window=seen.window, lookahead=seen.lookahead)
        x = graph.add(x, to_stream(h, f"{name}.self_attn.o_proj", sizes.attention_bias))

        h = stream_norm(x, f"{name}.post_attention_layernorm")
        gate = graph.linear(h, f"{name}.mlp.gate_proj", sizes.intermediate_size, bias=sizes.mlp_bias)
        up = graph.linear(h, f"{name}.mlp.up_proj", sizes.intermediate_size, bias=sizes.mlp_bias)
        h = graph.gate(gate, up, "silu")
        x = graph.add(x, to_stream(h, f"{name}.mlp.down_proj", sizes.mlp_bias))

    graph.tap(x)
    normed = stream_norm(x, "norm")
    shape = (sizes.draft_vocab_size, width)
    has_own = graph.has("lm_head.weight") or sizes.draft_vocab_size != sizes.vocab_size
    logits = graph.lm_head(normed, graph.weight("lm_head.weight", *shape) if has_own else Borrowed("lm_head", shape))
    return graph.finish(normed, logits, Head("dflash", features, hidden, target_ids if has_own else None))


def _scaled_linear(graph: Builder, outputs: int, scale: float, x: Value, name: str, has_bias: bool) -> Value:
    """The scale comes before the product, which could overflow otherwise."""
    weight = graph.weight(f"{name}.weight", outputs, x.width)
    bias = None
    if has_bias:
        stored = graph.weight(f"{name}.bias", outputs)
        bias = Weight(f"{name}.scaled_bias", stored.shape, "f32", lambda rows: stored.floats(rows) * np.float32(scale))
    return graph.emit(ops.Linear, name, outputs, graph.scale(x, scale), weight, bias)
