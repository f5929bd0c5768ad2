"""What the NPU cannot run. A config shows most of it, so it is refused before any download."""

from pathlib import Path

from ovspec.bundles.config import ModelConfig
from ovspec.bundles.layout import attends_by_position, has_recurrent_state, is_exported
from ovspec.errors import DeviceError

NOT_ON_NPU = ("dflash", "mtp")  # drafters whose inputs the plugin does not know


def check_runs_on_npu(folder: Path) -> None:
    """Of a decoder, exported or not."""
    config = ModelConfig(folder)
    if has_recurrent_state(folder) if is_exported(folder) else config.lists_recurrent_layers:
        cause = "has recurrent layers, whose state the NPU cannot roll back"
    elif config.raw.get("num_experts"):  # it fails to compile them, and in the emulation takes memory without end
        cause = "is a mixture of experts, which the NPU plugin fails to route in ovspec's graphs"
    elif not attends_by_position(folder) if is_exported(folder) else config.raw.get("attn_logit_softcapping"):
        cause = "has attention with ALiBi or a softcap, which counts cached rows. The NPU's padding would upset that"
    else:
        return
    raise DeviceError(f"This model {cause}. Use the CPU or GPU.")
