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
        """On the CPU, whose tensors are [block, head, row, dimension]."""
        for source, target in moves:
            source_block, source_row = divmod(source, self.block_size)
            target_block, target_row = divmod(target, self.block_size)
            for array in self._arrays.values():
                array[target_block, :, target_row] = array[source_block, :, source_row]

    def grow(self, blocks: int) -> None:
        """One layer at a time, so that the old and the new cache never both exist in full."""
        blocks += 1  # padding is written to the block after the pool's
        for name, (element, shape) in self._layouts.items():
            old = self._tensors.get(name)
            if old is not None and old.get_shape()[0] >= blocks:
                self._bind(name, old)  # Ctrl-C may have come halfway through binding another
                continue
            if self._device.kind == "GPU":
                new = self._call.compiled.get_context().create_tensor(element, ov.Shape([blocks, *shape]), {})
                kept_part = _zeros(element, [1, *shape]) if old is None else old  # a first state must be zeros
                corners = ov.Coordinate([0] * (1 + len(shape))), ov.Coordinate(list(kept_part.get_shape()))
                ov.RemoteTensor(new, *corners).copy_from(kept_part)
            else:
                new = ov.Tensor(element, [blocks, *shape])
                kept = 0 if old is None else len(old.data)
                new.data[kept:] = 0
                if old is not None:
                    new.data[:kept] = old.data
            self._bind(name, new)

    def _bind(self, name: str, tensor: Any) -> None:
        self._call.request.set_tensor(name, tensor)
        self._tensors[name] = tensor
        if self._device.kind != "GPU":
            self._arrays[name] = tensor.data


def _zeros(element: ov.Type, shape: list[int]) -> ov.Tensor:
    tensor = ov.Tensor(element, shape)
    tensor.data[...] = 0
    return tensor
