"""Every family that sees images, by the `model_type` of its config."""

from collections.abc import Mapping
from typing import Any

from ovspec.errors import ModelError, last_line
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model
from ovspec.graph.weights import Weight
from ovspec.vision.base import Family
from ovspec.vision.gemma4 import Gemma4
from ovspec.vision.qwen3_vl import Qwen3Vl
from ovspec.vision.siglip import Gemma3, SmolVlm

FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": SmolVlm,
    "qwen3_5": Qwen3Vl,
    "qwen3_5_moe": Qwen3Vl,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "smolvlm": SmolVlm,
}
SEEING_MODELS = "SmolVLM, Qwen3-VL, Qwen3.5, Gemma 3 or Gemma 4"


def family_of(config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> Family:
    """`config` is the whole model's, with a `text_config` as `decoder_config` gives it."""
    try:
        return FAMILIES[config["model_type"]](config, preprocessor)
    except ModelError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise ModelError(f"The model's settings for images do not fit together ({last_line(error)}).") from None


def build_tower(family: Family, tensors: Mapping[str, Weight], origin: str) -> Model:
    graph = Builder(tensors, origin)
    rows = family.build(graph)
    return graph.finish(rows, rows)
