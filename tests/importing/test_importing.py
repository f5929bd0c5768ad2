"""Traced graphs as ops: the same ops as the architectures give, and the same logits as OpenVINO."""

import functools
from dataclasses import fields

import nncf
import numpy as np
import pytest
from openvino import opset13 as opset

import block_drafts
import families
import ovspec
import support
from ovspec.architectures.registry import build_decoder
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import ModelConfig
from ovspec.graph import ops
from ovspec.graph.reference import Reference, Rows
from ovspec.graph.weights import Borrowed, Weight
from ovspec.importing.exports import import_decoder, import_head, import_shared
from ovspec.importing.patterns import NotImportedError
from ovspec.loaders.checkpoint import open_checkpoint
from ovspec.transforms import graph
from ovspec.transforms.attach_head import complete_head
from ovspec.transforms.reading import read_graph
from ovspec.utils.core import core
from ovspec.utils.logit_error import logit_error

TEXT = np.random.default_rng(0).integers(3, support.VOCAB - 1, 20)
TIED = "linear, tied, odd sizes"
Mode = nncf.CompressWeightsMode


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    @functools.cache
    def export(variant):
        root = tmp_path_factory.mktemp("traced")
        families.write_variant(root / "source", variant)
        families.export_with_optimum(root / "source", root / "export", "text-generation-with-past")
        return root

    return export


def outline(model, number=lambda value: value):
    """Each op's kind, its inputs by their place in the list, and its settings."""
    places = {op.output: index for index, op in enumerate(model.ops)}

    def plain(value):
        if isinstance(value, ops.Rotation):
            return number([*value.frequencies, value.gain])
        if isinstance(value, float):
            return number(value)
        return value.shape if isinstance(value, Weight) else places.get(value, value)

    listed = [[type(op), *(plain(getattr(op, field.name)) for field in fields(op))] for op in model.ops]
    return listed, [places[value] for value in (*model.streams, model.normed, model.logits)]


def openvino_logits(model, **inputs):
    """With the weights decompressed first, since the CPU plugin is itself off where int4 rows have an odd length."""
    model = model.clone()
    for node in graph.nodes_of(model, "MatMul"):
        if graph.is_projection(node.output(0)):
            graph.rewire(node.input(1), lambda weight: opset.constant(graph.read_weight(weight)))
    rows = len(TEXT)
    usual = {"input_ids": TEXT, "attention_mask": np.ones(rows, np.int64), "position_ids": np.arange(rows)}
    batched = {name: values[None] for name, values in (usual | inputs).items()}
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    return core().compile_model(model, "CPU", exact)(batched | {"beam_idx": np.zeros(1, np.int32)})["logits"][0]


def logits_of(model):
    return Reference(model).run(Rows.of_texts([TEXT.tolist()]), [model.logits])[0]


@pytest.mark.parametrize("variant", [TIED, "yarn, biases", "qwen3", "phi3", "phi3, half rotated", "smollm3", "granite"])
def test_a_traced_decoder_has_its_architectures_ops(traced, variant):
    root = traced(variant)
    checkpoint = open_checkpoint(root / "source")
    built = build_decoder(checkpoint.config, checkpoint.tensors)
    imported = import_decoder(read_graph(root / "export"), ModelConfig(root / "export"))
    assert outline(imported) == outline(built, functools.partial(pytest.approx, rel=1e-5))
    assert logit_error(logits_of(imported), logits_of(built)) < 1e-4


def take_bounds_from_shapes(model):
    """As OpenVINO 2024 traces `x[..., : x.shape[-1] // 2]`."""
    for node in graph.nodes_of(model, "Slice"):
        if graph.kind(node.input_value(0)) == "Transpose" and node.get_output_partial_shape(0)[-1].is_static:
            size = opset.gather(opset.shape_of(node.input_value(0)), 3, 0)
            half = opset.reshape(opset.floor(opset.divide(size, np.int64(2))), [-1], False)
            is_first_half = graph.read_weight(node.input_value(1)).item() == 0
            node.input(2 if is_first_half else 1).replace_source_output(half.output(0))


def look_angles_up(model, rotation, stretch=1):
    """As transformers 4.44 does for Qwen2, in tables that an export then rounds."""
    angles = np.outer(np.arange(support.CONTEXT) ** stretch, np.tile(rotation.frequencies, 2))
    for kind, function in (("Cos", np.cos), ("Sin", np.sin)):
        table = opset.convert(opset.constant(function(angles).astype(np.float16)), "f32")
        rows = opset.gather(opset.slice(table, [0], [len(angles)], [1], [0]), model.input("position_ids"), 0)
        (node,) = graph.nodes_of(model, kind)
        node.output(0).replace(rows.output(0))


def test_an_older_exports_bounds_and_tables_are_read(traced):
    folder = traced("qwen3") / "export"
    wanted = import_decoder(read_graph(folder), ModelConfig(folder))
    rotation = wanted.ops_of(ops.Rope)[0].rotation
    model = read_graph(folder)
    take_bounds_from_shapes(model)
    look_angles_up(model, rotation)
    assert graph.nodes_of(model, "Floor") and not graph.nodes_of(model, "Cos")
    assert outline(import_decoder(model, ModelConfig(folder))) == outline(
        wanted, functools.partial(pytest.approx, rel=1e-3)
    )

    model = read_graph(folder)
    look_angles_up(model, rotation, stretch=1.01)
    with pytest.raises(NotImportedError, match="Gather"):
        import_decoder(model, ModelConfig(folder))


def calibration(model):
    rows = np.arange(len(TEXT))[None]
    sample = {"input_ids": TEXT[None], "attention_mask": rows * 0 + 1, "position_ids": rows, "beam_idx": np.int32([0])}
    return nncf.Dataset([sample])


@pytest.mark.parametrize(
    ("variant", "options", "bits"),
    [
        (TIED, {"mode": Mode.INT8_ASYM}, {8}),
        (TIED, {"mode": Mode.INT4_SYM, "group_size": -1}, {4, 8}),
        ("qwen3", {"mode": Mode.INT8_SYM}, {8}),
        ("qwen3", {"mode": Mode.INT4_ASYM, "group_size": 16, "awq": True}, {4, 8}),
        ("phi3", {"mode": Mode.INT4_ASYM, "group_size": 32, "awq": True, "all_layers": True}, {4}),
        ("qwen3", {"mode": Mode.NF4, "group_size": 16}, {None, 8}),
    ],
    ids=str,
)
def test_compressed_weights_keep_their_grid_and_openvinos_logits(traced, variant, options, bits):
    folder = traced(variant) / "export"
    model = read_graph(folder)
    model = nncf.compress_weights(model, **options, dataset=calibration(model) if "awq" in options else None)
    imported = import_decoder(model, ModelConfig(folder))
    linears = imported.ops_of(ops.Linear)
    assert {op.weight.grid and op.weight.grid.bits for op in linears} == bits
    assert any(op.input_scales for op in linears) == (variant == "phi3")  # elsewhere AWQ folds them into `up`
    assert (imported.embedding is imported.lm_head.weight) == (variant == TIED)
    assert logit_error(logits_of(imported), openvino_logits(model)) < 2e-3  # it rounds each weight to FP16
    down = linears[-2].weight
    np.testing.assert_array_equal(down.floats(slice(3, 6)), down.floats()[3:6])


def test_the_embedding_and_the_lm_head_come_from_a_graph_that_cannot_be_imported(traced):
    root = traced(TIED)
    model = read_graph(root / "export")
    graph.rewire(graph.nodes_of(model, "Swish")[1].input(0), opset.tanh)
    with pytest.raises(NotImportedError, match="has a Tanh in an unknown role"):
        import_decoder(model, ModelConfig(root / "export"))
    shared = import_shared(model)
    assert shared["embedding"] is shared["lm_head"]
    wanted = open_checkpoint(root / "source").tensors["model.embed_tokens.weight"]
    np.testing.assert_array_equal(shared["embedding"].floats(), wanted.floats())


def head_logits(bundle, block_rows):
    """From the imported head, and from its graph."""
    target, head = read_graph(bundle.target), read_graph(bundle.draft)
    imported = import_head(head, bundle)
    context_rows = len(TEXT) - block_rows
    features = np.random.default_rng(0).standard_normal((context_rows, imported.head.features.width), np.float32)
    rows = Rows.of_texts([TEXT.tolist()])
    rows.tokens = rows.tokens[-block_rows:]
    (found,) = Reference(imported, import_shared(target)).run(
        rows, [imported.logits], {imported.head.features: features}
    )
    target_ids = complete_head(target, head)
    np.testing.assert_array_equal(imported.head.target_ids, target_ids)
    return imported, logit_error(found, openvino_logits(head, input_ids=TEXT[-block_rows:], hidden_states=features))


@pytest.mark.parametrize(
    ("flags", "norms"),
    [
        ({"sliding_window": 9}, {"midlayer.self_attn.q_norm": 16, "midlayer.self_attn.k_norm": 16}),
        ({"norm_before_fc": True, "norm_before_residual": True}, {"input_norm": 192}),
        ({"fc_norm": True}, {"fc_norm.0": 64, "fc_norm.1": 64, "fc_norm.2": 64}),
    ],
    ids=str,
)
def test_an_eagle3_head_borrows_its_targets_embedding(zoo, tmp_path, flags, norms):
    tensors = support.head_tensors()
    tensors |= {f"{name}.weight": tensors["fc.weight"][0, :width] + 1 for name, width in norms.items()}
    head = support.write_head(tmp_path / "head", support.head_config(**flags), tensors)
    bundle = Bundle.open(ovspec.convert(zoo.target("llama", "int8"), tmp_path / "bundle", eagle3=head))
    imported, error = head_logits(bundle, block_rows=0)
    assert error < 5e-3 and imported.streams[0] == imported.head.hidden
    assert imported.embedding == Borrowed("embedding", (support.VOCAB, support.WIDTH))


def test_dflash_borrows_both_and_keeps_its_scales(zoo, tmp_path):
    tensors = block_drafts.dflash_tensors()
    for name in ("fc.weight", "layers.0.mlp.down_proj.weight"):  # so that it is scaled to fit FP16
        tensors[name] *= 5e4
    head = support.write_head(tmp_path / "head", block_drafts.zlab_config(), tensors)
    bundle = Bundle.open(ovspec.convert(zoo.target("llama", "int8"), tmp_path / "bundle", dflash=head))
    imported, error = head_logits(bundle, block_rows=block_drafts.BLOCK)
    assert error < 5e-3 and imported.lm_head.weight.role == "lm_head"
    assert len(imported.ops_of(ops.Scale)) == 2 + 2 * block_drafts.DRAFT_LAYERS
    assert not any(op.input_scales for op in imported.ops_of(ops.Linear))
