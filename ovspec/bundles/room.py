"""Refuses work that the memory or the disk cannot hold, before it starts."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovspec.errors import InputError
from ovspec.utils.files import format_size
from ovspec.utils.memory import available_memory

BYTES_PER_WEIGHT = {"fp32": 4.0, "fp16": 2.0, "int8": 1.0, "int4": 0.7}

_DISK_MARGIN = 1.1


def parameter_count(config: Mapping[str, Any]) -> int:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    attention = 2 * (heads + (config.get("num_key_value_heads") or heads)) * (config.get("head_dim") or hidden // heads)
    tables = config["vocab_size"] * (1 if config.get("tie_word_embeddings") else 2)
    mlp_width = config["intermediate_size"]
    if experts := config.get("num_experts"):
        mlp_width = experts * config.get("moe_intermediate_size", mlp_width)
    layer_table = config["vocab_size"] * config.get("hidden_size_per_layer_input", 0)
    return hidden * tables + config["num_hidden_layers"] * (hidden * (attention + 3 * mlp_width) + layer_table)


def check_disk(folder: Path, needed: float, purpose: str, fix: str) -> None:
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free < needed:
        raise InputError(
            f"{purpose} needs about {format_size(needed)} of disk, and {existing} has {format_size(free)} free. {fix}"
        )


def check_disk_to_convert(output: Path, needed: float) -> None:
    fix = "Free some space, or move the output with -o or OVSPEC_CACHE."
    check_disk(output, needed * _DISK_MARGIN, "Converting", fix)


def check_memory(needed: float, purpose: str) -> None:
    free = available_memory(swap=True)
    if free < needed:
        raise InputError(
            f"{purpose} needs about {format_size(needed)} of memory, and {format_size(free)} is free. "
            "Close other programs, raise a container's limit, or convert on a larger machine and copy the bundle here."
        )
