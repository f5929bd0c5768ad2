"""The optional parts of an install, and the line that adds one."""

import importlib.util
import sys

from ovspec.errors import ModelError

_MODULES = {"export": ("torch", "optimum"), "train": ("torch",)}


def require_extra(extra: str, purpose: str) -> None:
    if all(importlib.util.find_spec(module) for module in _MODULES[extra]):
        return
    # By its full path, since pip takes the extra from the installed ovspec only in this very environment.
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    raise ModelError(
        f"{purpose} needs ovspec's `{extra}` extra, which brings PyTorch. Install it with\n"
        f'  {python} -m pip install "ovspec[{extra}]"\n'
        f'or, in a clone of ovspec, with: pip install ".[{extra}]"'
    )


def has_converter() -> bool:
    return importlib.util.find_spec("huggingface_hub") is not None


def require_converter() -> None:
    if not has_converter():
        raise ModelError(
            "Converting needs libraries that the slim install leaves out. In a clone of ovspec, add them with: "
            "pip install . Or convert on another machine, and run a copy of that bundle with -m."
        )
