"""Every decoder that ovspec builds itself, by the `model_type` of its config."""

from collections.abc import Callable, Mapping
from typing import Any

from ovspec.architectures import gemma3, granite, llama, mistral, phi3, qwen, smollm3
from ovspec.architectures.config import DecoderConfig, NotBuiltError
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model
from ovspec.graph.weights import Weight

ARCHITECTURES: dict[str, tuple[type[DecoderConfig], Callable[[Builder, Any], Model]]] = {
    "gemma3_text": (gemma3.Gemma3Config, gemma3.build),
    "granite": (granite.GraniteConfig, granite.build),
    "llama": (llama.LlamaConfig, llama.build),
    "mistral": (mistral.MistralConfig, llama.build),
    "phi3": (phi3.Phi3Config, phi3.build),
    "qwen2": (qwen.Qwen2Config, llama.build),
    "qwen3": (qwen.Qwen3Config, llama.build),
    "smollm3": (smollm3.SmolLM3Config, llama.build),
}


def parse_config(raw: Mapping[str, Any]) -> DecoderConfig:
    """Of a text decoder. Raises `NotBuiltError` if it is for optimum-intel to export."""
    model_type = str(raw.get("model_type"))
    if model_type not in ARCHITECTURES:
        raise NotBuiltError(f"it is a {model_type} model")
    config_class, _ = ARCHITECTURES[model_type]
    return config_class.parse(raw)


def build_decoder(raw: Mapping[str, Any], tensors: Mapping[str, Weight], origin: str = "The model") -> Model:
    """This reads no weight."""
    config = parse_config(raw)
    _, build = ARCHITECTURES[raw["model_type"]]
    return build(Builder(tensors, origin), config)
