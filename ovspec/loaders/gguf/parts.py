"""The files of a split GGUF model, known from the name of any one."""

import re
from pathlib import Path

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def parts_of(path: Path) -> list[Path]:
    if not (split := _PART.search(path.name)):
        return [path]
    stem = path.name[: split.start()]
    return [path.with_name(f"{stem}-{number:05}-of-{split[1]}.gguf") for number in range(1, int(split[1]) + 1)]
