"""Phi-3, Phi-3.5 and Phi-4: Llama with joined projections, and a rotary embedding over a part of each head."""

from functools import partial
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from ovspec.architectures import layers
from ovspec.architectures.config import SlidingConfig
from ovspec.architectures.rope import gather_rope
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model

_ORIGINAL_CONTEXT = 4096


class Phi3Config(SlidingConfig):
    max_position_embeddings: PositiveInt = _ORIGINAL_CONTEXT
    rms_norm_eps: PositiveFloat = 1e-5
    full_attn_mod: int = 1  # Phi-4-mini sets it, and no implementation reads it

    @classmethod
    def with_rope_gathered(cls, keys: dict[str, Any]) -> dict[str, Any]:
        rope = gather_rope(keys)
        rope.setdefault("partial_rotary_factor", keys.pop("partial_rotary_factor", 1.0))
        keys.pop("partial_rotary_factor", None)
        if original := keys.get("original_max_position_embeddings"):
            rope["original_max_position_embeddings"] = original
        rope.setdefault("original_max_position_embeddings", _ORIGINAL_CONTEXT)
        if rope["rope_type"] in ("su", "yarn"):  # what its first releases called long rope
            rope["rope_type"] = "longrope"
        return keys | {"rope_parameters": rope}


def build(graph: Builder, config: Phi3Config) -> Model:
    norm = partial(graph.rms_norm, epsilon=config.rms_norm_eps)
    query_width = config.num_attention_heads * config.head_size
    kv_width = config.kv_heads * config.head_size
    x = graph.embed(layers.token_embedding(graph, config))

    for layer in range(config.num_hidden_layers):
        name = f"model.layers.{layer}"
        graph.tap(x)

        h = norm(x, f"{name}.input_layernorm")
        h = graph.linear(h, f"{name}.self_attn.qkv_proj", query_width + 2 * kv_width)
        queries, keys, values = graph.split(h, query_width, kv_width, kv_width)
        h = layers.attend(graph, config, layer, (queries, keys, values))
        x = graph.add(x, graph.linear(h, f"{name}.self_attn.o_proj", x.width))

        h = norm(x, f"{name}.post_attention_layernorm")
        h = graph.linear(h, f"{name}.mlp.gate_up_proj", 2 * config.intermediate_size)
        gate, up = graph.split(h, config.intermediate_size, config.intermediate_size)
        h = graph.gate(gate, up, config.activation)
        x = graph.add(x, graph.linear(h, f"{name}.mlp.down_proj", x.width))

    graph.tap(x)
    normed = norm(x, "model.norm")
    return graph.finish(normed, layers.lm_head(graph, config, normed))
