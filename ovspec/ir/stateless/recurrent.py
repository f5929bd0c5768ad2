"""Recurrent layers whose state is an input and an output.

Every row gets its result, but the new state takes in only the settled rows. So a draft leaves no trace in it.
"""

from functools import reduce
from itertools import count

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.graph.ops import Convolution, DeltaRule
from ovspec.ir.nodes import activate, floats, ints, scalar, swap_rows_and_heads, times
from ovspec.ir.recurrent import log_decays, unit_heads
from ovspec.ir.stateless.inputs import SETTLED, STATE, history_name
from ovspec.ir.stateless.ports import Ports

_LEAST_LOG_DECAY = -30  # which forgets everything already, and whose sums stay within FP16


class StatelessRecurrent:
    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self._rows = ports.sizes.rows
        self._names = (f"{STATE}{index}" for index in count())

    def convolve(self, op: Convolution, x: ov.Node) -> ov.Node:
        name = next(self._names)
        whole = ops.concat([self._ports.read_kept(name, [1, op.taps - 1, op.x.width]), x], 1)
        history = self._ports.shared(history_name(op.taps), [op.taps - 1], ov.Type.i32)
        self._ports.write_kept(name, ops.gather(whole, history, scalar(1)))

        weights = op.weight.floats().reshape(op.x.width, op.taps)
        shifted = (ops.slice(whole, ints(tap), ints(tap + self._rows), ints(1), ints(1)) for tap in range(op.taps))
        sums = reduce(ops.add, (times(rows, weights[:, tap]) for tap, rows in enumerate(shifted)))
        return activate(ops.add(sums, floats(op.bias.floats(), 3)) if op.bias else sums, op.activation)

    def apply_delta_rule(
        self, op: DeltaRule, queries: ov.Node, keys: ov.Node, values: ov.Node, decays: ov.Node, strengths: ov.Node
    ) -> ov.Node:
        """The chunked form of Yang et al., "Gated Delta Networks": all rows at once, by matrix products alone."""
        rows = self._rows
        name = next(self._names)
        state = self._ports.read_kept(name, [1, op.heads, op.key_size, op.values.width // op.heads])
        queries = times(unit_heads(op, queries), op.key_size**-0.5)
        keys = unit_heads(op, keys)
        values = swap_rows_and_heads(ops.reshape(values, ints(1, rows, op.heads, -1), False))
        strengths = _transposed(self._by_head(ops.sigmoid(strengths)))
        steps = self._by_head(ops.maximum(log_decays(op, decays), floats(_LEAST_LOG_DECAY, 3)))

        # Each span of steps is summed by itself. The difference of two running sums would lose it in FP16.
        up_to = _square(np.tri(rows))
        before = _square(np.tri(rows, k=-1))
        steps_so_far = ops.multiply(steps, up_to)
        state_decay = ops.exp(ops.reduce_sum(steps_so_far, ints(3), True))
        pair_decay = ops.exp(_product(steps_so_far, before))  # from a column's row to a later one

        def recalled(readers: ov.Node) -> ov.Node:
            return ops.multiply(_product(readers, state), state_decay)

        def overlaps(readers: ov.Node) -> ov.Node:
            return ops.multiply(ops.matmul(readers, keys, False, True), pair_decay)

        # What each row writes depends on what the rows before it wrote, which is a triangular system.
        writes = ops.multiply(ops.subtract(values, recalled(keys)), strengths)
        if rows > 1:
            writes = _product(_unit_lower_inverse(ops.multiply(overlaps(keys), strengths), rows), writes)
        outputs = ops.add(recalled(queries), _product(ops.multiply(overlaps(queries), up_to), writes))

        settled = self._ports.shared(SETTLED, [1, 1, 1, rows])
        settled_steps = ops.multiply(steps, settled)
        left_of_state = ops.multiply(state, ops.exp(ops.reduce_sum(settled_steps, ints(3), True)))
        left_of_write = ops.multiply(ops.exp(_product(settled_steps, before)), settled)
        written = _product(ops.multiply(_transposed(keys), left_of_write), writes)
        self._ports.write_kept(name, ops.add(left_of_state, written))
        return ops.reshape(swap_rows_and_heads(outputs), ints(1, rows, -1), False)

    def _by_head(self, x: ov.Node) -> ov.Node:
        """From [1, row, head] to [1, head, 1, row]."""
        return ops.reshape(ops.transpose(x, ints(0, 2, 1)), ints(1, -1, 1, self._rows), False)


def _unit_lower_inverse(matrix: ov.Node, size: int) -> ov.Node:
    """Of the identity plus what `matrix` has below its diagonal. Inverted blocks are joined in pairs."""
    row, column = np.indices((size, size))

    def between_pairs(block: int) -> ov.Node:
        is_in_pair = row // (2 * block) == column // (2 * block)
        return ops.multiply(matrix, _square(is_in_pair & (row // block > column // block)))

    inverse = ops.subtract(_square(np.eye(size)), between_pairs(1))
    block = 2
    while block < size:
        inverse = ops.subtract(inverse, _product(_product(inverse, between_pairs(block)), inverse))
        block *= 2
    return inverse


def _square(values: np.ndarray) -> ov.Node:
    return ops.constant(values.astype(np.float32)[None, None])


def _product(left: ov.Node, right: ov.Node) -> ov.Node:
    return ops.matmul(left, right, False, False)


def _transposed(x: ov.Node) -> ov.Node:
    return ops.transpose(x, ints(0, 1, 3, 2))
