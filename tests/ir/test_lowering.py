"""The graphs that ovspec writes, on plain OpenVINO: against NumPy, and with weights on every kind of grid."""

import numpy as np
import openvino as ov
import pytest
from openvino._offline_transformations import paged_attention_transformation

import families
import support
from ovspec.architectures.registry import build_decoder
from ovspec.graph.reference import Reference, Rows
from ovspec.graph.weights import SUPER_GROUP, Grid, Quantised, Weight
from ovspec.ir.storage import read_tensor
from ovspec.ir.writing import write_ir
from ovspec.loaders.checkpoint import open_checkpoint
from ovspec.transforms import graph
from ovspec.utils.core import core
from ovspec.utils.logit_error import logit_error

TEXT = np.random.default_rng(0).integers(3, support.VOCAB - 1, 90).tolist()
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
GRIDS = [
    Grid(8, 256, None),
    Grid(8, 32, 128),
    Grid(4, 32, 8),
    Grid(4, 256, None),
    Grid(4, 64, 3),
    Grid(5, 32, 16),
    Grid(5, 128, None),
    Grid(6, 256, None),
    Grid(5, 32, has_offsets=True),
    Grid(4, 32, has_offsets=True, scale_format="i8"),
    Grid(6, 16, 32, scale_format="i8"),
    Grid(4, 32, table=TABLE, scale_format="i8"),
    Grid(4, 32, table=TABLE, scale_format="e8m0"),
]


def logits_in_two_passes(file):
    request = core().compile_model(file, "CPU", EXACT).create_infer_request()
    rows = []
    for start, stop in ((0, 60), (60, len(TEXT))):
        inputs = {"input_ids": [TEXT[start:stop]], "attention_mask": [[1] * stop], "position_ids": [range(start, stop)]}
        inputs = {name: np.array(values, np.int64) for name, values in inputs.items()}
        rows.append(request.infer(inputs | {"beam_idx": np.zeros(1, np.int32)})["logits"][0])
    return np.concatenate(rows)


@pytest.mark.parametrize("variant", families.BUILT)
def test_a_graph_gives_the_ops_logits_and_keeps_its_windows_when_paged(variant, tmp_path):
    checkpoint = families.built(families.write_variant(tmp_path, variant))
    model = build_decoder(checkpoint.config, checkpoint.tensors)
    (wanted,) = Reference(model).run(Rows.of_texts([TEXT]), [model.logits])
    write_ir(model, checkpoint.tensors, tmp_path / "model.xml", lambda _: None)
    assert logit_error(logits_in_two_passes(tmp_path / "model.xml"), wanted) < 1e-3

    layers = [op for op in model.ops if hasattr(op, "window")]
    if not any(layer.softcap for layer in layers):  # GenAI pages it with this pass alone
        paged = core().read_model(tmp_path / "model.xml")
        paged_attention_transformation(paged)
        assert not paged.get_sinks()
        windows = [node.input_value(10) for node in graph.nodes_of(paged, "PagedAttentionExtension")]
        assert [graph.read_weight(window).item() for window in windows] == [layer.window or 0 for layer in layers]


def random_rows(grid, rows, inputs, random):
    by_group, by_super = (rows, inputs // grid.group_size), (rows, inputs // SUPER_GROUP)
    spread = 1 / (128 if grid.table else 2**grid.bits) / inputs**0.5
    arrays = {"scales": random.normal(0, 3 * spread, by_group).astype(np.float16)}
    if grid.scale_format == "e8m0":
        arrays = {"scales": random.integers(117, 120, by_group, np.uint8)}
    if grid.scale_format == "i8":
        arrays = {"scales": random.integers(0, 20, by_group, np.int8)}  # some are zero
        arrays["super_scales"] = random.normal(0, spread / 4, by_super).astype(np.float16)
    if grid.has_offsets:
        arrays["offsets"] = arrays["scales"][::-1].copy()
    if grid.has_offsets and grid.scale_format == "i8":
        arrays["super_offsets"] = arrays["super_scales"] * 4
    if grid.zero_point is None:
        arrays["zero_points"] = random.integers(0, 2**grid.bits, by_group, np.uint8)
    return Quantised(grid, random.integers(0, 2**grid.bits, (rows, inputs), np.uint8), **arrays)


@pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: f"{grid.bits} {grid.group_size} {grid.scale_format}")
def test_a_grid_keeps_its_values_in_the_graph_and_reads_back_unchanged(grid, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": support.VOCAB + 1}
    checkpoint, random = open_checkpoint(support.write_model(tmp_path, **sizes)), np.random.default_rng(0)
    tensors = {
        name: Weight.of(name, random_rows(grid, *weight.shape, random)) if len(weight.shape) == 2 else weight
        for name, weight in checkpoint.tensors.items()
    }
    model = build_decoder(checkpoint.config, tensors)
    stored = write_ir(model, tensors, tmp_path / "model.xml", lambda _: None)
    (wanted,) = Reference(model).run(Rows.of_texts([TEXT]), [model.logits])
    assert logit_error(logits_in_two_passes(tmp_path / "model.xml"), wanted) < 5e-3

    name = "lm_head.weight"
    found = read_tensor(name, tmp_path / "model.bin", stored[name]).quantised(slice(3, None))
    given = tensors[name].quantised(slice(3, None))
    np.testing.assert_equal(found.floats(), given.floats())
    np.testing.assert_equal(found.arrays | {"codes": 0}, given.arrays | {"codes": 0})  # a flat group's do not matter


def test_the_cpu_plugin_fuses_its_norms_ropes_and_attention(tmp_path):
    families.write_variant(tmp_path, "qwen3")
    checkpoint = open_checkpoint(tmp_path)
    write_ir(
        build_decoder(checkpoint.config, checkpoint.tensors), checkpoint.tensors, tmp_path / "m.xml", lambda _: None
    )
    compiled = ov.Core().compile_model(tmp_path / "m.xml", "CPU")
    kinds = [node.get_rt_info()["layerType"].astype(str) for node in compiled.get_runtime_model().get_ops()]
    assert [kinds.count(kind) for kind in ("RMS", "RoPE", "ScaledDotProductAttention")] == [9, 4, 2]
