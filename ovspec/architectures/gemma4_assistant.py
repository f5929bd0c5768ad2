"""Gemma 4's drafter: a few narrow layers with no keys or values of their own. They attend to the target's.

Row j pairs token j+1 with the target's features at j: what its LM head read, and the keys and values of its last layer
of each kind. The row caches those as they are, and its queries stand at position j+1.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ovspec.architectures import layers
from ovspec.architectures.gemma4 import Gemma4Config
from ovspec.errors import ModelError
from ovspec.graph.builder import Builder
from ovspec.graph.model import Head, Model
from ovspec.graph.weights import Borrowed

MODEL_TYPE = "gemma4_assistant"


@dataclass(frozen=True)
class AssistantConfig:
    text: Gemma4Config
    target_width: int

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> "AssistantConfig":
        text = raw.get("text_config")
        width = raw.get("backbone_hidden_size")
        if not (raw.get("model_type") == MODEL_TYPE and isinstance(text, dict) and isinstance(width, int)):
            raise ModelError("This is not a Gemma 4 assistant. Use the one that was published for the model.")
        return cls(Gemma4Config.parse(text), width)


def kv_widths(config: Gemma4Config) -> dict[bool, int]:
    """By whether the layers slide, in the order in which a target lends them."""
    widths = {config.slides(layer): config.kv_width(layer) for layer in range(config.num_hidden_layers)}
    return dict(sorted(widths.items(), reverse=True))


def build(graph: Builder, assistant: AssistantConfig) -> Model:
    config = assistant.text
    norm = partial(graph.rms_norm, epsilon=config.rms_norm_eps)
    graph.ignore("masked_embedding.")  # it only picks the tokens to score, for which ovspec has its own shortlist

    widths = kv_widths(config)
    parts = [assistant.target_width, *(width for width in widths.values() for _ in ("keys", "values"))]
    features = graph.features(sum(parts))
    state, *lent = graph.split(features, *parts)
    caches = {slides: lent[2 * index : 2 * index + 2] for index, slides in enumerate(widths)}
    table = Borrowed("embedding", (config.vocab_size, assistant.target_width))
    embedded = graph.scale(graph.embed(table), assistant.target_width**0.5)
    x = graph.linear(graph.concat(embedded, state), "pre_projection", config.hidden_size, least_bits=16)  # outliers

    for layer in range(config.num_hidden_layers):
        name = f"model.layers.{layer}"
        size = config.head_size_of(layer)
        graph.tap(x)

        h = norm(x, f"{name}.input_layernorm")
        h = graph.linear(h, f"{name}.self_attn.q_proj", config.num_attention_heads * size, bias=config.attention_bias)
        h = graph.rope(norm(h, f"{name}.self_attn.q_norm", width=size), size, replace(config.rotation(layer), shift=1))
        h = graph.attention(h, *caches[config.slides(layer)], head_size=size, scale=1.0, window=config.window(layer))
        h = graph.linear(h, f"{name}.self_attn.o_proj", x.width, bias=config.attention_bias)
        x = graph.add(x, norm(h, f"{name}.post_attention_layernorm"))

        h = layers.gated_mlp(graph, config, f"{name}.mlp", norm(x, f"{name}.pre_feedforward_layernorm"))
        x = graph.add(x, norm(h, f"{name}.post_feedforward_layernorm"))
        x = graph.scale(x, graph.weight(f"{name}.layer_scalar", 1).floats().item())

    normed = norm(x, "model.norm")
    graph.tap(graph.linear(normed, "post_projection", assistant.target_width))  # the state that the next draft reads
    if graph.has("lm_head.weight"):
        graph.ignore("model.embed_tokens.")
    return graph.finish(normed, layers.lm_head(graph, config, normed), Head("assistant", features, features, None))
