"""Mistral: Llama with a sliding window. Mixtral has experts."""

from pydantic import PositiveFloat, PositiveInt

from ovspec.architectures.config import MixtureConfig, SlidingConfig
from ovspec.architectures.llama import LlamaConfig


class MistralConfig(LlamaConfig, SlidingConfig):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window: PositiveInt | None = 4096


class MixtralConfig(MistralConfig, MixtureConfig):
    default_theta = 1_000_000.0
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    num_experts_per_tok: PositiveInt = 2
