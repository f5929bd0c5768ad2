"""Mistral: Llama with a sliding window."""

from pydantic import PositiveInt

from ovspec.architectures.config import SlidingConfig
from ovspec.architectures.llama import LlamaConfig


class MistralConfig(LlamaConfig, SlidingConfig):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window: PositiveInt | None = 4096
