"""Traces DFlash into a stateful OpenVINO model. Its inputs are those of optimum-intel 2.2's export."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ovspec.conversion.export.dflash import DFlashCheckpoint
from ovspec.conversion.export.fit import Sample
from ovspec.conversion.export.tracing import Input, add_draft_vocabulary, save_head, trace_stateful
from ovspec.transforms import graph
from ovspec.transforms.fp16_scaling import FP16_MAX, fitting_scale
from ovspec.transforms.share_embedding import EMBEDS

_EXAMPLE_CONTEXT = 3
_EXAMPLE_BLOCK = 4


class _Traced(nn.Module):
    def __init__(self, checkpoint: DFlashCheckpoint) -> None:
        super().__init__()
        self.model = checkpoint.model
        table = checkpoint.embedding
        self.embed_tokens = nn.Identity() if table is None else nn.Embedding.from_pretrained(table.float())
        self.lm_head = None if checkpoint.lm_head is None else nn.Parameter(checkpoint.lm_head.float())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        states, *caches = self.model(self.embed_tokens(inputs[0]), *inputs[1:])
        logits = [] if self.lm_head is None else [functional.linear(states, self.lm_head)]
        return states, *logits, *caches


def export_dflash(checkpoint: DFlashCheckpoint, output: Path, weight_format: str) -> None:
    """Its embedding and its LM head go into the graph if it has them. Otherwise they are the target's, at load."""
    config = checkpoint.model.config
    width = config.layer.hidden_size
    rows = _EXAMPLE_CONTEXT + _EXAMPLE_BLOCK
    inputs: dict[str, Input] = {
        **(
            {EMBEDS: (_EXAMPLE_BLOCK, width)} if checkpoint.embedding is None else {"input_ids": (_EXAMPLE_BLOCK, None)}
        ),
        "attention_mask": (rows, None),
        "position_ids": (rows, None),
        graph.HIDDEN_IN: (_EXAMPLE_CONTEXT, len(checkpoint.taps) * width),
    }
    outputs = [graph.HIDDEN_OUT] if checkpoint.lm_head is None else [graph.HIDDEN_OUT, "logits"]
    model = trace_stateful(_Traced(checkpoint), inputs, outputs, config.layer, len(config.attention))
    if checkpoint.lm_head is not None:
        add_draft_vocabulary(model, checkpoint.target_ids)
    save_head(model, output, weight_format)


@torch.no_grad()
def fit_to_fp16(checkpoint: DFlashCheckpoint, samples: Sequence[Sample], targets_embedding: np.ndarray) -> None:
    """From the largest values on the target's own text. GPUs keep a norm's sum of squares in f32."""
    model = checkpoint.model
    context_peaks: list[float] = []
    stream_peaks: list[float] = []

    def watch(module: nn.Module, peaks: list[float]) -> torch.utils.hooks.RemovableHandle:
        return module.register_forward_pre_hook(lambda _, inputs: peaks.append(inputs[0].abs().max().item()))

    on_stream = [module for name, module in model.layers.named_modules() if name.endswith(("layernorm", "down_proj"))]
    hooks = [
        watch(model.hidden_norm, context_peaks),
        *(watch(module, stream_peaks) for module in [*on_stream, model.norm]),
    ]
    table = torch.from_numpy(targets_embedding) if checkpoint.embedding is None else checkpoint.embedding
    masks = table[model.config.mask_token_id].float().expand(model.config.block_size - 1, -1)
    for sample in samples:
        anchor = len(sample.features) - 1
        embeds = torch.cat([torch.from_numpy(sample.embeds[anchor:]), masks])
        positions = torch.arange(anchor + len(embeds))[None]
        model(embeds[None], torch.ones_like(positions), positions, torch.from_numpy(sample.features[None, :anchor]))
    for hook in hooks:
        hook.remove()
    model.scale_down(fitting_scale(max(context_peaks), FP16_MAX), fitting_scale(max(stream_peaks), FP16_MAX))
