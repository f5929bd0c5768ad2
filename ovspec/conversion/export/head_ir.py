"""Traces the head into a stateful OpenVINO model, with the interface of optimum-intel's Eagle3 export.

The one difference is `inputs_embeds` in place of `input_ids`: the embedding comes from the target at load.
"""

from pathlib import Path

import numpy as np
import openvino as ov
import torch
from openvino import opset13 as ops
from torch import Tensor, nn

from ovspec.bundles.layout import GRAPH
from ovspec.conversion.export.checkpoint import Checkpoint
from ovspec.conversion.export.compression import Compression, compress
from ovspec.conversion.export.quiet import quietly
from ovspec.transforms import graph
from ovspec.transforms.fp16_scaling import FP16_MAX
from ovspec.transforms.move_fc import find_fc
from ovspec.transforms.share_embedding import EMBEDS
from ovspec.utils.files import write_json

_CACHE = ("0.key", "0.value")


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
    from optimum.exporters.openvino.stateful import fuse_cache_reorder, make_stateful

    config = checkpoint.head.config
    feature_width = config.tap_count * config.target_hidden_size
    past = [-1, config.kv_heads, -1, config.head_dim]
    first = {EMBEDS: [-1, -1, config.hidden_size]} if checkpoint.embedding is None else {"input_ids": [-1, -1]}
    shapes = first | {"attention_mask": [-1, -1], "position_ids": [-1, -1], graph.HIDDEN_IN: [-1, -1, feature_width]}
    cache_inputs, cache_outputs = ([f"{prefix}.{name}" for name in _CACHE] for prefix in ("past_key_values", "present"))
    shapes |= dict.fromkeys(cache_inputs, past)
    example = [
        torch.ones([2 if size < 0 else size for size in shape], dtype=torch.int64 if len(shape) == 2 else torch.float32)
        for shape in shapes.values()
    ]
    example[1] = torch.ones(2, 4, dtype=torch.int64)
    with torch.no_grad():
        inputs = [ov.PartialShape(shape) for shape in shapes.values()]
        model = ov.convert_model(_Traced(checkpoint).eval(), example_input=tuple(example), input=inputs)
    for port, name in zip([*model.inputs, *model.outputs], [*shapes, "logits", *cache_outputs], strict=True):
        port.get_tensor().set_names({name})
        port.get_node().set_friendly_name(name)
    others = [port for port in model.inputs if port.get_any_name() not in cache_inputs]
    fuse_cache_reorder(model, others, cache_inputs, 0)
    make_stateful(model, others, cache_inputs, cache_outputs, 0)
    offsets = checkpoint.target_ids.numpy() - np.arange(config.draft_vocab_size)
    graph.add_output(model, ops.constant(offsets).output(0), "d2t")
    return model


def export_head(checkpoint: Checkpoint, output: Path, weight_format: str) -> None:
    """`checkpoint.embedding` goes into the graph if there is one. `fc` stays in floats: its inputs have outliers."""
    with quietly():
        model = head_graph(checkpoint)
        if weight_format != "fp32":
            model = compress(model, Compression("int8", sym=True), skipped=[find_fc(model).get_friendly_name()])
    output.mkdir(exist_ok=True)
    ov.save_model(model, output / GRAPH, compress_to_fp16=weight_format != "fp32")
    write_json(output / "config.json", checkpoint.head.config.to_json())
