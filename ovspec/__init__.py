"""Eagle3 speculative decoding on OpenVINO. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ovspec import _telemetry
from ovspec.errors import ContextLengthError, DeviceError, InferenceError, InputError, ModelError, OvspecError
from ovspec.utils.version import __version__ as __version__

_telemetry.disable()

if TYPE_CHECKING:
    from ovspec.api import Engine, Pipeline
    from ovspec.chat.tools.definitions import ToolCall, ToolCallDelta
    from ovspec.conversion.convert import convert
    from ovspec.embedding.embedder import Embedder
    from ovspec.pipelines.request import Request
    from ovspec.pipelines.results import Chunk, Result, Step
    from ovspec.pipelines.session import Session
    from ovspec.pipelines.stats import Stats
    from ovspec.pipelines.stream import Stream
    from ovspec.sampling.sampler import TokenLogprob
    from ovspec.sampling.watermark import Detection, detect
    from ovspec.training.run import train

# Imported on first use, so that `ovspec --help` and bad input do not wait for OpenVINO.
_LAZY = {
    "Engine": "ovspec.api",
    "Pipeline": "ovspec.api",
    "Embedder": "ovspec.embedding.embedder",
    "convert": "ovspec.conversion.convert",
    "Request": "ovspec.pipelines.request",
    "Chunk": "ovspec.pipelines.results",
    "Result": "ovspec.pipelines.results",
    "Stats": "ovspec.pipelines.stats",
    "Step": "ovspec.pipelines.results",
    "Session": "ovspec.pipelines.session",
    "Stream": "ovspec.pipelines.stream",
    "ToolCall": "ovspec.chat.tools.definitions",
    "ToolCallDelta": "ovspec.chat.tools.definitions",
    "TokenLogprob": "ovspec.sampling.sampler",
    "Detection": "ovspec.sampling.watermark",
    "detect": "ovspec.sampling.watermark",
    "train": "ovspec.training.run",
}

__all__ = [
    "Chunk",
    "ContextLengthError",
    "Detection",
    "DeviceError",
    "Embedder",
    "Engine",
    "InferenceError",
    "InputError",
    "ModelError",
    "OvspecError",
    "Pipeline",
    "Request",
    "Result",
    "Session",
    "Stats",
    "Step",
    "Stream",
    "TokenLogprob",
    "ToolCall",
    "ToolCallDelta",
    "convert",
    "detect",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ovspec' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
