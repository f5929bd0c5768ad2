"""The structs and functions of native/kernels.h, which says what each field means."""

from ctypes import CDLL, POINTER, Structure, c_float, c_int, c_int64, c_void_p
from typing import Any

ABI_VERSION = 3
BLOCK_SIZE = 32
QUERY_TILE = 6
INPUT_STEP = 16
MAX_THREADS = 256
NO_WINDOW = 2**31 - 1
NO_ROPE = -1


def _fields(kind: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


class Buffer(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "tiles", "bias", "input_scales"),
        *_fields(c_int64, "bits", "inputs", "outputs", "group_size", "block_size"),
    )


class Linear(Structure):
    _fields_ = (("parts", POINTER(Matrix)), ("count", c_int64))


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("width", c_int64), ("epsilon", c_float))


class Layer(Structure):
    _fields_ = (
        ("attention_norm", Norm),
        ("qkv", Linear),
        ("query_norm", Norm),
        ("key_norm", Norm),
        ("output", Linear),
        ("output_norm", Norm),
        ("mlp_norm", Norm),
        ("gate_up", Linear),
        ("down", Linear),
        ("down_norm", Norm),
        *_fields(c_int64, "rope", "window", "is_causal", "window_ends_at_anchor"),
    )


class Model(Structure):
    _fields_ = (
        ("embedding", Matrix),
        ("layers", POINTER(Layer)),
        ("layer_count", c_int64),
        ("final_norm", Norm),
        ("lm_head", Linear),
        *_fields(c_int64, "hidden_size", "intermediate_size", "vocab_size"),
        *_fields(c_int64, "heads", "kv_heads", "head_size", "rotary_size", "rope_count", "uses_gelu"),
        *_fields(c_float, "embedding_scale", "attention_scale"),
        ("context_norm", Norm),
        ("embedding_norm", Norm),
        ("norms_residual", c_int64),
        ("taps", POINTER(c_int)),
        ("tap_count", c_int64),
    )


class Workspace(Structure):
    _fields_ = (
        *_fields(c_void_p, "pool", "blocks", "rope"),
        *_fields(Buffer, "stream", "normed", "qkv", "attended", "gate_up", "quantised"),
        *_fields(Buffer, "features", "logits", "scratch"),
        *_fields(c_void_p, "query_tiles", "top_ids", "top_scores"),
    )


class Batch(Structure):
    _fields_ = (
        ("rows", c_void_p),
        *_fields(c_int64, "row_count", "context_count"),
        ("scored", c_void_p),
        ("scored_count", c_int64),
        ("indices", c_void_p),
        ("top_k", c_int64),
        ("wants_probabilities", c_int64),
    )


class BuildInfo(Structure):
    _fields_ = _fields(c_int64, "abi_version", "tile", "has_wide_inputs", "pool_bytes")


def declare(library: CDLL) -> None:
    library.ovspec_pool_open.argtypes = (c_void_p, c_int)
    library.ovspec_pool_work.argtypes = (c_void_p, c_int)
    library.ovspec_pool_close.argtypes = (c_void_p,)
    library.ovspec_forward.argtypes = (POINTER(Model), POINTER(Workspace), POINTER(Batch))
    library.ovspec_move_slots.argtypes = (POINTER(Model), POINTER(Workspace), c_void_p, c_int)
    library.ovspec_project.argtypes = (POINTER(Linear), POINTER(Norm), c_int, POINTER(Workspace), c_int)
