"""The run options: where the models run, and how they speculate."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ovspec.errors import InputError
from ovspec.kernels.abi import MAX_THREADS
from ovspec.validation import check_choice, check_integer, check_type, known_options

WEIGHT_FORMATS = ("fp32", "fp16", "int8", "int4")
MAX_DRAFT_TOKENS = 31


@dataclass(frozen=True)
class RunOptions:
    device: str = "CPU"
    draft_device: str | None = None
    emulate_npu: bool = False
    pipeline: str = "auto"
    max_context: int | None = None
    drafter: str = "auto"
    draft_tokens: int | str = "auto"
    draft_schedule: Mapping[int, int] | None = None
    weight_format: str | None = None
    ov_config: Mapping[str, Any] = field(default_factory=dict)
    draft_ov_config: Mapping[str, Any] = field(default_factory=dict)
    exact: bool = False
    max_batch_size: int | None = None
    cache_tokens: int | None = None
    kernels: str = "auto"
    threads: int | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "RunOptions":
        chosen = known_options(cls, given)
        for name in {"device", "draft_device"} & chosen.keys():
            check_type(name, chosen[name], str, "a name such as CPU, GPU or NPU")
            chosen[name] = chosen[name].strip().upper()
        if chosen.get("emulate_npu") and chosen.get("draft_device") != "NPU":
            chosen.setdefault("device", "NPU")
        return cls(**chosen)

    def __post_init__(self) -> None:
        check_choice("pipeline", self.pipeline, ("auto", "stateful", "batching"))
        check_choice("drafter", self.drafter, ("auto", "eagle3", "lookup", "model", "none"))
        check_choice("weight_format", self.weight_format, WEIGHT_FORMATS)
        check_choice("kernels", self.kernels, ("auto", "ovspec", "openvino"))
        check_integer("threads", self.threads, 1, MAX_THREADS)
        check_integer("max_context", self.max_context, 2)
        check_integer("max_batch_size", self.max_batch_size, 1, 256)
        check_integer("cache_tokens", self.cache_tokens, 1)
        for name in ("ov_config", "draft_ov_config", "draft_schedule"):
            check_type(name, getattr(self, name), Mapping, "a dict")
        for name in ("emulate_npu", "exact"):
            check_type(name, getattr(self, name), bool, "True or False")
        if self.draft_tokens != "auto":
            check_integer("draft_tokens, unless it is auto,", self.draft_tokens, 0, MAX_DRAFT_TOKENS)
        self._check_schedule()
        self._check_cpu_options()
        if self.emulate_npu and not self.uses_npu:
            raise InputError("emulate_npu has no effect unless a model runs on the NPU. Add --device NPU.")
        if self.pipeline == "batching" and self.uses_npu:
            raise InputError(
                "The NPU runs one sequence at a time. Leave the pipeline on auto, and requests will queue."
            )
        if (self.max_batch_size or self.cache_tokens) and (self.pipeline == "stateful" or self.uses_npu):
            raise InputError("max_batch_size and cache_tokens belong to the batching pipeline, on a CPU or GPU.")

    def _check_cpu_options(self) -> None:
        if (self.threads or self.kernels == "ovspec") and "CPU" not in (self.device, self.draft_device):
            name = "threads" if self.threads else "kernels"
            raise InputError(f"{name} is for a model on the CPU, and none runs there. Drop it, or use --device CPU.")
        if self.threads and any("INFERENCE_NUM_THREADS" in given for given in (self.ov_config, self.draft_ov_config)):
            raise InputError("threads and INFERENCE_NUM_THREADS set the same thing. Drop one of them.")
        flag = self.openvino_flag(is_draft=self.device != "CPU")
        if self.kernels == "ovspec" and flag:
            raise InputError(f"{flag} belongs to OpenVINO's CPU plugin. Drop it, or --kernels ovspec.")

    def openvino_flag(self, *, is_draft: bool) -> str | None:
        """The option that asks for OpenVINO's CPU plugin for the target or the draft, if any does."""
        flags = {
            "--kernels openvino": self.kernels == "openvino",
            "--pipeline stateful": self.pipeline == "stateful",
            "--exact": self.exact,
            "--draft-ov-config" if is_draft else "--ov-config": self.draft_ov_config if is_draft else self.ov_config,
        }
        return next((flag for flag, is_given in flags.items() if is_given), None)

    def _check_schedule(self) -> None:
        if self.draft_schedule is None:
            return
        if not self.draft_schedule or self.drafter == "none":
            raise InputError("draft_schedule needs a drafter, and at least one entry, such as 4:2.")
        longest = self.draft_tokens if isinstance(self.draft_tokens, int) else MAX_DRAFT_TOKENS
        for size, length in self.draft_schedule.items():
            check_integer("A batch size in draft_schedule", "None" if size is None else size, 1)
            check_integer("A length in draft_schedule", "None" if length is None else length, 0, longest)

    @property
    def uses_npu(self) -> bool:
        return any(name.startswith("NPU") for name in (self.device, self.draft_device or ""))

    @property
    def fixed_lengths(self) -> Mapping[int, int] | None:
        """The draft length by batch size, or None when the engine chooses."""
        if self.draft_schedule is None and self.draft_tokens != "auto":
            return {2**31: int(self.draft_tokens)}
        return self.draft_schedule
