"""What GGUF files' names say: which are the parts of one model, and which model has which type."""

import contextlib
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath, PurePosixPath
from typing import TypeVar

MAGIC = b"GGUF"

_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_NAME = re.compile(
    r"(?P<model>.*?)((^|[-._])(?P<type>(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|[MN][XV]FP4\w*)))?(-\d{5}-of-\d{5})?\.gguf",
    re.IGNORECASE,
)
# What is published beside a model: a vision projector, the quantiser's statistics, and draft heads.
_NO_MODEL = re.compile(r"mmproj|(^|[-._])imatrix(\.gguf)?$|^imatrix|^(mtp|eagle3|dflash)-", re.IGNORECASE)
HEAD_ARCHITECTURES = ("eagle3", "dflash", "gemma4-assistant")
SIDECAR_ARCHITECTURES = ("clip", *HEAD_ARCHITECTURES)
_DEFAULT_TYPES = ("Q4_K_M", "Q8_0")  # as in llama.cpp
_MMPROJ = re.compile(r"mmproj[-._](?!gguf)|[-._]?mmproj", re.IGNORECASE)
_MMPROJ_TYPES = ("F16", "BF16", "F32")  # best first

_Path = TypeVar("_Path", bound=PurePath)


def is_gguf(file: Path) -> bool:
    """By its first bytes, since Ollama's files have no ending."""
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return stream.read(len(MAGIC)) == MAGIC
    return False


def parts_of(path: _Path) -> list[_Path]:
    """From the name of any one."""
    if not (split := _PART.search(path.name)):
        return [path]
    stem = path.name[: split.start()]
    count, ending = split.groups()
    return [path.with_name(f"{stem}-{number:05}-of-{count}{ending}") for number in range(1, int(count) + 1)] or [path]


def model_name(file_name: str) -> str:
    """Without the type, the part's number and the ending."""
    parts = _NAME.fullmatch(file_name)
    return (parts and parts["model"]) or file_name


def models_by_tag(names: Iterable[str]) -> dict[str, str]:
    """The first part of each model among a repository's files, by its type, or by its path if that is not enough."""
    firsts = {str(parts_of(PurePosixPath(name))[0]) for name in names if name.lower().endswith(".gguf")}
    types = {name: _type_of(name) for name in sorted(firsts) if not _NO_MODEL.search(PurePosixPath(name).name)}
    taken = list(types.values())
    return {kind if kind and taken.count(kind) == 1 else name: name for name, kind in types.items()}


def _type_of(name: str) -> str:
    parts = _NAME.fullmatch(PurePosixPath(name).name)
    return (parts["type"] or "").upper() if parts else ""


def choose_model(names: Collection[str], tag: str | None) -> list[str]:
    """The parts of the one model that `tag` means, or none."""
    models = models_by_tag(names)
    if tag in names:  # a head too, by its whole name
        found = [str(tag)]
    elif tag is None:
        usual = [models[kind] for kind in _DEFAULT_TYPES if kind in models]
        found = usual[:1] or list(models.values())
    else:
        found = [name for key, name in models.items() if tag.lower() in (key.lower(), name.lower())]
        if not found:
            word = re.compile(rf"(^|[-./_]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
            found = [name for name in models.values() if word.search(name)]
    return [str(part) for part in parts_of(PurePosixPath(found[0]))] if len(found) == 1 else []


def choose_mmproj(names: Collection[str], model_file: str, *, holds_one_model: bool) -> list[str]:
    """The vision tower for a model, among the files beside it, or none. Beside other models, it must name this one."""
    model = model_name(model_file).lower()
    towers = [name for name in names if _MMPROJ.search(name) and name.lower().endswith(".gguf")]
    chosen = [name for name in towers if model_name(_MMPROJ.sub("", name)).lower().strip("-._") == model]
    if not chosen and (holds_one_model or len({model_name(name) for name in models_by_tag(names).values()}) <= 1):
        chosen = towers

    def rank(name: str) -> tuple[int, str]:
        kind = _type_of(_MMPROJ.sub("", name))
        return _MMPROJ_TYPES.index(kind) if kind in _MMPROJ_TYPES else len(_MMPROJ_TYPES), name

    return sorted(chosen, key=rank)[:1]
