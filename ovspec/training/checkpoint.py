"""A head that is being trained, and the standard layout that it is saved in."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ovspec.architectures.eagle3 import HeadConfig
from ovspec.architectures.registry import TARGET_IDS
from ovspec.errors import ModelError
from ovspec.loaders.heads.checkpoints import EMBEDDING, HeadCheckpoint
from ovspec.loaders.heads.eagle3_config import to_json
from ovspec.training.head import Eagle3Head
from ovspec.utils.files import replacing, write_json


@dataclass
class Checkpoint:
    head: Eagle3Head
    target_ids: Tensor  # the target's id for each draft id
    embedding: Tensor | None = None  # only where the checkpoint stores one

    @classmethod
    def load(cls, stored: HeadCheckpoint[HeadConfig]) -> "Checkpoint":
        weights = {name: weight for name, weight in stored.tensors.items() if name != TARGET_IDS}
        tensors = {name: torch.tensor(weight.floats()) for name, weight in weights.items()}
        if damaged := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
            raise ModelError(f"The head's {damaged[0]} holds NaN or infinity. Download or train it again.")
        embedding = tensors.pop(EMBEDDING, None)
        head = Eagle3Head(stored.config)
        head.load_state_dict(tensors)
        return cls(head.eval(), torch.tensor(stored.tensors[TARGET_IDS].array()), embedding)


def write_checkpoint(checkpoint: Checkpoint, folder: Path, provenance: Mapping[str, Any]) -> None:
    config, target_ids = checkpoint.head.config, checkpoint.target_ids.cpu()
    layout = to_json(config)
    prefix = "layers.0." if "speculators_model_type" in layout else "midlayer."
    weights = {name.replace("midlayer.", prefix): value for name, value in checkpoint.head.state_dict().items()}
    if checkpoint.embedding is not None:
        weights["embed_tokens.weight"] = checkpoint.embedding
    tensors = {name: value.detach().cpu().half().contiguous() for name, value in weights.items()}
    tensors["d2t"] = target_ids - torch.arange(len(target_ids))
    tensors["t2d"] = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, target_ids, True)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "model.safetensors") as scratch:
        scratch.write_bytes(save(tensors, metadata={"format": "pt"}))
    write_json(folder / "config.json", layout | {"ovspec": dict(provenance)})
