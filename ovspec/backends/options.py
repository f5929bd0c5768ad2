"""The run options that say where and how the models run. `RunOptions` adds those that say how they speculate."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from ovspec.errors import InputError
from ovspec.utils.options import Flag, Options, PathOrName, described, integer, number

MAX_BATCH_SIZE = 256
MAX_THREADS = 256

_DeviceName = Annotated[str, StringConstraints(strip_whitespace=True, to_upper=True)]
_Properties = Mapping[Any, Any]
_DEVICE = described("a name such as CPU, GPU or NPU")


class BackendOptions(Options):
    device: Annotated[_DeviceName, _DEVICE, Flag("DEVICE", "CPU (default), GPU, GPU.1 or NPU.", short="-d")] = "CPU"
    draft_device: Annotated[
        _DeviceName | None, _DEVICE, Flag("DEVICE", "Where the draft runs. Default: with the target.")
    ] = None
    emulate_npu: Annotated[bool, Flag(None, "Run the NPU plugin's path on the CPU.")] = False
    pipeline: Annotated[
        Literal["auto", "stateful", "batching"], Flag("KIND", "auto (default), stateful or batching.")
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "ovspec", "openvino"],
        Flag("KIND", "Who computes on the CPU: auto (default: ovspec where it can), ovspec or openvino."),
    ] = "auto"
    threads: Annotated[int | None, integer(1, MAX_THREADS), Flag("N", "CPU threads. Default: one for each core.")] = (
        None
    )
    exact: Annotated[bool, Flag(None, "f32 arithmetic and cache: the same text on every pipeline, more slowly.")] = (
        False
    )
    ov_config: Annotated[_Properties, Flag("JSON|FILE", "OpenVINO properties for the target.")] = Field(
        default_factory=dict
    )
    draft_ov_config: Annotated[_Properties, Flag("JSON|FILE", "OpenVINO properties for the draft.")] = Field(
        default_factory=dict
    )
    max_context: Annotated[
        int | None, integer(2), Flag("N", "Prompt plus answer. Default: the model's limit; 4096 on the NPU.")
    ] = None
    max_batch_size: Annotated[
        int | None, integer(1, MAX_BATCH_SIZE), Flag("N", "Requests in one pass. Default: 64.")
    ] = None
    cache_tokens: Annotated[
        int | None, integer(1), Flag("N", "The most that the KV cache may hold. Default: a third of free memory.")
    ] = None

    kv_cache: Annotated[
        Literal["auto", "int8"], Flag("TYPE", "auto (default), or int8, which saves up to half of the KV cache.")
    ] = "auto"
    prompt_cache: Annotated[
        PathOrName | None, described("a folder"), Flag("DIR", "Keep the KV cache of prompts here, for later runs.")
    ] = None
    prompt_cache_gb: Annotated[
        int | float | None, number(0, above=True), Flag("GB", "The most that folder may hold. Default: 8.")
    ] = None

    vision_device: Annotated[
        _DeviceName | None, _DEVICE, Flag("DEVICE", "Where images are encoded: CPU or GPU. Default: with the target.")
    ] = None
    max_image_tokens: Annotated[
        int | None, integer(1), Flag("N", "The most tokens that one image may take. Fewer are quicker, and coarser.")
    ] = None

    @property
    def uses_npu(self) -> bool:
        return any(name.startswith("NPU") for name in (self.device, self.draft_device or ""))

    @property
    def limits_batching(self) -> bool:
        return bool(self.max_batch_size or self.cache_tokens)

    @property
    def may_be_refused(self) -> bool:
        """Whether only loading a model shows that it takes these options. Without them, a back end falls back."""
        insists = self.kernels == "ovspec" or self.prompt_cache is not None or self.pipeline != "auto"
        for_images = self.vision_device or self.max_image_tokens
        properties = self.ov_config or self.draft_ov_config
        return bool(insists or for_images or properties or self.limits_batching or self.uses_npu)

    def openvino_flag(self, *, is_draft: bool) -> str | None:
        """The option that asks for OpenVINO's CPU plugin for the target or the draft, if any does."""
        flags = {
            "--kernels openvino": self.kernels == "openvino",
            "--pipeline stateful": self.pipeline == "stateful",
            "--exact": self.exact,
            "--ov-config": self.ov_config and not is_draft,
            "--draft-ov-config": self.draft_ov_config and is_draft,
        }
        return next((flag for flag, is_given in flags.items() if is_given), None)

    def _check_together(self) -> None:
        self._check_cpu_options()
        if (self.vision_device or "").startswith("NPU"):
            raise InputError("Images are encoded on the CPU or GPU. Give one of those to --vision-device.")
        if self.emulate_npu and not self.uses_npu:
            raise InputError("emulate_npu has no effect unless a model runs on the NPU. Add --device NPU.")
        if self.kv_cache == "int8" and self.device.startswith("NPU"):
            raise InputError("The NPU's KV cache is FP16. Drop --kv-cache, or use the CPU or GPU.")
        if self.kv_cache == "int8" and (self.exact or "KV_CACHE_PRECISION" in self.ov_config):
            raise InputError("--exact and KV_CACHE_PRECISION choose the KV cache's type too. Drop that, or --kv-cache.")
        if self.pipeline == "batching" and self.uses_npu:
            raise InputError(
                "The NPU runs one sequence at a time. Leave the pipeline on auto, and requests will queue."
            )
        if self.limits_batching and (self.pipeline == "stateful" or self.uses_npu):
            raise InputError("max_batch_size and cache_tokens belong to the batching pipeline, on a CPU or GPU.")

    def _check_cpu_options(self) -> None:
        if (self.threads or self.kernels == "ovspec") and "CPU" not in (self.device, self.draft_device):
            name = "threads" if self.threads else "kernels"
            raise InputError(f"{name} is for a model on the CPU, and none runs there. Drop it, or use --device CPU.")
        if self.threads and any("INFERENCE_NUM_THREADS" in given for given in (self.ov_config, self.draft_ov_config)):
            raise InputError("threads and INFERENCE_NUM_THREADS set the same thing. Drop one of them.")
        if self.prompt_cache_gb and self.prompt_cache is None:
            raise InputError("prompt_cache_gb has no effect without a folder. Add --prompt-cache DIR.")
        if self.prompt_cache is not None and (self.device != "CPU" or self.openvino_flag(is_draft=False)):
            raise InputError("The prompt cache needs the model on the CPU, on ovspec's kernels. Drop --prompt-cache.")
        flag = self.openvino_flag(is_draft=self.device != "CPU")
        if self.kernels == "ovspec" and flag:
            raise InputError(f"{flag} belongs to OpenVINO's CPU plugin. Drop it, or --kernels ovspec.")
