"""A head's tensors, from any trainer's names to the standard ones. Every one is used, or refused by name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from ovspec.architectures.dflash import DFlashConfig
from ovspec.architectures.eagle3 import HeadConfig
from ovspec.architectures.registry import TARGET_IDS, build_model, head_json
from ovspec.errors import ModelError
from ovspec.graph.model import Model
from ovspec.graph.weights import Weight
from ovspec.loaders.checkpoint import Checkpoint
from ovspec.loaders.heads.dflash_config import parse_dflash_config
from ovspec.loaders.heads.eagle3_config import parse_head_config
from ovspec.utils.files import read_json

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"

# speculators' copies of the target's weights, which only its training loss reads.
_FOR_TRAINING = ("verifier_lm_head.weight", "verifier_norm.weight")

Config = TypeVar("Config", HeadConfig, DFlashConfig)


@dataclass(frozen=True)
class HeadCheckpoint(Generic[Config]):
    config: Config
    tensors: dict[str, Weight]

    @property
    def untyped(self) -> Checkpoint:
        return Checkpoint(head_json(self.config), self.tensors)

    def build(self) -> Model:
        return build_model(head_json(self.config), self.tensors, "The head")

    def with_config(self, **changes: Any) -> "HeadCheckpoint[Config]":
        return HeadCheckpoint(replace(self.config, **changes), self.tensors)

    def without(self, name: str) -> "HeadCheckpoint[Config]":
        return HeadCheckpoint(self.config, {key: weight for key, weight in self.tensors.items() if key != name})


def eagle3_checkpoint(config: HeadConfig, stored: Mapping[str, Weight]) -> HeadCheckpoint[HeadConfig]:
    """Some trainers leave flags out of the config, and then the tensors show them."""
    tensors = _renamed(stored, r"^(model\.)?layers\.0\.", "midlayer.")
    tensors = _with_target_ids(config, _renamed(tensors, r"^model\.", ""))
    config = replace(
        config,
        qk_norm="midlayer.self_attn.q_norm.weight" in tensors,
        norm_before_fc=config.norm_before_fc or "input_norm.weight" in tensors,
        fc_norm=config.fc_norm or "fc_norm.0.weight" in tensors,
    )
    if not config.final_norm:  # its trainer saves this weight although the flag bypasses it
        tensors.pop("norm.weight", None)
    return HeadCheckpoint(config, tensors)


def dflash_checkpoint(config: DFlashConfig, stored: Mapping[str, Weight]) -> HeadCheckpoint[DFlashConfig]:
    own = {name: weight for name, weight in stored.items() if name not in _FOR_TRAINING}
    return HeadCheckpoint(config, _with_target_ids(config.layer, _renamed(own, r"^model\.", "")))


def standard_tensors(kind: str, folder: Path, stored: Mapping[str, Weight]) -> dict[str, Weight]:
    raw = read_json(folder / "config.json")
    if kind == "eagle3":
        return eagle3_checkpoint(parse_head_config(raw), stored).tensors
    return dflash_checkpoint(parse_dflash_config(raw), stored).tensors


def _renamed(tensors: Mapping[str, Weight], pattern: str, replacement: str) -> dict[str, Weight]:
    renamed = (replace(weight, name=re.sub(pattern, replacement, name)) for name, weight in tensors.items())
    return {weight.name: weight for weight in renamed}


def _with_target_ids(config: HeadConfig, tensors: dict[str, Weight]) -> dict[str, Weight]:
    """`d2t` has the distance from each draft id to the target's, and `t2d` a flag for each of the target's."""
    d2t = tensors.pop("d2t", None)
    t2d = tensors.pop("t2d", None)
    size = config.draft_vocab_size
    if not (d2t or t2d) and size != config.vocab_size:
        raise ModelError(f"The head drafts {size} of {config.vocab_size} tokens but has no d2t to say which.")
    members = np.flatnonzero(t2d.array()) if t2d else np.arange(size)
    ids = d2t.array().astype(np.int64).ravel() + np.arange(d2t.size) if d2t else members
    if len(ids) != size or ids.min() < 0 or ids.max() >= config.vocab_size:
        raise ModelError(f"The head's d2t does not map {size} draft ids into a vocabulary of {config.vocab_size}.")
    if t2d and not np.array_equal(np.sort(ids), members):
        raise ModelError("The head's d2t and t2d disagree about its vocabulary. Download it again.")
    return tensors | {TARGET_IDS: Weight.of(TARGET_IDS, ids.astype(np.int64))}
