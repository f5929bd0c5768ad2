"""The options of `ovspec convert` and `ovspec.convert`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from ovspec.bundles.manifest import PUBLISHED_HEADS, WeightFormat
from ovspec.errors import InputError
from ovspec.pipelines.options import Adapter
from ovspec.quantisation.compression import Compression
from ovspec.utils.options import Flag, Options, PathOrName, described, number
from ovspec.utils.validation import check_choice

HiddenLayers = Annotated[
    Sequence[NonNegativeInt] | None,
    described("a list of layer numbers"),
    Flag("2,15,27", "Tap the inputs of these layers."),
]


class ConvertOptions(Options):
    eagle3: Annotated[
        bool | PathOrName, described("True, or a head's folder or name"), Flag(None, "Add an Eagle3 head.")
    ] = False
    dflash: Annotated[
        bool | PathOrName, described("True, or a draft's folder or name"), Flag(None, "Add a DFlash draft.")
    ] = False
    mtp: Annotated[bool, Flag(None, "Add the MTP head that the model's own checkpoint has.")] = False
    assistant: Annotated[
        bool | PathOrName, described("True, or an assistant's folder or name"), Flag(None, "Add Gemma 4's assistant.")
    ] = False
    draft_model: Annotated[
        PathOrName | None, described("a model's folder or name"), Flag("MODEL", "Add a small model that drafts.")
    ] = None
    lora: Adapter = None
    weight_format: Annotated[WeightFormat | None, Flag("FORMAT", "fp32, fp16, int8 (default) or int4.")] = None
    sym: Annotated[bool, Flag(None, "Symmetric integer weights.")] = False
    group_size: Annotated[
        Literal[-1] | PositiveInt | None,
        described("-1, or a whole number of 1 or more"),
        Flag("N", "int4 weights for each scale; -1 is a row."),
    ] = None
    # A whole number stays one, since `ratio` and `rope_theta` are part of a cached bundle's name.
    ratio: Annotated[
        int | float | None, number(0, 1, above=True), Flag("R", "The share in int4; the rest is int8.")
    ] = None
    calibration: Annotated[
        bool | None, Flag(None, "int4: fit the weights to text (default), or only round them, which is quick.")
    ] = None
    awq: Annotated[bool, Flag(None, "int4: fit with NNCF's activation-aware scaling.")] = False
    scale_estimation: Annotated[bool, Flag(None, "int4: fit with NNCF's scale estimation.")] = False
    dataset: Annotated[
        PathOrName | None, described("a file's path"), Flag("FILE", "int4: your own text to fit to.")
    ] = None
    device: Annotated[str, Flag("DEVICE", "NPU picks symmetric int4.", short="-d")] = "CPU"
    hidden_layers: HiddenLayers = None
    rope_theta: Annotated[int | float | None, number(1, above=True), Flag("BASE", "Override the head's rope base.")] = (
        None
    )
    head_embedding: Annotated[
        Literal["target", "own"] | None, Flag("target|own", "Whose embedding the head reads.")
    ] = None
    force: Annotated[bool, Flag(None, "Replace an existing bundle.")] = False
    trust_remote_code: Annotated[bool, Flag(None, "Run the target's own code.")] = False

    def _check_together(self) -> None:
        check_choice("device", self.device.upper().partition(".")[0], ("CPU", "GPU", "NPU"))
        if len(self.drafts) > 1:
            raise InputError(
                "A bundle holds one draft. Give one of --eagle3, --dflash, --mtp, --assistant and --draft-model."
            )
        fitting = [name for name in ("awq", "scale_estimation", "dataset", "calibration") if getattr(self, name)]
        if fitting and self.calibration is False:
            raise InputError(f"{fitting[0]} is for a fit, which --no-calibration skips. Leave one of them out.")
        if self.calibration is False and self.weight_format:  # with no format, a large model gets int4
            fitting = ["calibration"]
        if fitting and self.compression.weight_format != "int4":
            raise InputError(f"{fitting[0]} applies to int4 weights only. Add --weight-format int4, or leave it out.")

    @property
    def drafts(self) -> dict[str, Any]:
        """Those that are asked for, by their kind."""
        given = {kind: getattr(self, kind) for kind in ("mtp", *PUBLISHED_HEADS)} | {"model": self.draft_model}
        return {kind: draft for kind, draft in given.items() if draft}

    @property
    def is_for_npu(self) -> bool:
        return self.device.upper().startswith("NPU")

    @property
    def compression(self) -> Compression:
        """For float weights that fit in memory so."""
        weights = self.weight_format or ("int4" if self.is_for_npu else "int8")
        sym = self.sym or (self.is_for_npu and weights.startswith("int"))
        return Compression(weights, sym, self.group_size, self.ratio, self.awq, self.scale_estimation)
