"""Which models a model was made from, as far as its own files say."""

from contextlib import suppress
from pathlib import Path

from ovspec.utils.files import read_optional_json

MODEL_CARD = "README.md"


def base_models(folder: Path) -> list[str]:
    """From a folder of small files: what its card names, and then what its config or GGUF file does."""
    config = read_optional_json(folder / "config.json")
    gguf = config["gguf"] if isinstance(config.get("gguf"), dict) else {}
    names = [*_from_card(folder / MODEL_CARD), gguf.get("name"), gguf.get("base_model"), config.get("_name_or_path")]
    # Only a path's last part, since a bundle records these.
    return [name.replace("\\", "/").rstrip("/").rpartition("/")[2] for name in names if name and isinstance(name, str)]


def _from_card(file: Path) -> list[object]:
    """Cards are written by hand, so one that cannot be read only names nothing."""
    import yaml

    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError, yaml.YAMLError):
        _, header, _ = file.read_text(encoding="utf-8-sig", errors="replace").split("---", 2)
        named = yaml.safe_load(header)["base_model"]
        return named if isinstance(named, list) else [named]
    return []
