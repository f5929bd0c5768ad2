"""Weight formats, and which of them each of a model's matrices gets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from ovspec.errors import InputError
from ovspec.graph.model import Model
from ovspec.graph.ops import Embed, Linear
from ovspec.graph.weights import Grid, Weight
from ovspec.quantisation.rounding import in_format, integer_grid

Keep = Literal["all", "for_npu", "none"]

_TABLE_BITS = 8  # for an embedding and the LM head, as in NNCF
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

    @property
    def needs_data(self) -> bool:
        return self.awq or self.scale_estimation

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

    def format_for(self, weight: Weight, least_bits: int) -> str | Grid:
        if not self.is_integer:
            return {"fp32": "f32", "fp16": "f16"}[self.weight_format]
        if least_bits > _TABLE_BITS:
            return "f16"
        inputs = weight.shape[1]
        group_size = self.group_size if self.group_size and self.group_size > 0 else inputs
        is_uneven = inputs % group_size or inputs % 2  # an odd row would end inside a byte
        if self.weight_format == "int8" or least_bits == _TABLE_BITS or is_uneven:
            return integer_grid(8, inputs, symmetric=self.sym)
        return integer_grid(4, group_size, symmetric=self.sym)


def compress(
    model: Model, tensors: Mapping[str, Weight], compression: Compression | None, keep: Keep
) -> dict[str, Weight]:
    """The `tensors` that `model` was built from, each in its format. Nothing is read here.

    With no `compression`, floats stay as they are. `keep` says which matrices do that were quantised already.
    """
    least_bits = dict.fromkeys(model.matrices(), 0) | {op.weight: op.least_bits for op in model.ops_of(Linear)}
    for table in (*(op.table for op in model.ops_of(Embed)), model.lm_head.weight):
        least_bits[table] = _TABLE_BITS

    def format_of(weight: Weight) -> str | Grid:
        if weight not in least_bits:
            return "f32"
        if compression is None:
            return "f32" if weight.format == "f64" else weight.format
        if weight.grid and _is_kept(weight.grid, keep):
            return weight.grid
        return compression.format_for(weight, least_bits[weight])

    return {
        name: weight if weight.format == "int64" else in_format(weight, format_of(weight))
        for name, weight in tensors.items()
    }


def _is_kept(grid: Grid, keep: Keep) -> bool:
    if keep == "for_npu":
        return grid.is_plain and grid.is_symmetric and grid.bits == 4
    return keep == "all"
