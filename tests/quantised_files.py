"""Rewrites a tiny checkpoint in each maker's quantised layout, with random codes and scales."""

import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from ovspec.utils.files import read_json, write_json

GROUP = 32
_chance = np.random.default_rng(0)


def pack(codes, bits):
    """Along the last axis, into 32-bit words that fill from their lowest bit."""
    stream = (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(codes), -1)
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32)


def _random(shape, bits, group, symmetric, shuffled=False):
    """Codes, scales, zero points, each input's group, and the weights that those stand for."""
    groups = np.arange(shape[1], dtype=np.int32) // group
    groups = _chance.permutation(groups) if shuffled else groups
    codes = _chance.integers(0, 2**bits, shape)
    scales = (_chance.uniform(0.2, 0.4, (shape[0], groups.max() + 1)) / 2**bits).astype(np.float16)
    zeros = 2 ** (bits - 1) + (0 if symmetric else 1) * _chance.integers(-1, 2, scales.shape)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups].astype(np.float32)


def awq():
    def interleaved(codes):
        return pack(codes.T.reshape(codes.shape[1], -1, 4, 2).swapaxes(2, 3).reshape(codes.T.shape), 4)

    def module(shape):
        codes, scales, zeros, _, values = _random(shape, 4, GROUP, symmetric=False)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, values

    return {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}, module


def gptq(bits=4, sym=True, desc_act=False, checkpoint_format="gptq", group_size=GROUP):
    def module(shape):
        codes, scales, zeros, groups, values = _random(shape, bits, group_size % (shape[1] + 1), sym, desc_act)
        zeros = zeros - (checkpoint_format == "gptq")
        tensors = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T, bits), "scales": scales.T, "g_idx": groups}
        return tensors | {"bias": np.zeros(shape[0], np.float16)}, values

    settings = {"bits": bits, "sym": sym, "desc_act": desc_act, "group_size": group_size}
    return settings | {"quant_method": "gptq", "checkpoint_format": checkpoint_format}, module


def _compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def packed_integers(symmetric=True, actorder=None):
    def module(shape):
        codes, scales, zeros, groups, values = _random(shape, 4, GROUP, symmetric, bool(actorder))
        tensors = {"weight_packed": pack(codes, 4), "weight_scale": scales, "weight_shape": np.array(shape)}
        tensors |= {} if symmetric else {"weight_zero_point": pack(zeros.T, 4).T}
        return tensors | ({"weight_g_idx": groups} if actorder else {}), values

    weights = {"num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": symmetric, "actorder": actorder}
    return _compressed("pack-quantized", **weights), module


def w8a8():
    def module(shape):
        codes, scales, _, _, values = _random(shape, 8, shape[1], symmetric=True)
        return {"weight": (codes - 128).astype(np.int8), "weight_scale": scales, "input_scale": np.ones(1)}, values

    return _compressed("int-quantized", num_bits=8, strategy="channel"), module


def fp8(block=None):
    def module(shape):
        codes = _chance.normal(0, 50, shape).astype(ml_dtypes.float8_e4m3fn)
        if not block:
            return {"weight": codes, "weight_scale": np.array(0.002, np.float32)}, codes * np.float32(0.002)
        scales = _chance.uniform(0.001, 0.003, -(-np.array(shape) // block)).astype(np.float32)
        spread = np.kron(scales, np.ones(block, np.float32))[: shape[0], : shape[1]]
        return {"weight": codes, "weight_scale_inv": scales}, codes * spread

    return {"quant_method": "fp8", "weight_block_size": block}, module


def mlx(bits=4, down_proj_bits=None):
    def module(shape):
        is_mixed = down_proj_bits and shape[1] > shape[0] == 64
        own_bits, group = (down_proj_bits, 64) if is_mixed else (bits, GROUP)
        codes, scales, _, groups, _ = _random(shape, own_bits, group, symmetric=True)
        biases = _chance.uniform(-0.2, -0.1, scales.shape).astype(np.float16)
        values = codes.astype(np.float32) * scales[:, groups] + biases[:, groups]
        return {"weight": pack(codes, own_bits).view(np.uint32), "scales": scales, "biases": biases}, values

    own = {f"model.layers.{layer}.mlp.down_proj": {"bits": down_proj_bits, "group_size": None} for layer in range(6)}
    return {"bits": bits, "group_size": GROUP} | (own if down_proj_bits else {}), module


def mlx_mxfp4():
    def module(shape):
        codes = _chance.integers(0, 16, shape).astype(np.uint8)
        exponents = _chance.integers(120, 124, (shape[0], shape[1] // 32)).astype(np.uint8)
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * 2.0 ** (exponents.repeat(32, 1) - 127.0)
        return {"weight": pack(codes, 4).view(np.uint32), "scales": exponents}, values

    return {"bits": 4, "group_size": 32, "mode": "mxfp4"}, module


def write_quantised(source, folder, maker, edit=lambda tensors: None):
    """Returns every tensor of the model that the files stand for, in floats."""
    settings, module = maker
    shutil.copytree(source, folder)
    floats = load_file(source / "model.safetensors")
    stored = dict(floats)
    for name in [name for name in floats if name.endswith("proj.weight")]:
        tensors, values = module(stored.pop(name).shape)
        floats[name] = values.astype(np.float32)
        stored |= {name.removesuffix("weight") + part: array.copy() for part, array in tensors.items()}
    edit(stored)
    save_file(stored, folder / "model.safetensors")
    write_json(folder / "config.json", read_json(folder / "config.json") | {"quantization_config": settings})
    return floats
