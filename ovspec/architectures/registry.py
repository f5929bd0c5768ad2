"""Every decoder, encoder and head that ovspec builds itself, by the `model_type` of its config."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from pydantic import TypeAdapter

from ovspec.architectures import (
    bert,
    dflash,
    eagle3,
    gemma2,
    gemma3,
    gemma4,
    gemma4_assistant,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    modernbert,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from ovspec.architectures.config import DecoderConfig, NotBuiltError
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model
from ovspec.graph.ops import Value
from ovspec.graph.weights import Weight

ARCHITECTURES: dict[str, tuple[type[DecoderConfig], Callable[[Builder, Any], Model]]] = {
    "gemma2": (gemma2.Gemma2Config, gemma2.build),
    "gemma3_text": (gemma3.Gemma3Config, gemma2.build),
    "gemma4_text": (gemma4.Gemma4Config, gemma4.build),
    "gpt_oss": (gpt_oss.GptOssConfig, gpt_oss.build),
    "granite": (granite.GraniteConfig, granite.build),
    "granitemoe": (granite.GraniteMoeConfig, granite.build),
    "lfm2": (lfm2.Lfm2Config, lfm2.build),
    "lfm2_moe": (lfm2.Lfm2MoeConfig, lfm2.build),
    "llama": (llama.LlamaConfig, llama.build),
    "mistral": (mistral.MistralConfig, llama.build),
    "mixtral": (mistral.MixtralConfig, llama.build),
    "phi3": (phi3.Phi3Config, phi3.build),
    "qwen2": (qwen.Qwen2Config, llama.build),
    "qwen3": (qwen.Qwen3Config, llama.build),
    "qwen3_5_moe_text": (qwen3_5.Qwen35MoeConfig, qwen3_5.build),
    "qwen3_5_text": (qwen3_5.Qwen35Config, qwen3_5.build),
    "qwen3_moe": (qwen.Qwen3MoeConfig, llama.build),
    "smollm3": (smollm3.SmolLM3Config, llama.build),
}
_HEADS: dict[str, tuple[type, Callable[[Builder, Any, Any], Model]]] = {
    "dflash": (dflash.DFlashConfig, dflash.build),
    "eagle3": (eagle3.HeadConfig, eagle3.build),
}
TARGET_IDS = "target_ids"  # a head's tensor of the target's id for each of its own


class Encoder(NamedTuple):
    config: type[bert.EncoderConfig]
    build: Callable[[Builder, Any], Value]  # gives the last hidden states
    score: Callable[[Builder, Any, Value], Value]  # from those, as a cross-encoder


ENCODERS = {
    "bert": Encoder(bert.BertConfig, bert.build, bert.score),
    "camembert": Encoder(bert.RobertaConfig, bert.build, bert.score),
    "distilbert": Encoder(bert.DistilBertConfig, bert.build, bert.score),
    "electra": Encoder(bert.ElectraConfig, bert.build, bert.score),
    "modernbert": Encoder(modernbert.ModernBertConfig, modernbert.build, modernbert.score),
    "mpnet": Encoder(bert.MPNetConfig, bert.build, bert.score),
    "roberta": Encoder(bert.RobertaConfig, bert.build, bert.score),
    "xlm-roberta": Encoder(bert.RobertaConfig, bert.build, bert.score),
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


def build_model(raw: Mapping[str, Any], tensors: Mapping[str, Weight], origin: str = "The model") -> Model:
    """A decoder, or a head whose config is in the form that `head_json` gives. An MTP head's holds its target's."""
    if raw.get("model_type") == "mtp":
        return qwen3_5.build_mtp(Builder(tensors, origin), cast(qwen3_5.Qwen35Config, parse_config(raw["target"])))
    if raw.get("model_type") == gemma4_assistant.MODEL_TYPE:
        return gemma4_assistant.build(Builder(tensors, origin), gemma4_assistant.AssistantConfig.parse(raw))
    if raw.get("model_type") not in _HEADS:
        return build_decoder(raw, tensors, origin)
    config_class, build = _HEADS[raw["model_type"]]
    weights = {name: weight for name, weight in tensors.items() if name != TARGET_IDS}
    config: Any = TypeAdapter(config_class).validate_python(raw)
    return build(Builder(weights, origin), config, tensors[TARGET_IDS].array())


def head_json(config: eagle3.HeadConfig | dflash.DFlashConfig) -> dict[str, Any]:
    model_type = "dflash" if isinstance(config, dflash.DFlashConfig) else "eagle3"
    return {"model_type": model_type} | TypeAdapter(type(config)).dump_python(config, mode="json")
