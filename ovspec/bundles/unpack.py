"""The two steps of unpacking: the small files, which are kept in the cache, and the weights, which are not."""

import gc
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ovspec.bundles import room
from ovspec.loaders.gguf.config import read_config
from ovspec.loaders.gguf.file import GgufFile
from ovspec.loaders.gguf.tokenizer import write_tokenizer
from ovspec.loaders.gguf.weights import check_tensors, write_weights
from ovspec.utils import progress
from ovspec.utils.files import read_json, remove_tree, write_json


def write_small_files(path: Path, folder: Path) -> None:
    file = GgufFile(path)
    config = read_config(file)
    check_tensors(file, config)
    write_tokenizer(file, folder)
    origin = {"name": file.get("general.name"), "weight_type": file.weight_type}
    write_json(folder / "config.json", config | {"gguf": origin})


@contextmanager
def unpacked(path: Path, small_files: Path, folder: Path, *, fp32: bool) -> Iterator[Path]:
    """`folder` holds the whole model for as long as the block runs."""
    config = read_json(small_files / "config.json")
    needed = room.parameter_count(config) * room.BYTES_PER_WEIGHT["fp32" if fp32 else "fp16"]
    room.check_disk(folder, needed, f"Unpacking {path.name}", "Free some space, or move the cache with OVSPEC_CACHE.")
    try:
        with progress.stage(f"Unpacking {path.name}"):
            shutil.copytree(small_files, folder)
            write_json(folder / "config.json", config | {"dtype": "float32" if fp32 else "float16"})
            write_weights(GgufFile(path), config, folder, fp32=fp32)
        yield folder
    finally:
        gc.collect()  # Windows cannot delete a file that is still mapped
        remove_tree(folder, ignore_errors=True)
