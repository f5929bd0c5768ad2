"""Weight formats, and the choices that each device needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import openvino as ov

from ovspec.errors import InputError
from ovspec.transforms import graph

_EXPERT_WIDTHS = ("moe_intermediate_size", "shared_expert_intermediate_size")


@dataclass(frozen=True)
class Compression:
    weight_format: str
    sym: bool = False
    group_size: int | None = None  # -1 is one scale for each output channel
    ratio: float | None = None
    awq: bool = False
    scale_estimation: bool = False

    def __post_init__(self) -> None:
        int4_only = [name for name in ("group_size", "ratio", "awq", "scale_estimation") if getattr(self, name)]
        if int4_only and self.weight_format != "int4":
            raise InputError(f"{int4_only[0]} applies to int4 weights only. Add --weight-format int4, or leave it out.")
        if self.sym and not self.is_integer:
            raise InputError(f"sym applies to int8 and int4 weights, not to {self.weight_format}. Leave it out.")

    @property
    def is_integer(self) -> bool:
        return self.weight_format.startswith("int")

    def fitted_to(self, config: Mapping[str, Any]) -> "Compression":
        """With a group size that divides every projection's input."""
        if self.weight_format != "int4":
            return self
        heads, hidden = config["num_attention_heads"], config["hidden_size"]
        widths = (hidden, config["intermediate_size"], heads * (config.get("head_dim") or hidden // heads))
        widths += tuple(config[key] for key in _EXPERT_WIDTHS if config.get(key))
        fitting = [size for size in (128, 64, 32, 16) if not any(width % size for width in widths)] + [-1]
        if self.group_size not in (None, -1) and any(width % (self.group_size or 1) for width in widths):
            raise InputError(
                f"A group size of {self.group_size} does not divide this model's widths {widths}. "
                f"Use one of {', '.join(map(str, fitting))}."
            )
        return replace(self, group_size=self.group_size or fitting[0])


def compress(
    model: ov.Model, compression: Compression, samples: Sequence[list[int]] = (), skipped: Sequence[str] = ()
) -> ov.Model:
    """`samples` are token ids for AWQ and scale estimation to calibrate on; `skipped` names nodes to leave."""
    import nncf

    mode = nncf.CompressWeightsMode[f"{compression.weight_format}_{'sym' if compression.sym else 'asym'}".upper()]
    options: dict[str, Any] = {"ignored_scope": nncf.IgnoredScope(names=list(skipped))}
    if compression.weight_format == "int4":
        options |= {"group_size": compression.group_size, "ratio": compression.ratio or 1.0}
        # A family may have a width that its config does not state.
        fallback = nncf.GroupSizeFallbackMode.ADJUST
        options["advanced_parameters"] = nncf.AdvancedCompressionParameters(group_size_fallback_mode=fallback)
        if compression.sym:  # for the embedding, the LM head and whatever the ratio leaves in int8
            options["backup_mode"] = nncf.BackupMode.INT8_SYM
    if samples:
        options |= {"awq": compression.awq, "scale_estimation": compression.scale_estimation}
        options |= {"dataset": nncf.Dataset([_inputs(model, tokens) for tokens in samples])}
        options["subset_size"] = len(samples)
    return nncf.compress_weights(model, mode=mode, **options)


def _inputs(model: ov.Model, tokens: list[int]) -> dict[str, np.ndarray]:
    ids = np.array([tokens])
    positions = np.arange(len(tokens))[None]
    inputs = {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1,
        "position_ids": positions,
        "beam_idx": np.zeros(1, np.int32),
    }
    return {name: values for name, values in inputs.items() if graph.has_input(model, name)}
