"""AWQ, GPTQ, compressed-tensors, FP8 and MLX checkpoints."""

import numpy as np
import pytest

import quantised_files as makers
import support
from ovspec import ModelError
from ovspec.architectures.registry import build_decoder
from ovspec.loaders.checkpoint import decoder_config, open_checkpoint
from quantised_files import write_quantised

DOWN = "model.layers.1.mlp.down_proj"
# Each with the bits that it runs in, or None if no grid holds it.
MAKERS = {
    "awq": (makers.awq(), 4),
    "gptq": (makers.gptq(), 4),
    "gptq, asymmetric": (makers.gptq(sym=False), 4),
    "gptq v2": (makers.gptq(sym=False, checkpoint_format="gptq_v2"), 4),
    "gptq, act-order": (makers.gptq(desc_act=True), None),
    "gptq, 2 bits": (makers.gptq(bits=2), 4),
    "gptq, 3 bits": (makers.gptq(bits=3, sym=False), 4),
    "gptq, 8 bits by row": (makers.gptq(bits=8, group_size=-1), 8),
    "w4a16": (makers.packed_integers(), 4),
    "w4a16, asymmetric": (makers.packed_integers(symmetric=False), 4),
    "w4a16, act-order": (makers.packed_integers(actorder="group"), None),
    "w8a8": (makers.w8a8(), 8),
    "fp8": (makers.fp8(), None),
    "fp8, ragged blocks": (makers.fp8([48, 48]), None),
    "fp8 by ModelOpt": (({"quant_method": "modelopt", "quant_algo": "FP8"}, makers.fp8()[1]), None),
    "mlx": (makers.mlx(), 4),
    "mlx, 8 bits": (makers.mlx(8), 8),
    "mlx, mixed": (makers.mlx(3, down_proj_bits=6), 6),
    "mlx, mxfp4": (makers.mlx_mxfp4(), 4),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return support.write_model(tmp_path_factory.mktemp("source"), num_hidden_layers=2)


@pytest.mark.parametrize("name", MAKERS)
def test_each_layout_gives_its_values_exactly(source, tmp_path, name):
    maker, bits = MAKERS[name]
    wanted = write_quantised(source, tmp_path / "model", maker)
    checkpoint = open_checkpoint(tmp_path / "model")
    build_decoder(checkpoint.config, checkpoint.tensors)
    for key, values in wanted.items():
        np.testing.assert_array_equal(checkpoint.tensors[key].floats(), values)
        np.testing.assert_array_equal(checkpoint.tensors[key].floats(slice(13, 45)), values[13:45])
    grid = checkpoint.tensors[f"{DOWN}.weight"].grid
    assert (grid and grid.bits) == bits and "quantization_config" not in checkpoint.config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes"),
        ({"load_in_4bit": True}, "with bitsandbytes"),
        ({"quant_method": "exl2"}, "with exl2"),
        (makers.awq()[0] | {"version": "gemv"}, "version='gemv'"),
        (makers.gptq()[0] | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (makers.gptq()[0] | {"group_size": "many"}, "bad quantisation settings"),
        (makers.w8a8()[0] | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (makers.w8a8()[0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (makers.w8a8()[0] | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (makers.mlx()[0] | {"mode": "nvfp4"}, "mode='nvfp4'"),
        ("awq", "bad quantisation settings"),
    ],
)
def test_what_cannot_be_read_is_refused_from_the_config(settings, message):
    with pytest.raises(ModelError, match=message):
        decoder_config({"model_type": "llama", "quantization_config": settings})


def changing(part, change):
    return lambda tensors: tensors.update({f"{DOWN}.{part}": change(tensors[f"{DOWN}.{part}"]).copy()})


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("awq", lambda tensors: tensors.pop(f"{DOWN}.qzeros"), f"lacks the tensor {DOWN}.qzeros"),
        ("awq", lambda tensors: tensors.pop(f"{DOWN}.qweight"), "not in the AWQ layout"),
        ("awq", changing("qweight", np.transpose), "qweight is int32 of the shape"),
        ("gptq", changing("g_idx", lambda groups: groups + 1), "g_idx is int32"),
        ("gptq", changing("scales", lambda scales: scales * np.nan), f"scales of {DOWN}.weight are damaged"),
        ("gptq", changing("bias", lambda bias: bias + 1), f"does not know how to use: {DOWN}.bias"),
        ("fp8", lambda tensors: tensors.pop(f"{DOWN}.weight_scale"), "lacks its scales"),
        ("w4a16", changing("weight_scale", lambda scales: scales[:, :3]), "weight_scale is f16 of the shape"),
        ("mlx", changing("weight", lambda words: words[:, :8]), "scales is f16 of the shape"),
    ],
)
def test_tensors_that_do_not_fit_together_are_named(source, tmp_path, name, edit, message):
    write_quantised(source, tmp_path / "model", MAKERS[name][0], edit)
    with pytest.raises(ModelError, match=message):
        checkpoint = open_checkpoint(tmp_path / "model")
        build_decoder(checkpoint.config, checkpoint.tensors)
        checkpoint.tensors[f"{DOWN}.weight"].read()
