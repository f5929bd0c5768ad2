"""Keeps the libraries beneath ovspec from sending usage data."""

import os
import sys


def disable() -> None:
    """Switch telemetry off for this process, without touching the user's own settings."""
    # OpenVINO and NNCF both fall back to a silent stub when this package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    os.environ.setdefault("NNCF_CI", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
