"""What a GGUF file says besides its tensors, as the small files of a folder in transformers' layout."""

from pathlib import Path
from typing import Any

from ovspec.loaders.gguf.file import GgufFile
from ovspec.loaders.gguf.heads import open_head
from ovspec.loaders.gguf.parts import HEAD_ARCHITECTURES
from ovspec.loaders.gguf.tensors import checkpoint_of
from ovspec.loaders.gguf.tokenizer import write_tokenizer
from ovspec.utils.files import write_json

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def write_small_files(path: Path, folder: Path) -> None:
    file = GgufFile(path)
    if file.architecture in HEAD_ARCHITECTURES:
        write_json(folder / "config.json", open_head(path).config)
        return
    config = checkpoint_of(file).config
    with file.checking_values():
        eos_ids = write_tokenizer(file, folder)
        write_json(folder / "generation_config.json", {"eos_token_id": eos_ids} | _sampling(file))
    base_model = file.get("general.base_model.0.repo_url") or file.get("general.base_model.0.name")
    origin = {"name": file.get("general.name"), "base_model": base_model, "weight_type": file.weight_type}
    write_json(folder / "config.json", config | {"gguf": origin})


def _sampling(file: GgufFile) -> dict[str, Any]:
    """The maker's settings. llama.cpp reads a `top_k` below 1 as none, and a temperature of 0 or less as greedy."""
    stated = {name: file.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    settings = {name: value for name, value in stated.items() if value is not None and value > 0}
    is_greedy = stated["temperature"] is not None and "temperature" not in settings
    penalty = {name: value for name, value in settings.items() if name == "repetition_penalty"}
    return penalty if is_greedy or settings == penalty else settings | {"do_sample": True}
