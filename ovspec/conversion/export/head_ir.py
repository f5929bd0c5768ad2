"""Traces the head into a stateful OpenVINO model, with the interface of optimum-intel's Eagle3 export.

The one difference is `inputs_embeds` in place of `input_ids`: the embedding comes from the target at load.
"""

from pathlib import Path

import openvino as ov
import torch
from torch import Tensor, nn

from ovspec.conversion.export.checkpoint import Checkpoint
from ovspec.conversion.export.tracing import Input, add_draft_vocabulary, save_head, trace_stateful
from ovspec.loaders.heads.eagle3_config import to_json
from ovspec.transforms import graph
from ovspec.transforms.fp16_scaling import FP16_MAX
from ovspec.transforms.share_embedding import EMBEDS
from ovspec.utils.files import write_json


class _Traced(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.head = checkpoint.head
        table = checkpoint.embedding
        self.embed_tokens = nn.Identity() if table is None else nn.Embedding.from_pretrained(table.float())

    def forward(
        self, tokens: Tensor, attention_mask: Tensor, positions: Tensor, features: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        # By cache row, not by position: rejected rows stay in the cache, and the NPU pads it.
        columns = torch.arange(attention_mask.shape[1])
        rows = torch.arange(positions.shape[1]) + (attention_mask.shape[1] - positions.shape[1])
        visible = (columns[None, :] <= rows[:, None])[None, None] & (attention_mask[:, None, None, :] > 0)
        if window := self.head.config.window:  # by position, so that those rows do not use it up
            key_positions = attention_mask.cumsum(-1)[:, None, None, :] - 1
            visible = visible & (positions[:, None, :, None] - key_positions < window)
        mask = torch.where(visible, 0.0, -FP16_MAX)
        output = self.head(self.embed_tokens(tokens), self.head.project(features), positions, mask, (key, value))
        return self.head.lm_head(output.normed), *output.cache


def head_graph(checkpoint: Checkpoint) -> ov.Model:
    config = checkpoint.head.config
    rows = 2
    inputs: dict[str, Input] = {
        **({EMBEDS: (rows, config.hidden_size)} if checkpoint.embedding is None else {"input_ids": (rows, None)}),
        "attention_mask": (rows, None),
        "position_ids": (rows, None),
        graph.HIDDEN_IN: (rows, config.tap_count * config.target_hidden_size),
    }
    model = trace_stateful(_Traced(checkpoint), inputs, ["logits"], config, layers=1)
    add_draft_vocabulary(model, checkpoint.target_ids)
    return model


def export_head(checkpoint: Checkpoint, output: Path, weight_format: str) -> None:
    """`checkpoint.embedding` goes into the graph if there is one."""
    save_head(head_graph(checkpoint), output, weight_format)
    write_json(output / "config.json", to_json(checkpoint.head.config))
