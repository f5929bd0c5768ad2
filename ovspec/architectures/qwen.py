"""Qwen2 and Qwen2.5: Llama with biases on q, k and v. Qwen3 drops those, and normalises each query and key."""

from pydantic import NonNegativeInt, PositiveInt

from ovspec.architectures.config import Mixture, MixtureConfig, SlidingConfig
from ovspec.architectures.llama import LlamaConfig
from ovspec.graph.ops import Routing


class _QwenConfig(LlamaConfig, SlidingConfig):
    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: NonNegativeInt = 28  # the first ones, which see everything

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.use_sliding_window else None


class Qwen2Config(_QwenConfig):
    @property
    def has_qkv_bias(self) -> bool:
        return True

    @property
    def has_output_bias(self) -> bool:
        return False


class Qwen3Config(_QwenConfig):
    head_dim: PositiveInt | None = 128

    @property
    def norms_heads(self) -> bool:
        return True


class Qwen3MoeConfig(Qwen3Config, MixtureConfig):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = 4
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def slides_by_default(self, layer: int) -> bool:
        return True

    def mixture(self, layer: int) -> Mixture | None:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return None
        routing = Routing(self.num_experts_per_tok, normalises=self.norm_topk_prob)
        return Mixture(self.num_experts, self.moe_intermediate_size, routing)
