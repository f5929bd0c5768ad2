"""gpt-oss: attention with sinks and a window in every other layer, and experts with a clamped gate. All have biases."""

from functools import partial
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from ovspec.architectures import layers
from ovspec.architectures.config import MixtureConfig, SlidingConfig
from ovspec.graph import ops, views
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model
from ovspec.graph.ops import CLAMPED_STEEPNESS, Value

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_ATTENTION_BITS = 8  # its makers trained only the experts for four bits


class GptOssConfig(MixtureConfig, SlidingConfig):
    default_theta = 150_000.0
    remarks = (*MixtureConfig.remarks, "experts_per_token")
    head_dim: PositiveInt | None = 64
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = True
    sliding_window: PositiveInt | None = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_limit: Literal[7] = 7
    swiglu_alpha: float = Field(CLAMPED_STEEPNESS, ge=CLAMPED_STEEPNESS, le=CLAMPED_STEEPNESS)

    @classmethod
    def with_rope_gathered(cls, keys: dict[str, Any]) -> dict[str, Any]:
        if not (keys.get("rope_scaling") or keys.get("rope_parameters")):
            keys["rope_parameters"] = _DEFAULT_ROPE
        return super().with_rope_gathered(keys)

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


def build(graph: Builder, config: GptOssConfig) -> Model:
    norm = partial(graph.rms_norm, epsilon=config.rms_norm_eps)
    projection: dict[str, Any] = {"bias": config.attention_bias, "least_bits": _ATTENTION_BITS}
    x = graph.embed(layers.token_embedding(graph, config))

    for layer in range(config.num_hidden_layers):
        name = f"model.layers.{layer}"
        graph.tap(x)

        h = norm(x, f"{name}.input_layernorm")
        qkv = layers.project_qkv(graph, config, f"{name}.self_attn", h, **projection)
        sinks = graph.weight(f"{name}.self_attn.sinks", config.num_attention_heads)
        h = layers.attend(graph, config, layer, qkv, sinks=sinks)
        x = graph.add(x, graph.linear(h, f"{name}.self_attn.o_proj", x.width, **projection))

        h = norm(x, f"{name}.post_attention_layernorm")
        x = graph.add(x, _experts(graph, config, f"{name}.mlp", h))

    graph.tap(x)
    normed = norm(x, "model.norm")
    return graph.finish(normed, layers.lm_head(graph, config, normed))


def _experts(graph: Builder, config: GptOssConfig, name: str, x: Value) -> Value:
    count = config.num_experts
    width = config.intermediate_size
    scores = layers.router(graph, f"{name}.router", x, count, bias=True)
    gate_up = graph.stacked(f"{name}.experts.gate_up_proj", count, 2 * width, x.width, bias=True)
    down = graph.stacked(f"{name}.experts.down_proj", count, x.width, width, bias=True)
    routing = ops.Routing(config.num_experts_per_tok)
    gate, up = _even_and_odd(gate_up)
    return graph.emit(ops.Experts, name, x.width, x, scores, routing, gate, up, down, "clamped_silu", gate_up)


def _even_and_odd(both: ops.Stacked) -> list[ops.Stacked]:
    assert both.bias is not None
    names = [f"{both.weight.name}/{part}" for part in ("gate", "up")]
    weights = views.deal_rows(both.weight, names, 1)
    biases = views.deal_rows(views.reshape(both.bias, both.bias.name, both.bias.size), names, 1)
    shape = (both.bias.shape[0], both.bias.shape[1] // 2)
    return [
        ops.Stacked(weight, views.reshape(bias, bias.name, *shape))
        for weight, bias in zip(weights, biases, strict=True)
    ]
