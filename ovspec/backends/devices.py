"""Which devices there are, and the properties that a model is compiled with on each."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import openvino as ov

from ovspec.backends.options import BackendOptions
from ovspec.errors import DeviceError
from ovspec.utils.core import core

_DRIVER_HELP = {
    "NPU": "Install Intel's NPU driver (docs/devices.md), use --device CPU, or add --emulate-npu to try its path.",
    "GPU": "Install Intel's graphics driver with OpenCL (see docs/devices.md), or use --device CPU.",
    "CPU": "Reinstall the openvino package.",
}


def available_devices() -> dict[str, str]:
    return {name: str(core().get_property(name, "FULL_DEVICE_NAME")) for name in core().available_devices}


@dataclass(frozen=True)
class Device:
    name: str
    emulated: bool = False
    exact: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)
    threads: int | None = None  # of the CPU

    @property
    def kind(self) -> str:
        return self.name.partition(".")[0]

    def __str__(self) -> str:
        return "NPU (emulated on the CPU)" if self.emulated else self.name

    def hardware(self) -> str:
        return str(core().get_property("CPU" if self.emulated else self.name, "FULL_DEVICE_NAME")).strip()

    def check(self) -> None:
        if not re.fullmatch(r"CPU|(GPU|NPU)(\.\d+)?", self.name):
            raise DeviceError(f"There is no kind of device called {self.name!r}. Use CPU, GPU, GPU.1 or NPU.")
        if self.exact and self.kind == "NPU" and not self.emulated:
            raise DeviceError("An NPU computes in FP16 only, so it cannot be exact. Drop --exact, or use the CPU.")
        if self.name == "CPU" or self.emulated:
            return
        present = core().available_devices
        # A lone GPU is listed without its index, and the first of several answers to the bare name.
        if not {self.name, f"{self.name}.0", self.name.removesuffix(".0")} & set(present):
            raise DeviceError(
                f"No {self.name} was found; OpenVINO sees {', '.join(present)}. {_DRIVER_HELP[self.kind]}"
            )

    @property
    def picks_tokens(self) -> bool:
        """Whether argmax belongs in the graph. The CPU's logits need no copy, and NumPy scans them faster."""
        return self.kind == "GPU"

    @property
    def may_be_npu_3720(self) -> bool:
        """Meteor and Arrow Lake's, whose compiler needs workarounds. An NPU of unknown kind gets them too."""
        platform = self.overrides.get("NPU_PLATFORM")
        if platform is None and not self.emulated:
            with contextlib.suppress(RuntimeError):
                platform = core().get_property(self.name, "DEVICE_ARCHITECTURE")
        return not re.search(r"[4-9]\d{3}", str(platform))

    @property
    def quantises_cache(self) -> bool:
        precisions = [value for name, value in self.overrides.items() if str(name).endswith("_CACHE_PRECISION")]
        names = [value.to_string() if isinstance(value, ov.Type) else str(value) for value in precisions]
        return any(name.lower() in ("u8", "i8", "u4", "i4") for name in names)

    @property
    def compresses_state(self) -> bool:
        """Whether a stateful model's cache cannot be written back, as a GPU's cannot once it is in integers."""
        return self.kind == "GPU" and self.quantises_cache

    @property
    def computes_in_fp16(self) -> bool:
        if self.kind == "NPU":
            return True  # the emulation runs the graph that the hardware would get
        hint = self.properties().get("INFERENCE_PRECISION_HINT")
        if hint is None:
            return self.kind == "GPU" or core().get_property("CPU", "INFERENCE_PRECISION_HINT") == ov.Type.f16
        return hint in ("f16", "FP16", ov.Type.f16)

    def properties(self) -> dict[str, Any]:
        chosen: dict[str, Any] = {}
        if self.kind != "NPU":
            # The default u8 cache moves logits a hundred times more than f16 does.
            chosen = {"PERFORMANCE_HINT": "LATENCY", "KV_CACHE_PRECISION": "f16"}
        if self.exact:
            chosen |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
        if self.exact or self.emulated:  # the CPU's dynamic quantisation is no part of what is emulated
            chosen["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
        if self.threads and self.kind == "CPU":
            chosen["INFERENCE_NUM_THREADS"] = self.threads
        return chosen | dict(self.overrides)


def devices_of(options: BackendOptions) -> tuple[Device, Device]:
    """The target's and the draft's."""

    def device(name: str, overrides: Mapping[str, Any]) -> Device:
        is_emulated = options.emulate_npu and name.startswith("NPU")
        return Device(name, is_emulated, options.exact, overrides, options.threads)

    draft_name = options.draft_device or options.device
    cache = {"KV_CACHE_PRECISION": "u8"} if options.kv_cache == "int8" else {}
    return device(options.device, {**options.ov_config, **cache}), device(draft_name, options.draft_ov_config)


def vision_device_of(options: BackendOptions) -> Device:
    name = options.vision_device or ("CPU" if options.device.startswith("NPU") else options.device)
    return Device(name, exact=options.exact, threads=options.threads)
