"""Turns a plan into the kernels' structs. The kernels trust those, so every size and offset is checked here."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels import abi
from ovspec.backends.kernels.library import Library
from ovspec.backends.kernels.memory import CACHE_LINE, round_up
from ovspec.backends.kernels.packing import FLOAT_BITS, largest_block, packed_size
from ovspec.backends.kernels.plan import Decoder, Layer, Linear, Matrix, Norm, Span

_FLOAT_BYTES = 4


@dataclass(frozen=True)
class Packed:
    """A plan with the bytes that it points into, which are usually a mapped file."""

    plan: Decoder
    data: np.ndarray
    library: Library

    @property
    def target_ids(self) -> np.ndarray | None:
        """A head's: the target's id for each of its own."""
        if self.plan.head is None or self.plan.head.target_ids is None:
            return None
        span = self.plan.head.target_ids
        return self.data[span.offset : span.offset + span.size].view(np.int64)


def _check(holds: bool) -> None:
    if not holds:
        raise UnsupportedError("its weights' shapes do not fit together")


class Binding:
    """`embedding_of` is the target that lends a head its embedding or LM head. `taps` are as in native/kernels.h."""

    def __init__(self, packed: Packed, embedding_of: Packed | None = None, taps: Sequence[int] = ()) -> None:
        plan, shape = packed.plan, packed.plan.geometry
        self._packed = packed
        self.widest_input = 0  # of any matrix, with its groups' padding
        self._table_owner = packed if plan.embedding or embedding_of is None else embedding_of
        table = self._table_owner.plan.embedding
        _check(table is not None and table.bits != FLOAT_BITS and self._table_owner.library is packed.library)
        assert table is not None
        self.token_count = table.outputs
        self._lm_head_owner = packed if plan.lm_head or embedding_of is None else embedding_of
        lm_head = self._lm_head_owner.plan.lm_head
        self.vocab_size = sum(matrix.outputs for matrix in lm_head)
        _check(len({len(rope.frequencies) for rope in shape.ropes}) == 1)
        rotary_size = 2 * len(shape.ropes[0].frequencies)
        _check(shape.kv_heads > 0 and shape.heads > 0 and shape.heads % shape.kv_heads == 0)
        _check(0 < rotary_size <= shape.head_size and len(plan.layers) > 0)
        _check(all(0 <= tap <= len(plan.layers) + 1 for tap in taps))
        layers = [self._layer(layer) for layer in plan.layers]
        self.model = abi.Model(
            embedding=self._matrix(table, shape.hidden_size, self._table_owner),
            layers=(abi.Layer * len(layers))(*layers),
            layer_count=len(layers),
            final_norm=self._norm(plan.final_norm, shape.hidden_size),
            lm_head=self._linear(lm_head, shape.hidden_size, self.vocab_size, self._lm_head_owner),
            hidden_size=shape.hidden_size,
            intermediate_size=shape.intermediate_size,
            vocab_size=self.vocab_size,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            rotary_size=rotary_size,
            rope_count=len(shape.ropes),
            uses_gelu=shape.uses_gelu,
            embedding_scale=plan.embedding_scale,
            attention_scale=shape.attention_scale,
            taps=(ctypes.c_int * len(taps))(*taps),
            tap_count=len(taps),
        )
        self.feature_width = len(taps) * shape.hidden_size  # what a target writes, or what a head's `fc` reads
        if head := plan.head:
            _check(not taps and len(head.fc) > 0 and plan.is_eagle3 != plan.is_dflash)
            self.model.context_norm = self._norm(head.context_norm, shape.hidden_size)
            self.model.embedding_norm = self._norm(head.embedding_norm, shape.hidden_size)
            self.model.norms_residual = head.norms_residual
            self.feature_width = head.fc[0].inputs
            self.fc = self._linear(head.fc, self.feature_width, shape.hidden_size)
            norms = [self._norm(norm, norm.width) for norm in head.tap_norms]
            _check(sum(norm.width for norm in norms) in (0, self.feature_width))
            self.tap_norms = (abi.Norm * len(norms))(*norms)
            _address(packed, head.target_ids, self.vocab_size * np.dtype(np.int64).itemsize)

    def _layer(self, layer: Layer) -> abi.Layer:
        plan, shape = self._packed.plan, self._packed.plan.geometry
        hidden, queries = shape.hidden_size, shape.heads * shape.head_size
        qkv_inputs = 2 * hidden if plan.is_eagle3 else hidden
        _check(layer.window is None or layer.window > 0)
        _check(layer.rope is None or 0 <= layer.rope < len(shape.ropes))
        _check(plan.is_dflash or (layer.is_causal and not layer.window_ends_at_anchor))
        return abi.Layer(
            attention_norm=self._norm(layer.attention_norm, hidden),
            qkv=self._linear(layer.qkv, qkv_inputs, queries + 2 * shape.kv_heads * shape.head_size),
            query_norm=self._norm(layer.query_norm, shape.head_size),
            key_norm=self._norm(layer.key_norm, shape.head_size),
            output=self._linear(layer.output, queries, hidden),
            output_norm=self._norm(layer.output_norm, hidden),
            mlp_norm=self._norm(layer.mlp_norm, hidden),
            gate_up=self._linear(layer.gate_up, hidden, 2 * shape.intermediate_size),
            down=self._linear(layer.down, shape.intermediate_size, hidden),
            window=min(layer.window or abi.NO_WINDOW, abi.NO_WINDOW),
            down_norm=self._norm(layer.down_norm, hidden),
            rope=abi.NO_ROPE if layer.rope is None else layer.rope,
            is_causal=layer.is_causal,
            window_ends_at_anchor=layer.window_ends_at_anchor,
        )

    def _norm(self, norm: Norm | None, width: int) -> abi.Norm:
        if norm is None:
            return abi.Norm()
        _check(norm.width == width > 0)
        return abi.Norm(_address(self._packed, norm.weight, width * _FLOAT_BYTES), width, norm.epsilon)

    def _linear(self, linear: Linear, inputs: int, outputs: int, owner: Packed | None = None) -> abi.Linear:
        _check(sum(matrix.outputs for matrix in linear) == outputs > 0)
        parts = [self._matrix(matrix, inputs, owner or self._packed) for matrix in linear]
        return abi.Linear((abi.Matrix * len(parts))(*parts), len(parts))

    def _matrix(self, matrix: Matrix, inputs: int, owner: Packed) -> abi.Matrix:
        library = owner.library
        _check(matrix.bits in (4, 8, FLOAT_BITS) and matrix.inputs == inputs > 0 and matrix.outputs > 0)
        _check(matrix.group_size > 0 and inputs % matrix.group_size == 0)
        _check(0 < matrix.block_size <= largest_block(matrix.bits, library))
        _check(matrix.block_size % abi.INPUT_STEP == 0)
        padded_inputs = inputs // matrix.group_size * round_up(matrix.group_size, matrix.block_size)
        self.widest_input = max(self.widest_input, padded_inputs)
        return abi.Matrix(
            tiles=_address(owner, matrix.tiles, packed_size(matrix, library.tile)),
            bias=_address(owner, matrix.bias, round_up(matrix.outputs, library.tile) * _FLOAT_BYTES),
            input_scales=_address(owner, matrix.input_scales, inputs * _FLOAT_BYTES),
            bits=matrix.bits,
            inputs=inputs,
            outputs=matrix.outputs,
            group_size=matrix.group_size,
            block_size=matrix.block_size,
        )


def _address(packed: Packed, span: Span | None, size: int) -> int | None:
    if span is None:
        return None
    _check(span.size == size and span.offset % CACHE_LINE == 0 and 0 <= span.offset <= len(packed.data) - size)
    return int(packed.data.ctypes.data) + span.offset
