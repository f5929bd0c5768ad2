"""What the NPU plugin's LLM pipeline cannot run. ovspec writes a stateless graph of such a model, if it builds it."""

from pathlib import Path

from ovspec.architectures.registry import ARCHITECTURES
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.description import read_description, read_model
from ovspec.bundles.layout import attends_by_position, has_recurrent_state, is_exported
from ovspec.errors import DeviceError
from ovspec.graph.ops import Attention, Convolution, DeltaRule, Experts
from ovspec.loaders.checkpoint import read_config, text_model_type


def needs_stateless_graph(folder: Path) -> bool:
    model = read_model(folder)
    if model is None:
        return False
    if model.head:
        return model.head.kind in ("mtp", "assistant")
    has_softcap = any(op.softcap for op in model.ops_of(Attention))
    return has_softcap or any(isinstance(op, Convolution | DeltaRule | Experts) for op in model.ops)


def check_runs_on_npu(folder: Path) -> None:
    """Of a decoder, exported or not. A config shows most of it, so that it can be refused before any download."""
    config = ModelConfig(folder)
    is_known = text_model_type(read_config(folder)) in ARCHITECTURES
    if read_description(folder) if is_exported(folder) else is_known:
        return
    if has_recurrent_state(folder) if is_exported(folder) else config.lists_recurrent_layers:
        cause = "has recurrent layers, whose state the NPU plugin cannot roll back"
    elif config.raw.get("num_experts"):  # it fails to compile them, and in the emulation takes memory without end
        cause = "is a mixture of experts, which the NPU plugin fails to route in an export"
    elif not attends_by_position(folder) if is_exported(folder) else config.raw.get("attn_logit_softcapping"):
        cause = "has attention with ALiBi or a softcap, which counts cached rows. The NPU's padding would upset that"
    else:
        return
    fix = "Convert the original model with `ovspec convert MODEL --device NPU`, or use" if is_known else "Use"
    raise DeviceError(f"This model {cause}. {fix} the CPU or GPU.")
