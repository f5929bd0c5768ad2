"""How a head behaves on its target's own text: its acceptance, its ranges, and whose embedding it expects."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ovspec.conversion.export.acceptance import Tally
from ovspec.conversion.export.checkpoint import Checkpoint
from ovspec.transforms.fp16_scaling import Fp16Scales

log = logging.getLogger("ovspec")

_DEEPEST = 7
_SAME_EMBEDDING = 0.9  # their mean cosine


@dataclass(frozen=True)
class Sample:
    """A prompt and its greedy answer. The arrays have a row for every token but the last."""

    tokens: list[int]
    answer_start: int
    features: np.ndarray
    embeds: np.ndarray  # the target's


def _inputs(checkpoint: Checkpoint, sample: Sample) -> tuple[Tensor, Tensor]:
    own = checkpoint.embedding
    embeds = torch.from_numpy(sample.embeds) if own is None else own[sample.tokens[:-1]].float()
    return embeds[None], torch.from_numpy(sample.features)[None]


@torch.no_grad()
def tokens_per_pass(checkpoint: Checkpoint, samples: Sequence[Sample], depth: int = 3) -> float:
    tally, head = Tally(depth), checkpoint.head
    for sample in samples:
        steps = head.unroll(*_inputs(checkpoint, sample), depth)
        drafts = [checkpoint.target_ids[head.lm_head(step.normed[0]).argmax(-1)].tolist() for step in steps]
        tally.walk(drafts, sample.tokens, sample.answer_start)
    return tally.result().tokens_per_pass


@torch.no_grad()
def fp16_scales(checkpoint: Checkpoint, samples: Sequence[Sample]) -> Fp16Scales:
    head, layer = checkpoint.head, checkpoint.head.midlayer
    values: list[float] = []
    lengths: list[float] = []

    def watch_output(_module: nn.Module, _inputs: tuple[Tensor], output: Tensor) -> None:
        values.append(output.abs().max().item())

    def watch_input(_module: nn.Module, inputs: tuple[Tensor]) -> None:
        lengths.append(inputs[0].norm(dim=-1).max().item())

    hooks = [module.register_forward_hook(watch_output) for module in (head.fc, layer.self_attn.o_proj, layer.mlp)]
    norms = (layer.hidden_norm, layer.post_attention_layernorm, head.norm)
    hooks += [module.register_forward_pre_hook(watch_input) for module in norms]
    for sample in samples:
        list(head.unroll(*_inputs(checkpoint, sample), _DEEPEST))
    for hook in hooks:
        hook.remove()
    feature_length = max(float(np.linalg.norm(sample.features, axis=-1).max()) for sample in samples)
    return Fp16Scales.for_peaks(feature_length, max(values), max(lengths))


def warn_unless_targets(embedding: Tensor, samples: Sequence[Sample]) -> None:
    """Of a head's stored embedding, over the samples' tokens."""
    own = torch.cat([embedding[sample.tokens[:-1]] for sample in samples])
    if similarity(own, np.concatenate([sample.embeds for sample in samples])) < _SAME_EMBEDDING:
        log.warning(
            "The head's stored embedding is not the target's; it may be random. The target's is used. "
            "If the head was trained with its own, add --head-embedding own."
        )


def similarity(stored: Tensor, targets: np.ndarray) -> float:
    """The mean cosine between their rows."""
    return torch.cosine_similarity(stored.float(), torch.from_numpy(targets)).mean().item()
