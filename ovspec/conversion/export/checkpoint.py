"""Eagle3 checkpoints: every trainer's layout in, the standard layout out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from ovspec.architectures.eagle3 import HeadConfig
from ovspec.conversion.export.head import Eagle3Head
from ovspec.errors import ModelError
from ovspec.loaders.heads.eagle3_config import parse_head_config, to_json
from ovspec.utils.files import read_json, replacing, write_json

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class Checkpoint:
    head: Eagle3Head
    target_ids: Tensor  # the target's id for each draft id
    embedding: Tensor | None = None  # only where the checkpoint stores one

    def with_config(self, **changes: Any) -> "Checkpoint":
        head = Eagle3Head(replace(self.head.config, **changes))
        head.load_state_dict(self.head.state_dict(), assign=True)
        return replace(self, head=head.eval())


def read_checkpoint(folder: Path) -> Checkpoint:
    config = parse_head_config(read_json(folder / "config.json"))
    return build_checkpoint(config, read_tensors(folder))


def read_tensors(folder: Path) -> dict[str, Tensor]:
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not files:
        raise ModelError(f"{folder} has no model.safetensors or pytorch_model.bin. Is it a head's checkpoint?")
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            is_pickle = file.suffix == ".bin"
            tensors |= torch.load(file, map_location="cpu", weights_only=True) if is_pickle else load_file(file)
        except Exception:  # each format fails in many ways of its own
            raise ModelError(f"{file} is cut short, damaged or holds more than weights. Download it again.") from None
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise ModelError(f"The head's entry {name} is not a tensor. Save the weights alone, as a state dict.")
    return tensors


def build_checkpoint(config: HeadConfig, stored: Mapping[str, Tensor]) -> Checkpoint:
    """Use every stored tensor, or refuse it by name."""
    tensors = {re.sub(r"^(model\.)?(layers\.0\.)?", _standard_prefix, name): value for name, value in stored.items()}
    config = replace(
        config,
        qk_norm="midlayer.self_attn.q_norm.weight" in tensors,
        norm_before_fc=config.norm_before_fc or "input_norm.weight" in tensors,
        fc_norm=config.fc_norm or "fc_norm.0.weight" in tensors,
    )
    target_ids = draft_vocabulary(config, tensors.pop("d2t", None), tensors.pop("t2d", None))
    head = Eagle3Head(config)
    shapes = {name: tuple(value.shape) for name, value in head.state_dict().items()}
    if "embed_tokens.weight" in tensors:
        shapes["embed_tokens.weight"] = (config.vocab_size, config.hidden_size)
    if not config.final_norm:  # its trainer saves this weight although the flag bypasses it
        tensors.pop("norm.weight", None)
    check_tensors(tensors, shapes, "Eagle3 head with one layer")
    embedding = tensors.pop("embed_tokens.weight", None)
    head.load_state_dict(tensors)
    return Checkpoint(head.eval(), target_ids, embedding)


def _standard_prefix(match: re.Match[str]) -> str:
    return "midlayer." if match[2] else ""


def check_tensors(tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], wanted: str) -> None:
    if unknown := sorted(tensors.keys() - shapes.keys()):
        raise ModelError(
            f"The head has tensors that ovspec does not know how to use: {', '.join(unknown[:6])}. "
            f"Use an unquantised {wanted}."
        )
    if missing := sorted(shapes.keys() - tensors.keys()):
        raise ModelError(f"The head lacks the tensors {', '.join(missing[:6])}. Is it a complete checkpoint?")
    for name, value in tensors.items():
        if value.dtype not in _FLOATS:
            raise ModelError(f"The head's {name} is quantised ({value.dtype}). Use the unquantised checkpoint.")
        if tuple(value.shape) != shapes[name]:
            raise ModelError(
                f"The head's {name} has the shape {tuple(value.shape)}, but its config.json implies {shapes[name]}. "
                "Use the config that belongs to these weights."
            )
        if not value.isfinite().all():
            raise ModelError(f"The head's {name} holds NaN or infinity. Download or train it again.")


def draft_vocabulary(config: HeadConfig, d2t: Tensor | None, t2d: Tensor | None) -> Tensor:
    """The target's id for each draft id."""
    size = config.draft_vocab_size
    if d2t is None and t2d is None and size != config.vocab_size:
        raise ModelError(f"The head drafts {size} of {config.vocab_size} tokens but has no d2t to say which.")
    members = torch.arange(size) if t2d is None else t2d.nonzero().flatten()
    ids = members if d2t is None else d2t.long().flatten() + torch.arange(d2t.numel())
    if len(ids) != size or ids.min() < 0 or ids.max() >= config.vocab_size:
        raise ModelError(f"The head's d2t does not map {size} draft ids into a vocabulary of {config.vocab_size}.")
    if t2d is not None and not torch.equal(ids.sort().values, members):
        raise ModelError("The head's d2t and t2d disagree about its vocabulary. Download it again.")
    return ids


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
