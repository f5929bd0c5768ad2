"""Merges a PEFT LoRA adapter into a checkpoint, as each weight's rows are read."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from ovspec.errors import ModelError
from ovspec.graph.weights import FLOAT_TYPES, Weight
from ovspec.loaders.checkpoint import Naming, decoder_name, read_file, weight_files
from ovspec.loaders.stored import EMBEDDING, LM_HEAD, Checkpoint
from ovspec.utils.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_MERGE_IT = "Merge it with PEFT's merge_and_unload(), and give the merged model."
_PEFT_PREFIX = "base_model.model."
_TENSOR = re.compile(r"(?P<module>.+?)\.(?P<part>lora_.*|(base_layer\.)?(weight|bias))")
# Which modules are adapted shows in the tensors. The other keys matter only to training.
_INERT = re.compile(
    r"(target|exclude)_modules|layers_(to_transform|pattern)|bias|lora_bias|use_dora|lora_dropout|inference_mode"
    r"|base_model_name_or_path|revision|auto_mapping|peft_version|megatron_(core|config)|qalora_group_size"
    r"|(eva|corda|astra|loftq|lora_ga|runtime)_config|merge_weights|unsloth_.*"
)

Alpha = Annotated[float, Field(strict=True)]
Rank = Annotated[PositiveInt, Field(strict=True)]


class AdapterConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, allow_inf_nan=False)

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    # PiSSA, OLoRA, LoftQ and their like change the base's weights too, and do not save them.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] | None = True
    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool | None = False
    rank_pattern: dict[re.Pattern[str], Rank] | None = None
    alpha_pattern: dict[re.Pattern[str], Alpha] | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool | None = False

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scaling(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves_a_copy(self, name: str) -> bool:
        """Whether training changed a copy of this weight, which leaves a weight that was tied to it as it was."""
        module = name.removesuffix(".weight")
        return not self.ensure_weight_tying and module.endswith(tuple(self.modules_to_save or ()))


def _by_pattern(values: dict[re.Pattern[str], Any] | None, module: str, default: Any) -> Any:
    """The first pattern that matches the end of the module's name, from a dot on."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
    for pattern, value in (values or {}).items():
        if any(pattern.fullmatch(module, start) for start in starts):
            return value
    return default


def is_adapter(folder: Path) -> bool:
    """A merged model's folder may still hold the adapter that it was made with."""
    return (folder / ADAPTER_CONFIG).is_file() and not weight_files(folder)


def base_model_of(folder: Path) -> str | None:
    """The hub id or path that an adapter names. None if the folder is no adapter."""
    if not is_adapter(folder):
        return None
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not (isinstance(base, str) and base.strip()):
        raise ModelError(f"{folder} is an adapter that names no base model. Give the base as the model, and --lora.")
    return base


def check_adapter(folder: Path) -> AdapterConfig:
    """From its config alone, so before any download. Every key is used, known to be inert, or refused by name."""
    file = folder / ADAPTER_CONFIG
    if not file.is_file():
        raise ModelError(f"{folder} has no {ADAPTER_CONFIG}, so it is not an adapter in PEFT's format.")
    try:
        config = AdapterConfig.model_validate(read_json(file))
    except ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][0]
        if first["type"] == "literal_error":
            raise _not_merged(file, key, first["input"]) from None
        raise ModelError(f"{file} has a bad {key}: {first['msg']}. Download or save the adapter again.") from None
    for key, value in (config.model_extra or {}).items():
        if value and not _INERT.fullmatch(key):
            raise _not_merged(file, key, value)
    return config


def _not_merged(file: Path, key: object, value: object) -> ModelError:
    return ModelError(f"{file} sets {key}={value!r}, and ovspec merges plain LoRA, rsLoRA and DoRA alone. {_MERGE_IT}")


def merge_lora(checkpoint: Checkpoint, adapter_folder: Path, name_of: Naming = decoder_name) -> Checkpoint:
    """The model that PEFT computes with the adapter on. A weight that it changes comes as floats."""
    adapter = check_adapter(adapter_folder)
    stored = _read_adapter(adapter_folder)
    if checkpoint.config.get("linear_cycles_key_heads") and any(".linear_attn." in name for name in stored):
        raise ModelError(
            "This GGUF file orders its recurrent heads otherwise than the adapter. Give the original model."
        )
    tensors = dict(checkpoint.tensors)
    is_tied = EMBEDDING in tensors and LM_HEAD not in tensors
    if is_tied:
        tensors[LM_HEAD] = tensors[EMBEDDING]

    # By each module's name in the adapter, which its patterns go by.
    factors: dict[str, dict[str, Weight]] = defaultdict(dict)
    saved: dict[str, Weight] = {}
    for stored_name, weight in stored.items():
        parts = _TENSOR.fullmatch(stored_name.removeprefix(_PEFT_PREFIX))
        if parts is None:
            raise _unknown_tensor(stored_name)
        if parts["part"].startswith("lora_"):
            factors[parts["module"]][parts["part"].removesuffix(".weight")] = weight
        elif name := name_of(parts[0].replace(".base_layer.", "."), checkpoint.config):
            saved[name] = replace(weight, name=name)

    if is_tied:
        for name, other in ((EMBEDDING, LM_HEAD), (LM_HEAD, EMBEDDING)):
            if name in saved and not adapter.saves_a_copy(name):
                saved.setdefault(other, saved[name])
    for name, weight in saved.items():
        _check_replaces(_base_weight(tensors, name), weight)
    tensors |= saved
    for module, own in factors.items():
        if name := name_of(f"{module}.weight", checkpoint.config):
            tensors |= _adapted(tensors, name, own, adapter.rank(module), adapter.scaling(module))
    return _with_vocabulary(replace(checkpoint, tensors=tensors))


def _read_adapter(folder: Path) -> dict[str, Weight]:
    file = next((folder / name for name in ADAPTER_FILES if (folder / name).is_file()), None)
    if file is None:
        raise ModelError(f"{folder} has no {ADAPTER_FILES[0]}. Download the whole adapter.")
    stored = read_file(file)
    if not stored:
        raise ModelError(f"{file} holds no tensors. Save the adapter again.")
    for name, weight in stored.items():
        if weight.format not in FLOAT_TYPES:
            raise ModelError(f"The adapter's {name} is quantised ({weight.format}). Save the adapter in floats.")
    return stored


def _base_weight(tensors: dict[str, Weight], name: str) -> Weight:
    if name not in tensors:
        raise ModelError(f"The adapter changes {name}, which the model lacks. Give the model that it was trained on.")
    return tensors[name]


def _check_replaces(base: Weight, saved: Weight) -> None:
    first_axis = 1 if saved.name in (EMBEDDING, LM_HEAD) else 0  # the vocabulary may have grown
    if saved.shape[first_axis:] != base.shape[first_axis:]:
        raise _misfit(saved, base.shape)


def _adapted(
    tensors: dict[str, Weight], name: str, factors: dict[str, Weight], rank: int, scaling: float
) -> dict[str, Weight]:
    """One module's weight, and its bias if the adapter has one."""
    base = _base_weight(tensors, name)
    if len(base.shape) != 2:
        raise _unknown_tensor(next(iter(factors.values())).name)
    rows, columns = base.shape
    unused = dict(factors)

    def take(part: str, *shape: int) -> Weight:
        if part not in unused:
            raise ModelError(f"The adapter lacks {part} for {name}. Download or save it again.")
        if unused[part].shape != shape:
            raise _misfit(unused[part], shape)
        return unused.pop(part)

    is_embedding = "lora_embedding_A" in factors  # whose factors are both stored transposed
    if is_embedding:
        left, right = take("lora_embedding_A", rank, rows), take("lora_embedding_B", columns, rank)
    else:
        left, right = take("lora_B", rows, rank), take("lora_A", rank, columns)
    has_magnitudes = "lora_magnitude_vector" in factors and not is_embedding
    magnitudes = take("lora_magnitude_vector", rows) if has_magnitudes else None

    def read_rows(chunk: slice) -> np.ndarray:
        first, second = _floats(left), _floats(right)
        change = first.T[chunk] @ second.T if is_embedding else first[chunk] @ second
        merged = base.floats(chunk) + np.float32(scaling) * change
        if magnitudes:  # DoRA learns each row's length apart from its direction
            merged *= _floats(magnitudes)[chunk, None] / np.linalg.norm(merged, axis=1, keepdims=True)
        return merged

    adapted = {name: Weight(name, base.shape, "f32", read_rows)}
    if "lora_B.bias" in factors:
        bias = _base_weight(tensors, name.removesuffix("weight") + "bias")
        shift = np.float32(scaling) * _floats(take("lora_B.bias", rows))
        adapted[bias.name] = Weight.of(bias.name, bias.floats() + shift)
    if unused:
        raise _unknown_tensor(next(iter(unused.values())).name)
    return adapted


@lru_cache(maxsize=8)
def _floats(factor: Weight) -> np.ndarray:
    """Kept for the next rows of the same weight."""
    values = factor.floats()
    if not np.isfinite(values).all():
        raise ModelError(f"The adapter's {factor.name} holds NaN or infinity. Download or train it again.")
    return values


def _with_vocabulary(merged: Checkpoint) -> Checkpoint:
    """The config follows the embedding and the LM head, which may have grown, and may have come apart."""
    if EMBEDDING not in merged.tensors:
        return merged
    embedding, lm_head = merged.tensors[EMBEDDING], merged.tensors[LM_HEAD]
    if embedding.shape != lm_head.shape:
        raise ModelError(
            f"The adapter leaves an embedding of {embedding.shape[0]} tokens and an LM head of {lm_head.shape[0]}. "
            "Save it with both embed_tokens and lm_head in modules_to_save."
        )
    config = merged.config | {"vocab_size": embedding.shape[0], "tie_word_embeddings": False}
    return replace(merged, config=config).tied_if_stored_twice()


def _misfit(weight: Weight, shape: tuple[int, ...]) -> ModelError:
    return ModelError(
        f"The adapter's {weight.name} has the shape {weight.shape}, but the model and the adapter's config imply "
        f"{shape}. Give the model that it was trained on."
    )


def _unknown_tensor(name: str) -> ModelError:
    return ModelError(f"The adapter has the tensor {name}, which ovspec does not know how to merge. {_MERGE_IT}")
