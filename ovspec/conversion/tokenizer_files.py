"""The files beside a graph: its configs, and its tokenizer for ovspec and for other OpenVINO tools."""

import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import openvino as ov

from ovspec.bundles.origin import Origin
from ovspec.errors import last_line
from ovspec.text.codec import OPENVINO_FILES
from ovspec.utils.files import read_optional_json, write_json
from ovspec.utils.quiet import quietly

log = logging.getLogger("ovspec")

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
_NOT_COPIED = ("auto_map", "_name_or_path")  # code that the bundle does not have, and a path
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def has_tokenizer_files(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def copy_tokenizer(origin: Origin, output: Path) -> None:
    """Byte for byte, since transformers rebuilds a tokenizer as the class that its config names.

    An adapter that was saved with a tokenizer or a template was trained with those.
    """
    for source in filter(None, (origin.source, origin.lora)):
        folder = source.small_files()
        if read_optional_json(folder / "tokenizer_config.json").get("chat_template"):
            (output / "chat_template.jinja").unlink(missing_ok=True)  # the base's, which would win
        for name in _TOKENIZER_FILES:
            if (folder / name).is_file():
                shutil.copyfile(folder / name, output / name)


def write_configs(config: Mapping[str, Any], output: Path) -> None:
    write_json(output / "config.json", {key: value for key, value in config.items() if key not in _NOT_COPIED})
    if not (output / "generation_config.json").is_file():
        token_ids = {key: config[key] for key in _TOKEN_IDS if config.get(key) is not None}
        write_json(output / "generation_config.json", token_ids)


def add_openvino_tokenizer(folder: Path) -> None:
    """ovspec does not read these files, and so a tokenizer that cannot be converted is no reason to fail."""
    if all((folder / name).is_file() for name in OPENVINO_FILES):
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that it found no PyTorch
    try:
        with quietly():
            from openvino_tokenizers import convert_tokenizer
            from transformers import PreTrainedTokenizerFast

            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left", truncation_side="left")
            converted = convert_tokenizer(tokenizer, with_detokenizer=True)
    except Exception as error:  # the converter raises many kinds
        log.warning("The bundle has no tokenizer for other OpenVINO tools: %s", last_line(error))
        return
    for model, name in zip(converted, ("openvino_tokenizer.xml", "openvino_detokenizer.xml"), strict=True):
        ov.save_model(model, folder / name)
