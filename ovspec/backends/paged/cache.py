"""The tensors behind a paged cache: host memory for the CPU, remote tensors for a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov

from ovspec.backends.call import Call
from ovspec.backends.devices import Device
from ovspec.utils.core import core
from ovspec.utils.memory import available_memory

KV_TABLES = ("key_cache.", "value_cache.")
STATE_TABLES = ("conv_state_table.", "gated_delta_state_table.")

_Place = tuple[int, int]  # a block, and a row in it


class Tables:
    """The inputs whose names have these prefixes. Each is a table of blocks, or of states."""

    def __init__(self, call: Call, device: Device, prefixes: tuple[str, ...]) -> None:
        self._call = call
        self._device = device
        # Types and layouts differ by device and precision, so they are read from the compiled model.
        self._layouts = {
            name: (port.get_element_type(), [axis.get_length() for axis in list(port.get_partial_shape())[1:]])
            for name, port in call.inputs.items()
            if name.startswith(prefixes)
        }
        self._tensors: dict[str, Any] = {}
        self._arrays: dict[str, np.ndarray] = {}  # of those in host memory
        self.block_bytes = sum(element.bitwidth * math.prod(shape) // 8 for element, shape in self._layouts.values())

    @property
    def block_size(self) -> int:
        # Keys can be transposed, or carry their scales along this axis. Values do neither.
        return self._layouts["value_cache.0"][1][1]

    def free_bytes(self) -> int:
        memory = available_memory()
        if self._device.kind == "GPU":
            memory = min(memory, int(core().get_property(self._device.name, "GPU_DEVICE_TOTAL_MEM_SIZE")))
        return memory

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copy from each pair's first slot to its second, in order."""
        places = [(divmod(source, self.block_size), divmod(target, self.block_size)) for source, target in moves]
        if self._device.kind == "GPU":
            self._move_through_host(places)
            return
        for array in self._arrays.values():  # [block, head, row, dimension]
            for (source_block, source_row), (target_block, target_row) in places:
                array[target_block, :, target_row] = array[source_block, :, source_row]

    def _move_through_host(self, places: Sequence[tuple[_Place, _Place]]) -> None:
        """Whole blocks travel, since a row of keys is scattered over its block, and a tree spans only a few."""
        targets = {block for _, (block, _) in places}
        touched = targets | {block for (block, _), _ in places}
        for name, (element, shape) in self._layouts.items():
            remote = self._tensors[name]
            copies = {block: ov.Tensor(element, [1, *shape]) for block in touched}
            for block, copy in copies.items():
                _blocks(remote, block, block + 1).copy_to(copy)
            # The GPU's keys are [head, dimension, row], and its values [head, row, dimension].
            row_axis = 2 if name.startswith("key") and shape[2] == self.block_size else 1
            rows = {block: np.moveaxis(copy.data[0], row_axis, 0) for block, copy in copies.items()}
            for (source_block, source_row), (target_block, target_row) in places:
                rows[target_block][target_row] = rows[source_block][source_row]
            for block in targets:
                _blocks(remote, block, block + 1).copy_from(copies[block])

    def grow(self, blocks: int) -> None:
        """One layer at a time, so that the old and the new cache never both exist in full."""
        blocks += 1  # padding is written to the block after the pool's
        for name, (element, shape) in self._layouts.items():
            old = self._tensors.get(name)
            if old is not None and old.get_shape()[0] >= blocks:
                self._bind(name, old)  # Ctrl-C may have come halfway through binding another
                continue
            self._bind(name, self._larger(old, element, [blocks, *shape]))

    def _larger(self, old: Any, element: ov.Type, shape: list[int]) -> Any:
        """Its new blocks are zeros: a first state must be, and a mask cannot hide a stray NaN."""
        kept = 0 if old is None else old.get_shape()[0]
        if self._device.kind != "GPU":
            new = ov.Tensor(element, shape)
            new.data[kept:] = 0
            if old is not None:
                new.data[:kept] = old.data
            return new
        remote = core().get_default_context(self._device.name).create_tensor(element, ov.Shape(shape), {})
        _blocks(remote, kept, shape[0]).copy_from(_zeros(element, [shape[0] - kept, *shape[1:]]))
        if old is not None:
            _blocks(remote, 0, kept).copy_from(old)
        return remote

    def _bind(self, name: str, tensor: Any) -> None:
        self._call.request.set_tensor(name, tensor)
        self._tensors[name] = tensor
        if self._device.kind != "GPU":
            self._arrays[name] = tensor.data


def _blocks(table: ov.RemoteTensor, start: int, stop: int) -> ov.RemoteTensor:
    """A view of a table on the device."""
    shape = list(table.get_shape())[1:]
    return ov.RemoteTensor(table, ov.Coordinate([start] + [0] * len(shape)), ov.Coordinate([stop, *shape]))


def _zeros(element: ov.Type, shape: list[int]) -> ov.Tensor:
    tensor = ov.Tensor(element, shape)
    tensor.data[...] = 0
    return tensor
