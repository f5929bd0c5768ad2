"""A bundle's `ovspec.json`. Keys that are not named here only inform, and may be anything."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from ovspec.architectures.dflash import BlockAttention
from ovspec.errors import ModelError
from ovspec.utils.files import read_json, write_json

MANIFEST = "ovspec.json"
FORMAT_VERSION: Final = 3  # the newest that can be read

DraftKind = Literal["eagle3", "dflash", "mtp", "assistant", "model"]
PUBLISHED_HEADS = ("eagle3", "dflash", "assistant")  # the kinds that come apart from their target, best first
_FIRST_VERSIONS = {"dflash": 2, "mtp": 2, "assistant": 3}  # with each kind of draft that version 1 lacks

WeightFormat = Literal["fp32", "fp16", "int8", "int4"]

_Scale = Annotated[float, Field(gt=0, le=1)]


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="allow", allow_inf_nan=False, defer_build=True)


class Fp16Scales(_Record):
    """The factors that keep an Eagle3 head's values within FP16's range."""

    model_config = ConfigDict(extra="forbid")

    features: _Scale = 1.0  # on the taps, where the head normalises them before fc
    projection: _Scale = 1.0  # inside the MatMuls that write to the stream
    stream: _Scale = 1.0


class _Draft(_Record):
    acceptance: Annotated[float, Field(ge=0, le=1)] = 0.5  # of first drafts, when it was converted


class SmallModel(_Draft):
    kind: Literal["model"]


class Eagle3Head(_Draft):
    kind: Literal["eagle3"]
    fp16_scales: Fp16Scales
    normed_state: bool  # whether its state is fed back after the final norm
    sliding_window: Annotated[int, Field(gt=0, lt=2**31)] | None = None


class MtpHead(_Draft):
    kind: Literal["mtp"]


class Assistant(_Draft):
    kind: Literal["assistant"]


class DFlashHead(_Draft):
    kind: Literal["dflash"]
    block_size: Annotated[int, Field(ge=2)]
    mask_token_id: NonNegativeInt
    sample_from_anchor: bool
    attention: list[BlockAttention]


DraftInfo = Eagle3Head | DFlashHead | MtpHead | Assistant | SmallModel


class Manifest(_Record):
    format_version: Literal[1, 2, 3]
    source: str | None = None
    revision: str | None = None
    base_models: list[str] | None = None
    lora: str | None = None
    weight_format: str | None = None
    sym: bool = False
    hidden_layers: list[NonNegativeInt] | None = None
    draft: Annotated[DraftInfo, Field(discriminator="kind")] | None = None
    checksums: dict[str, str] = Field(default_factory=dict)  # SHA-256, by the file's path in the bundle

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(self.hidden_layers or ())

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


def read_manifest(folder: Path) -> Manifest:
    stored = read_json(folder / MANIFEST)
    version = stored.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ModelError(
            f"{folder} has format version {version}, and this ovspec reads up to {FORMAT_VERSION}. Upgrade ovspec."
        )
    try:
        manifest = Manifest.model_validate(stored)
    except ValidationError as error:
        raise _damaged(folder, str(error.errors()[0]["loc"][0])) from None
    if isinstance(manifest.draft, Eagle3Head | DFlashHead) and not manifest.taps:
        raise _damaged(folder, "hidden_layers")
    return manifest


def write_manifest(folder: Path, facts: Mapping[str, Any]) -> None:
    """With the oldest version that will do, so that older releases open every bundle that they can run."""
    kind = (facts.get("draft") or {}).get("kind")
    write_json(folder / MANIFEST, {"format_version": _FIRST_VERSIONS.get(str(kind), 1), **facts})


def _damaged(folder: Path, key: str) -> ModelError:
    return ModelError(f"{folder / MANIFEST} is damaged at {key!r}. Convert the model again with --force.")
