"""A GPU's paged cache, with host tensors in place of the device's. `workflows/check_gpu.py` runs the real ones."""

from types import SimpleNamespace

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

from ovspec.backends.devices import Device
from ovspec.backends.paged import cache

HEADS, HEAD_SIZE, BLOCK = 2, 3, 4
SHAPES = {"key_cache.0": [-1, HEADS, HEAD_SIZE, BLOCK], "value_cache.0": [-1, HEADS, BLOCK, HEAD_SIZE]}


def uninitialised(element, shape, properties):
    tensor = ov.Tensor(element, shape)
    tensor.data[...] = np.nan
    return tensor


@pytest.fixture
def gpu(monkeypatch):
    """The tables, and the tensors that they have bound."""
    context = SimpleNamespace(create_tensor=uninitialised)
    monkeypatch.setattr(ov.Core, "get_default_context", lambda self, name: context)
    monkeypatch.setattr(ov, "RemoteTensor", ov.Tensor)
    bound = {}
    inputs = {name: ops.parameter(shape, np.float16).output(0) for name, shape in SHAPES.items()}
    call = SimpleNamespace(inputs=inputs, request=SimpleNamespace(set_tensor=bound.__setitem__))
    return cache.Tables(call, Device("GPU"), cache.KV_TABLES), bound


def by_slot(bound):
    keys = bound["key_cache.0"].data.transpose(0, 3, 1, 2)
    values = bound["value_cache.0"].data.transpose(0, 2, 1, 3)
    return np.concatenate([keys, values], -1).reshape(-1, HEADS, 2 * HEAD_SIZE)


def fill(bound):
    numbers = np.random.default_rng(0)
    for tensor in bound.values():
        tensor.data[...] = numbers.standard_normal(tensor.data.shape)
    return by_slot(bound)


def test_growing_keeps_the_old_blocks_and_clears_the_new(gpu):
    tables, bound = gpu
    tables.grow(2)
    assert not by_slot(bound).any()
    before = fill(bound)
    tables.grow(5)
    after = by_slot(bound)
    assert len(after) > len(before)
    assert np.array_equal(after[: len(before)], before)
    assert not after[len(before) :].any()


def test_rows_move_in_order_within_and_between_blocks(gpu):
    tables, bound = gpu
    tables.grow(4)
    wanted = fill(bound)
    moves = [(3, 2), (13, 3), (15, 12), (4, 13)]
    for source, target in moves:
        wanted[target] = wanted[source]
    tables.move(moves)
    assert np.array_equal(by_slot(bound), wanted)
