"""What `ovspec.json` may hold. Keys that are not named here only inform, and may be anything."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from ovspec.architectures.dflash import BlockAttention

MANIFEST = "ovspec.json"
FORMAT_VERSION = 2  # the newest that can be read

DraftKind = Literal["eagle3", "dflash", "mtp", "model"]
_KINDS_SINCE_VERSION_2 = ("dflash", "mtp")

WeightFormat = Literal["fp32", "fp16", "int8", "int4"]

_Scale = Annotated[float, Field(gt=0, le=1)]


class _Checked(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class _Fp16Scales(_Checked):
    model_config = ConfigDict(extra="forbid")

    features: _Scale = 1.0
    projection: _Scale = 1.0
    stream: _Scale = 1.0


class _Draft(_Checked):
    acceptance: Annotated[float, Field(ge=0, le=1)] = 0.5


class _DraftModel(_Draft):
    kind: Literal["model"]


class _Head(_Draft):
    kind: Literal["eagle3"]
    fp16_scales: _Fp16Scales
    normed_state: bool
    sliding_window: Annotated[int, Field(gt=0, lt=2**31)] | None = None


class _Mtp(_Draft):
    kind: Literal["mtp"]


class _DFlash(_Draft):
    kind: Literal["dflash"]
    block_size: Annotated[int, Field(ge=2)]
    mask_token_id: NonNegativeInt
    sample_from_anchor: bool
    attention: list[BlockAttention]


class _Manifest(_Checked):
    format_version: Literal[1, 2]
    source: str | None = None
    weight_format: str | None = None
    hidden_layers: list[NonNegativeInt] | None = None
    draft: Annotated[_Head | _DFlash | _Mtp | _DraftModel, Field(discriminator="kind")] | None = None
    checksums: dict[str, str] = Field(default_factory=dict)  # SHA-256, by the file's path in the bundle


def oldest_version_for(manifest: Mapping[str, Any]) -> int:
    """So that older releases open every bundle that they can run."""
    return 2 if (manifest.get("draft") or {}).get("kind") in _KINDS_SINCE_VERSION_2 else 1


def damaged_key(manifest: Mapping[str, Any]) -> str | None:
    """The first key whose value cannot be right, if there is one."""
    try:
        checked = _Manifest.model_validate(manifest)
    except ValidationError as error:
        return str(error.errors()[0]["loc"][0])
    return "hidden_layers" if isinstance(checked.draft, _Head | _DFlash) and not checked.hidden_layers else None
