"""Where a model or head comes from: a folder, or the Hugging Face hub."""

import contextlib
import hashlib
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ovspec.bundles import catalog
from ovspec.bundles.bundle import GRAPH
from ovspec.bundles.manifest import MANIFEST
from ovspec.conversion.export.quiet import quietly
from ovspec.errors import ModelError, last_line
from ovspec.utils import progress
from ovspec.utils.files import PathLike, fingerprint, read_optional_json, shipped

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", GRAPH)
_WEIGHTS = (("model*.safetensors",), ("openvino_*.xml", "openvino_*.bin"), ("pytorch_model*.bin",))
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    name: str  # a hub id or a folder's last part, never a path: bundles record it
    local: Path | None

    @classmethod
    def find(cls, given: PathLike) -> "Source":
        """This touches no network."""
        text, path = str(given), Path(given).expanduser()
        if text.strip() and path.is_dir():
            return cls(path.resolve().name, path / "target" if (path / MANIFEST).is_file() else path)
        if text == catalog.STARTER_HEAD:
            return cls(text, shipped("starter-head"))
        if path.is_file():
            raise ModelError(f"{given} is a file. Give the folder that holds the model.")
        if isinstance(given, str) and _HUB_ID.fullmatch(text):
            return cls(text, None)
        raise ModelError(
            f"There is no model {text!r}: it is not a folder, a Hugging Face id (owner/name) or a name from "
            "`ovspec inspect` or `ovspec cache list`."
        )

    @property
    def short_name(self) -> str:
        recorded = read_optional_json(self.local.parent / MANIFEST).get("source") if self.local else None
        return str(recorded or self.name).rpartition("/")[2]

    @property
    def identity(self) -> str:
        """For naming cache entries."""
        if self.name == catalog.STARTER_HEAD and self.local:
            # By content, since reinstalling the package changes the file's date.
            return hashlib.sha256((self.local / "model.safetensors").read_bytes()).hexdigest()
        return fingerprint(self.local) if self.local else self.name.lower()

    def small_files(self) -> Path:
        """A folder with the config and the tokenizer, so that checks can come before the long download."""
        return self.local or _download(self.name, SMALL_FILES, quiet=True)

    def fetch(self, *, with_code: bool = False) -> Path:
        if self.local:
            return self.local
        progress.log.info("Fetching %s", self.name)  # the hub's client draws its own progress bars
        for weights in _WEIGHTS:
            folder = _download(self.name, [*SMALL_FILES, *weights, *(["*.py"] if with_code else [])])
            if any(folder.glob(weights[-1])):
                return folder
        raise ModelError(f"{self.name} has no weights in safetensors, PyTorch or OpenVINO format.")

    def describe(self, folder: Path) -> dict[str, str | None]:
        if self.local and (self.local.parent / MANIFEST).is_file():
            earlier = read_optional_json(self.local.parent / MANIFEST)
            return {"source": earlier.get("source"), "revision": earlier.get("revision")}
        return {"source": self.name, "revision": None if self.local else folder.name}


def is_exported(folder: Path) -> bool:
    return (folder / GRAPH).is_file()


def check_weights(folder: Path) -> None:
    from safetensors import SafetensorError, safe_open

    files = sorted(folder.glob("*.safetensors"))
    if not files and not any(folder.glob("pytorch_model*.bin")):
        raise ModelError(f"{folder} has no weights (model.safetensors). Download the whole model.")
    shards = read_optional_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    for file in sorted({*files, *(folder / name for name in shards)}):
        try:
            with safe_open(file, "np"):
                continue
        except (SafetensorError, OSError):
            raise ModelError(f"{file} is missing, cut short or damaged. Download it again.") from None


def _download(repo: str, patterns: Sequence[str], *, quiet: bool = False) -> Path:
    import httpx
    from huggingface_hub import errors, snapshot_download

    try:
        with quietly() if quiet or not sys.stderr.isatty() else contextlib.nullcontext():
            return Path(snapshot_download(repo, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        raise ModelError(
            f"{repo} is gated. Accept its terms on its Hugging Face page, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            f"There is no folder and no Hugging Face model called {repo}. Check the name; if it is private, "
            "run `hf auth login`."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx.HTTPError) as error:
        answer = getattr(error.__cause__ or error, "response", None)
        if answer is not None and answer.status_code in (401, 403, 404):
            raise ModelError(
                f"Hugging Face would not serve {repo} (HTTP {answer.status_code}). Check the name; if it is private "
                "or gated, accept its terms and run `hf auth login`."
            ) from None
        raise ModelError(
            f"Cannot download {repo}: Hugging Face is out of reach ({last_line(error.__cause__ or error)[:120]}). "
            "Check the network and proxy, or give a local folder."
        ) from None
