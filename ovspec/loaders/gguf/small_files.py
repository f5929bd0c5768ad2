"""What a GGUF file says besides its tensors, as the small files of a folder in transformers' layout."""

from pathlib import Path

from ovspec.loaders.gguf.file import GgufFile
from ovspec.loaders.gguf.tensors import checkpoint_of
from ovspec.loaders.gguf.tokenizer import write_tokenizer
from ovspec.utils.files import write_json


def write_small_files(path: Path, folder: Path) -> None:
    file = GgufFile(path)
    config = checkpoint_of(file).config
    write_tokenizer(file, folder)
    origin = {"name": file.get("general.name"), "weight_type": file.weight_type}
    write_json(folder / "config.json", config | {"gguf": origin})
