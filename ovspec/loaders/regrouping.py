"""Gives a checkpoint's tensors the one arrangement that its architecture reads. No value changes.

Experts are stored one by one, or with an axis for them, or fused with each other. Here each projection of a layer's
experts becomes one matrix. This comes after an adapter is merged, since that goes by the stored names.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ovspec.errors import ModelError
from ovspec.graph import views
from ovspec.graph.weights import Weight
from ovspec.loaders.stored import Checkpoint

_RENAMES = (
    (re.compile(r"\.block_sparse_moe\.router\.layer\."), ".mlp.gate."),
    (re.compile(r"\.block_sparse_moe\.input_linear\.weight"), ".mlp.experts.gate_up_proj"),
    (re.compile(r"\.block_sparse_moe\.output_linear\.weight"), ".mlp.experts.down_proj"),
    (re.compile(r"\.block_sparse_moe\."), ".mlp."),
    (re.compile(r"(\.experts\.\d+)\.w1\."), r"\1.gate_proj."),
    (re.compile(r"(\.experts\.\d+)\.w3\."), r"\1.up_proj."),
    (re.compile(r"(\.experts\.\d+)\.w2\."), r"\1.down_proj."),
    (re.compile(r"(\.experts\.\w+_proj)_bias$"), r"\1.bias"),
    (re.compile(r"(\.experts\.\w+_proj)$"), r"\1.weight"),
)
_ONE_EXPERT = re.compile(r"(?P<module>.*\.experts)\.(?P<expert>\d+)\.(?P<part>\w+\.weight)")
_ALL_EXPERTS = re.compile(r".*\.experts\.\w+_proj\.weight")
_GATED_QUERIES = re.compile(r".*\.self_attn\.q_proj\.(weight|bias)")


def regroup(checkpoint: Checkpoint) -> Checkpoint:
    renamed = {_renamed(name): weight for name, weight in checkpoint.tensors.items()}
    parts = (
        part for name, weight in _stack_experts(renamed).items() for part in _parts(name, weight, checkpoint.config)
    )
    return replace(checkpoint, tensors={weight.name: weight for weight in parts})


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def _stack_experts(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    found = {}
    by_expert: dict[str, dict[int, Weight]] = defaultdict(dict)
    for name, weight in tensors.items():
        if parts := _ONE_EXPERT.fullmatch(name):
            by_expert[f"{parts['module']}.{parts['part']}"][int(parts["expert"])] = weight
        else:
            found[name] = weight
    for name, experts in by_expert.items():
        if missing := sorted(set(range(len(experts))) - experts.keys()):
            raise ModelError(f"The model lacks expert {missing[0]} of {name}. Download the whole checkpoint again.")
        found[name] = views.stack(name, [experts[index] for index in range(len(experts))])
    return found


def _parts(name: str, weight: Weight, config: Mapping[str, Any]) -> Iterator[Weight]:
    family = str(config.get("model_type"))
    if _ALL_EXPERTS.fullmatch(name) and len(weight.shape) == 3:
        # Qwen3-VL's are published with their inputs first, and transformers goes by their shape too.
        inputs = config.get("moe_intermediate_size") if ".down_proj." in name else config.get("hidden_size")
        has_inputs_first = family == "qwen3_moe" and weight.shape[2] != inputs
        weight = views.flatten(weight, name, transposes=family == "gpt_oss" or has_inputs_first)
    if name.endswith(".experts.gate_up_proj.weight") and family != "gpt_oss":
        width = config.get("moe_intermediate_size") or config["intermediate_size"]
        yield from views.deal_rows(weight, [name.replace("gate_up_", part) for part in ("gate_", "up_")], width)
    elif family.startswith("qwen3_5") and _GATED_QUERIES.fullmatch(name):  # each head's query, and then its gate
        head_size = weight.shape[0] // (2 * config["num_attention_heads"])
        yield from views.deal_rows(weight, [name, name.replace("q_proj", "gate_proj")], head_size)
    else:
        yield weight if weight.name == name else replace(weight, name=name)
