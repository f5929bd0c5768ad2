"""ModernBERT: an encoder with a norm before each branch, rotary embeddings, a gated MLP, and mostly local attention."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt, model_validator

from ovspec.architectures.bert import EncoderActivation, EncoderConfig
from ovspec.architectures.config import LayerType
from ovspec.architectures.rope import DEFAULT_THETA, RopeConfig, gather_rope
from ovspec.graph import ops
from ovspec.graph.builder import Builder
from ovspec.graph.ops import Rotation, Value

_GLOBAL_THETA = 160_000.0


class ModernBertConfig(EncoderConfig):
    remarks: ClassVar[tuple[str, ...]] = (
        "decoder_bias",
        "deterministic_flash_attn",
        "initializer_cutoff_factor",
        "layer_norm_eps",
        "position_embedding_type",
        "repad_logits_with_grad",
        "sbert_ce_default_activation_function",
    )

    max_position_embeddings: PositiveInt = 8192
    hidden_activation: EncoderActivation = "gelu"
    norm_eps: PositiveFloat = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: PositiveInt = 128  # the window's width, of which half lies on each side
    global_attn_every_n_layers: PositiveInt = 3
    layer_types: list[LayerType] | None = None
    rope_parameters: RopeConfig
    sliding_rope_parameters: RopeConfig
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: EncoderActivation = "gelu"
    classifier_bias: bool = False

    @model_validator(mode="before")
    @classmethod
    def _in_todays_words(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        keys = dict(raw)
        if 0 < len(keys.get("layer_types") or ()) < keys.get("num_hidden_layers", 0):
            raise ValueError("layer_types has fewer entries than there are layers")
        by_layer_type = keys.pop("rope_parameters", None) or {}
        global_theta = keys.pop("global_rope_theta", _GLOBAL_THETA)
        local_theta = keys.pop("local_rope_theta", DEFAULT_THETA) or global_theta
        full = gather_rope({"rope_parameters": by_layer_type.get("full_attention")}, global_theta)
        sliding = gather_rope({"rope_parameters": by_layer_type.get("sliding_attention")}, local_theta)
        return keys | {"rope_parameters": full, "sliding_rope_parameters": sliding}

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return layer % self.global_attn_every_n_layers != 0

    def rotation(self, layer: int) -> Rotation:
        rope = self.sliding_rope_parameters if self.slides(layer) else self.rope_parameters
        return rope.rotation(self.head_size, self.max_position_embeddings)

    def window(self, layer: int) -> int | None:
        return self.local_attention // 2 + 1 if self.slides(layer) else None


def build(graph: Builder, config: ModernBertConfig) -> Value:
    norm = partial(graph.layer_norm, epsilon=config.norm_eps, bias=config.norm_bias)
    width = config.hidden_size
    x = norm(graph.embed(graph.weight("embeddings.tok_embeddings.weight", config.vocab_size, width)), "embeddings.norm")

    for layer in range(config.num_hidden_layers):
        name = f"layers.{layer}"

        h = norm(x, f"{name}.attn_norm") if layer else x
        h = graph.linear(h, f"{name}.attn.Wqkv", 3 * width, bias=config.attention_bias)
        queries, keys, values = graph.split(h, width, width, width)
        queries = graph.rope(queries, config.head_size, config.rotation(layer))
        keys = graph.rope(keys, config.head_size, config.rotation(layer))
        options = {"head_size": config.head_size, "scale": config.head_size**-0.5, "window": config.window(layer)}
        h = graph.emit(ops.BidirectionalAttention, "attention", width, queries, keys, values, **options)
        x = graph.add(x, graph.linear(h, f"{name}.attn.Wo", width, bias=config.attention_bias))

        h = norm(x, f"{name}.mlp_norm")
        h = graph.linear(h, f"{name}.mlp.Wi", 2 * config.intermediate_size, bias=config.mlp_bias)
        gate, up = graph.split(h, config.intermediate_size, config.intermediate_size)
        h = graph.gate(gate, up, config.hidden_activation)
        x = graph.add(x, graph.linear(h, f"{name}.mlp.Wo", width, bias=config.mlp_bias))

    return norm(x, "final_norm")


def score(graph: Builder, config: ModernBertConfig, hidden: Value) -> Value:
    """transformers' head for sequence classification, with one label."""
    x = graph.pool(hidden, config.classifier_pooling)
    x = graph.linear(x, "head.dense", x.width, bias=config.classifier_bias)
    x = graph.activate(x, config.classifier_activation)
    x = graph.layer_norm(x, "head.norm", config.norm_eps, bias=config.norm_bias)
    return graph.linear(x, "classifier", 1, bias=True)
