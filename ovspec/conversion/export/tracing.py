"""What exporting a head of any kind takes: tracing it into a stateful model, and compressing and saving that."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import openvino as ov
import torch
from openvino import opset13 as ops
from torch import Tensor, nn

from ovspec.architectures.eagle3 import HeadConfig
from ovspec.bundles.layout import GRAPH
from ovspec.conversion.export.compression import Compression, compress
from ovspec.transforms import graph
from ovspec.transforms.move_fc import find_fc
from ovspec.utils.quiet import quietly

_EXAMPLE_BATCH = 2
_EXAMPLE_PAST = 2

Input = tuple[int, int | None]  # its rows in the example, and its width, or None for token ids


def trace_stateful(
    module: nn.Module, inputs: Mapping[str, Input], outputs: Sequence[str], config: HeadConfig, layers: int
) -> ov.Model:
    """`module` takes each layer's cached keys and values after `inputs`, and returns the new ones after `outputs`."""
    from optimum.exporters.openvino.stateful import fuse_cache_reorder, make_stateful

    caches = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    cache_inputs = [f"past_key_values.{name}" for name in caches]
    cache_outputs = [f"present.{name}" for name in caches]
    shapes, example = [], []
    for name, (rows, width) in inputs.items():
        rows += _EXAMPLE_PAST if name == "attention_mask" else 0
        shapes.append([-1, -1, width] if width else [-1, -1])
        example.append(torch.ones(_EXAMPLE_BATCH, rows, width) if width else torch.ones(_EXAMPLE_BATCH, rows).long())
    for _ in caches:
        shapes.append([-1, config.kv_heads, -1, config.head_dim])
        example.append(torch.ones(_EXAMPLE_BATCH, config.kv_heads, _EXAMPLE_PAST, config.head_dim))
    with torch.no_grad(), quietly():
        model = ov.convert_model(module.eval(), example_input=tuple(example), input=list(map(ov.PartialShape, shapes)))
    names = [*inputs, *cache_inputs, *outputs, *cache_outputs]
    for port, name in zip([*model.inputs, *model.outputs], names, strict=True):
        port.get_tensor().set_names({name})
        port.get_node().set_friendly_name(name)
    others = [port for port in model.inputs if port.get_any_name() not in cache_inputs]
    fuse_cache_reorder(model, others, cache_inputs, 0)
    make_stateful(model, others, cache_inputs, cache_outputs, 0)
    return model


def add_draft_vocabulary(model: ov.Model, target_ids: Tensor) -> None:
    offsets = target_ids.numpy() - np.arange(len(target_ids))
    graph.add_output(model, ops.constant(offsets).output(0), "d2t")


def save_head(model: ov.Model, output: Path, weight_format: str) -> None:
    """`fc` stays in floats: its inputs have outliers."""
    if weight_format != "fp32":
        with quietly():
            model = compress(model, Compression("int8", sym=True), skipped=[find_fc(model).get_friendly_name()])
    output.mkdir(exist_ok=True)
    ov.save_model(model, output / GRAPH, compress_to_fp16=weight_format != "fp32")
