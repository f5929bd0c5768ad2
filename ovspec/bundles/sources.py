"""Where a model or head comes from: a folder, a GGUF file, or the Hugging Face hub."""

import contextlib
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovspec.bundles import cache, catalog, staging
from ovspec.bundles.layout import EMBEDDING_GRAPH, GRAPH, LANGUAGE_GRAPH, MTP_GRAPH, is_exported
from ovspec.bundles.manifest import MANIFEST
from ovspec.errors import ModelError, last_line
from ovspec.loaders.gguf.parts import parts_of
from ovspec.utils import progress
from ovspec.utils.files import PathLike, digest, fingerprint, read_optional_json, shipped
from ovspec.utils.quiet import quietly
from ovspec.utils.version import __version__

_GRAPHS = (GRAPH, LANGUAGE_GRAPH, EMBEDDING_GRAPH, MTP_GRAPH)
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", *_GRAPHS)
_OPENVINO_TOKENIZER = "openvino_*tokenizer.*"
_WEIGHTS = (
    ("model*.safetensors",),
    (_OPENVINO_TOKENIZER, *(name.replace(".xml", ".bin") for name in _GRAPHS)),
    ("pytorch_model*.bin",),
)
_GGUF_ENDING = re.compile(r"([-._](UD-)?(I?Q\d\w*|B?FP?(16|32)))?(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    name: str  # a hub id or a folder's last part, never a path: bundles record it
    local: Path | None
    gguf: Path | None = None

    @classmethod
    def find(cls, given: PathLike) -> "Source":
        """This touches no network."""
        text, path = str(given), Path(given).expanduser()
        if text.strip() and path.is_dir():
            return cls(path.resolve().name, path / "target" if (path / MANIFEST).is_file() else path)
        if text == catalog.STARTER_HEAD:
            return cls(text, shipped("starter-head"))
        if path.is_file() and _is_gguf(path):
            return cls(path.name, None, path)
        if path.suffix.lower() == ".gguf":
            raise ModelError(f"{given} is missing or not a GGUF file. Check the path, or download the file again.")
        if path.is_file():
            raise ModelError(f"{given} is a file. Give the folder that holds the model.")
        if isinstance(given, str) and _HUB_ID.fullmatch(text):
            return cls(text, None)
        raise ModelError(
            f"There is no model {text!r}: it is not a folder, a GGUF file, a Hugging Face id (owner/name) or a name "
            f"from `ovspec inspect` or `ovspec cache list`.{catalog.suggestion(text)}"
        )

    @property
    def is_remote(self) -> bool:
        return not (self.local or self.gguf)

    @property
    def short_name(self) -> str:
        recorded = read_optional_json(self.local.parent / MANIFEST).get("source") if self.local else None
        return _GGUF_ENDING.sub("", str(recorded or self.name).rpartition("/")[2])

    @property
    def identity(self) -> str:
        """For naming cache entries."""
        if self.name == catalog.STARTER_HEAD and self.local:
            # By content, since reinstalling the package changes the file's date.
            return hashlib.sha256((self.local / "model.safetensors").read_bytes()).hexdigest()
        if self.gguf:
            statuses = {part.resolve(): part.stat() for part in parts_of(self.gguf) if part.is_file()}
            return digest(*((part, status.st_size, status.st_mtime_ns) for part, status in statuses.items()))
        return fingerprint(self.local) if self.local else self.name.lower()

    def small_files(self) -> Path:
        """A folder with the config and the tokenizer, so that checks can come before the long download."""
        if self.local:
            return self.local
        require_export_libraries()
        if self.gguf:
            return self._gguf_small_files(self.gguf)
        folder = _download(self.name, SMALL_FILES, quiet=True)
        if is_exported(folder) and not (folder / "tokenizer.json").is_file():
            return _download(self.name, [_OPENVINO_TOKENIZER], quiet=True)
        return folder

    def _gguf_small_files(self, file: Path) -> Path:
        from ovspec.bundles.unpack import write_small_files

        folder = cache.root() / "gguf" / digest(__version__, self.identity)
        with staging.locked(folder):
            if not folder.is_dir():
                with staging.staged(folder) as partial, progress.stage(f"Reading {self.name}"):
                    write_small_files(file, partial)
        return folder

    @contextlib.contextmanager
    def whole(self, scratch: Path, *, fp32: bool, with_code: bool = False) -> Iterator[Path]:
        """A folder with the weights too. A GGUF file is unpacked into `scratch`, which is deleted afterwards."""
        if self.gguf is None:
            yield self.fetch(with_code=with_code)
            return
        from ovspec.bundles.unpack import unpacked

        with unpacked(self.gguf, self.small_files(), scratch, fp32=fp32) as folder:
            yield folder

    def fetch(self, *, with_code: bool = False) -> Path:
        if self.local:
            return self.local
        if self.gguf:
            raise ModelError(f"{self.name} is a GGUF file, and a head must be a folder or a Hugging Face id.")
        progress.log.info("Fetching %s", self.name)  # the hub's client draws its own progress bars
        for weights in _WEIGHTS:
            folder = _download(self.name, [*SMALL_FILES, *weights, *(["*.py"] if with_code else [])])
            if any(any(folder.glob(pattern)) for pattern in weights if pattern != _OPENVINO_TOKENIZER):
                return folder
        raise ModelError(f"{self.name} has no weights in safetensors, PyTorch or OpenVINO format.")

    def describe(self, folder: Path) -> dict[str, str | None]:
        if self.local and (self.local.parent / MANIFEST).is_file():
            earlier = read_optional_json(self.local.parent / MANIFEST)
            return {"source": earlier.get("source"), "revision": earlier.get("revision")}
        return {"source": self.name, "revision": folder.name if self.is_remote else None}


def require_export_libraries() -> None:
    if missing := [
        name for name in ("torch", "optimum", "nncf", "huggingface_hub", "gguf") if not importlib.util.find_spec(name)
    ]:
        raise ModelError(
            f"Converting and training need {missing[0]}, which the slim install leaves out. Install ovspec with all "
            "its dependencies, or convert on another machine and run a copy of that bundle with -m."
        )


def _is_gguf(file: Path) -> bool:
    """By its first bytes, since Ollama's files have no ending."""
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return stream.read(4) == b"GGUF"
    return False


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
            f"run `hf auth login`.{catalog.suggestion(repo)}"
        ) from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx.HTTPError) as error:
        answer = getattr(error.__cause__ or error, "response", None)
        if answer is not None and answer.status_code in (401, 403, 404):
            raise ModelError(
                f"Hugging Face would not serve {repo} (HTTP {answer.status_code}). Check the name; if it is private "
                f"or gated, accept its terms and run `hf auth login`.{catalog.suggestion(repo)}"
            ) from None
        raise ModelError(
            f"Cannot download {repo}: Hugging Face is out of reach ({last_line(error.__cause__ or error)[:120]}). "
            "Check the network and proxy, or give a local folder."
        ) from None
