"""How a config says that its weights are quantised, and whether they can be read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ovspec.errors import ModelError

QUANTISATION_KEYS = ("quantization", "quantization_config", "compression_config")  # MLX writes the first two

# The families whose tensors keep their names and shapes in MLX.
_KEPT_BY_MLX = ("gemma2", "gemma3", "gemma3_text", "granite", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3")
_MLX_BITS = (2, 3, 4, 5, 6, 8)
_MLX_GROUP_SIZE = 64  # where its config says null
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True)
class Scheme:
    """What the tensors' own shapes do not say."""

    name: Literal["AWQ", "GPTQ", "compressed-tensors", "FP8", "MLX", "MXFP4"]
    bits: tuple[int, ...] = ()  # all that its modules may have
    blocks: tuple[tuple[int, int], ...] = ()  # the outputs and inputs that may share a scale
    zero_points_less_one: bool = False  # GPTQ's first format stores them so
    overrides: Mapping[str, "Scheme"] = field(default_factory=dict)  # MLX's, by module


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """None if there is nothing to unpack."""
    text = config.get("text_config")
    places = [config, text] if isinstance(text, Mapping) else [config]
    settings = next((place[key] for place in places for key in QUANTISATION_KEYS if place.get(key)), None)
    if settings is None:
        return None
    try:
        method = _method(settings)
        if method == "mxfp4" and config.get("model_type") == "gpt_oss":
            return Scheme("MXFP4")
        if method not in _READERS:
            raise _refused(method)
        if method == "mlx" and config.get("model_type") not in _KEPT_BY_MLX:
            raise _refused(f"MLX, which renames and reshapes the tensors of a {config.get('model_type')} model")
        return _READERS[method](settings)
    except ModelError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"The model's config has bad quantisation settings ({error!r}). Download it again.") from None


def _method(settings: Mapping[str, Any]) -> str:
    if method := settings.get("quant_method"):
        return str(method).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "desc_act" in settings:
        return "gptq"
    return "mlx" if "bits" in settings and "group_size" in settings else "a method that its config does not name"


def _refused(what: str) -> ModelError:
    return ModelError(
        f"The model is quantised with {what}, and ovspec cannot read that. "
        "Give the unquantised model, or one in AWQ, GPTQ, compressed-tensors, FP8, MLX or GGUF."
    )


def _checked(method: str, settings: Mapping[str, Any], key: str, *allowed: Any) -> Any:
    """A key that is missing has the first value that is allowed."""
    value = allowed[0] if settings.get(key) is None else settings[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise _refused(f"{method} with {key}={value!r}")
    return allowed[allowed.index(value)]


def _groups(settings: Mapping[str, Any]) -> tuple[tuple[int, int], ...]:
    size = int(settings.get("group_size") or -1)
    return ((1, size),) if size > 0 else ()


def _block(structure: Any) -> tuple[tuple[int, int], ...]:
    if not structure:
        return ()
    outputs, inputs = map(int, structure.split("x") if isinstance(structure, str) else structure)
    if min(outputs, inputs) < 1:
        raise ValueError(structure)
    return ((outputs, inputs),)


def _awq(settings: Mapping[str, Any]) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        _checked("AWQ", settings, key, "gemm")
    if settings.get("backend") == "llm-awq":
        raise _refused("AWQ with backend='llm-awq'")
    _checked("AWQ", settings, "zero_point", True)
    return Scheme("AWQ", (_checked("AWQ", settings, "bits", 4),), _groups(settings))


def _gptq(settings: Mapping[str, Any]) -> Scheme:
    formats = [_checked("GPTQ", settings, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")]
    _checked("GPTQ", settings, "pack_dtype", "int32")
    for key in ("is_marlin_format", "adapter"):
        _checked("GPTQ", settings, key, False)
    all_bits = (4, 2, 3, 8)  # `dynamic` may give a module any of them
    _checked("GPTQ", settings, "bits", *all_bits)
    return Scheme("GPTQ", all_bits, _groups(settings), zero_points_less_one="gptq_v2" not in formats)


def _fp8(settings: Mapping[str, Any]) -> Scheme:
    return Scheme("FP8", blocks=_block(settings.get("weight_block_size")))


def _modelopt(settings: Mapping[str, Any]) -> Scheme:
    _checked("ModelOpt", settings.get("quantization") or settings, "quant_algo", "fp8")
    return Scheme("FP8")


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    name: Literal["compressed-tensors"] = "compressed-tensors"
    if settings.get("transform_config"):
        raise _refused(f"{name} with a transform_config")
    _checked(f"{name} sparsity", settings.get("sparsity_config") or {}, "format", "dense")
    bits: tuple[int, ...] = ()
    blocks: tuple[tuple[int, int], ...] = ()
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):  # the activations alone
            continue
        _checked(name, {"format": group.get("format") or settings.get("format")}, "format", *_COMPRESSED_FORMATS)
        _checked(name, weights, "strategy", "tensor", "channel", "group", "block")
        is_float = _checked(name, weights, "type", "int", "float") == "float"
        bits += (_checked(name, weights, "num_bits", 8, *(() if is_float else range(2, 8))),)
        blocks += _block(weights.get("block_structure")) + _groups(weights)
    return Scheme(name, bits, blocks)


def _mlx(settings: Mapping[str, Any]) -> Scheme:
    _checked("MLX", settings, "mode", "affine", "mxfp4")
    overrides = {module: _mlx(own) for module, own in settings.items() if isinstance(own, Mapping)}
    bits = _checked("MLX", settings, "bits", 4, *_MLX_BITS)
    return Scheme("MLX", (bits,), _groups(settings) or ((1, _MLX_GROUP_SIZE),), overrides=overrides)


_READERS: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "mlx": _mlx,
}
