"""The run options: those of the back ends, and how to speculate."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from ovspec.backends.options import BackendOptions
from ovspec.bundles.manifest import WeightFormat
from ovspec.errors import InputError
from ovspec.utils.options import Flag, PathOrName, described, integer

MAX_DRAFT_TOKENS = 31

_DraftCount = Annotated[int, integer(0, MAX_DRAFT_TOKENS)]
Adapter = Annotated[
    PathOrName | None,
    described("an adapter's folder or name"),
    Flag("ADAPTER", "A PEFT adapter's folder or Hugging Face id, to merge into the weights."),
]


class RunOptions(BackendOptions):
    drafter: Annotated[
        Literal["auto", "eagle3", "dflash", "mtp", "assistant", "lookup", "model", "none"],
        Flag("KIND", "auto (default: the best that there is), eagle3, dflash, mtp, assistant, model, lookup or none."),
    ] = "auto"
    draft_tokens: Annotated[
        Literal["auto"] | _DraftCount,
        described(f"auto, or a whole number from 0 to {MAX_DRAFT_TOKENS}"),
        Flag("auto|N", "Drafts for each pass. auto (default) chooses at every step."),
    ] = "auto"
    draft_schedule: Annotated[
        Mapping[PositiveInt, NonNegativeInt] | None,
        described("a dict from batch sizes of 1 or more to numbers of drafts"),
        Flag("1:4,4:2", "Drafts by batch size: the smallest key at or above it, else 0."),
    ] = None
    draft_shape: Annotated[
        Literal["auto", "chain", "tree"],
        Flag("SHAPE", "chain, tree, or auto (default): a tree unless the number of drafts is fixed."),
    ] = "auto"
    weight_format: Annotated[
        WeightFormat | None, Flag("FORMAT", "fp32, fp16, int8 or int4, when converting on the fly.")
    ] = None
    lora: Adapter = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "RunOptions":
        chosen = cls.known(given)
        if chosen.get("emulate_npu") and str(chosen.get("draft_device")).strip().upper() != "NPU":
            chosen.setdefault("device", "NPU")
        return cls(**chosen)

    @property
    def convert_device(self) -> str:
        """What to convert for on the fly. The emulation runs on the CPU, where int4 would only be less exact."""
        wants_int4 = not self.emulate_npu or self.weight_format == "int4"
        return "NPU" if self.device.startswith("NPU") and wants_int4 else "CPU"

    @property
    def fixed_lengths(self) -> Mapping[int, int] | None:
        """The number of drafts by batch size, or None when the engine chooses."""
        if self.draft_schedule is None and self.draft_tokens != "auto":
            return {sys.maxsize: self.draft_tokens}
        return self.draft_schedule

    @property
    def wants_trees(self) -> bool:
        if self.draft_shape == "auto":
            return self.drafter != "none" and self.fixed_lengths is None
        return self.draft_shape == "tree"

    def _check_together(self) -> None:
        super()._check_together()
        if self.draft_shape != "auto" and self.drafter == "none" and self.draft_tokens == 0:
            raise InputError("draft_shape has no effect without drafts. Drop it, or choose a drafter.")
        if self.draft_schedule is None:
            return
        if not self.draft_schedule or self.drafter == "none":
            raise InputError("draft_schedule needs a drafter, and at least one entry, such as 4:2.")
        most = MAX_DRAFT_TOKENS if self.draft_tokens == "auto" else self.draft_tokens
        if (longest := max(self.draft_schedule.values())) > most:
            raise InputError(f"A length in draft_schedule must be from 0 to {most}, not {longest}.")
