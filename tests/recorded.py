"""Tiny checkpoints of a family that the tests' transformers lacks. `workflows/record_gemma4.py` records them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FOLDER = Path(__file__).with_name("recordings")
GGUF_FILES = FOLDER / "gguf.zip"  # from workflows/record_gguf.py
GGUF_HEADS = FOLDER / "gguf-heads.zip"  # likewise
GEMMA4_EXPORT = FOLDER / "gemma4-export.zip"  # from workflows/record_gemma4_export.py
TEXT = np.random.default_rng(0).integers(3, 399, 90).tolist()
ROWS = slice(None, None, 11)  # whose logits are recorded
ASSISTANT_PROMPT = 20  # tokens of it. The next two stand for drafts


def write_checkpoint(folder, name):
    recording = json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))
    random = np.random.RandomState(0)  # whose numbers NumPy promises never to change
    tensors = {
        name: random.normal(0, 0.15, shape) if len(shape) > 1 else random.uniform(0.4, 1.1, shape)
        for name, shape in recording["shapes"].items()
    }
    folder.mkdir(exist_ok=True)
    save_file({name: values.astype(np.float32) for name, values in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(recording["config"]), encoding="utf-8")
    return folder


def logits(name):
    return np.load(FOLDER / f"{name}.npy")
