"""The tiny bundles of `check_gpu.py`. Making them needs PyTorch and the tests' helpers; running them needs neither."""

import sys
import tempfile
from pathlib import Path

import ovspec

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import support

# Heads are as wide as a real model's, since the plugin picks its attention kernels by that.
_WIDTH, _HEAD_SIZE, _LAYERS = 128, 64, 3


def write_bundle(folder: Path, family: str, weight_format: str) -> None:
    """A target and an Eagle3 head, with random weights."""
    sizes = {"hidden_size": _WIDTH, "head_dim": _HEAD_SIZE}
    with tempfile.TemporaryDirectory() as scratch:
        model = support.write_model(Path(scratch, "model"), family, num_hidden_layers=_LAYERS, **sizes)
        tensors = support.head_tensors(_WIDTH, _WIDTH, _HEAD_SIZE)
        head = support.write_head(Path(scratch, "head"), support.head_config(**sizes), tensors)
        ovspec.convert(model, folder, eagle3=head, hidden_layers=list(range(_LAYERS)), weight_format=weight_format)
