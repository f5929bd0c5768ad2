"""Downloads chosen files of a Hugging Face repository, or finds them in the hub's cache, and says why if it cannot."""

import contextlib
import errno
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from ovspec.bundles import catalog, room
from ovspec.errors import InputError, ModelError, OvspecError, last_line
from ovspec.utils import progress
from ovspec.utils.quiet import quietly

# From the names of a repository's files to those that are wanted. It gives none if what it looks for is not there.
Choose = Callable[[list[str]], list[str]]

_FREE_SPACE = "Free some space, or move the hub's cache with HF_HOME."
_REFUSALS = (401, 403, 404)
_SMALL_FILES_AT_ONCE = 8


class HubRepo:
    """One revision of it: the one that is given, or else the newest when it is first asked."""

    def __init__(self, name: str, revision: str | None = None, tag: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self.tag = tag  # which of its GGUF files is meant: a type, or a path
        self.is_listed = False  # whether the hub has said which files there are. Until then, only the cache is known
        self.gguf_architecture: str | None = None  # of one of its GGUF files, once it is listed
        self._was_pinned = revision is not None

    @property
    def folder(self) -> Path:
        """Where `fetch` has put the files."""
        return self._cache / "snapshots" / str(self.revision)

    def fetch(self, choose: Choose, *, small: bool = False) -> list[str]:
        """Returns the names that were chosen, whose files are all in `folder` by then."""
        if self._was_pinned and not self.is_listed and (names := self._cached(choose)):
            return names
        if isinstance(self._listing, OvspecError):
            if names := self._cached(choose):
                return names
            raise self._listing
        names = choose(list(self._listing))
        if absent := [name for name in names if name not in self._listing]:
            raise ModelError(f"{self.name} lacks {absent[0]}, so its upload is not complete. Use another repository.")
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            size = sum(self._listing[name] for name in missing)
            room.check_disk(self._cache, size, f"Downloading {self.name}", _FREE_SPACE)
            self._download(missing, small=small)
        if names and not self._was_pinned:
            self._note_newest()
        return names

    @property
    def _cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"models--{self.name.replace('/', '--')}"

    @cached_property
    def _listing(self) -> dict[str, int] | OvspecError:
        """Each file's size. A failure is kept too, so that a network that is down is waited for only once."""
        from huggingface_hub import HfApi, constants

        try:
            with self._explained():
                timeout = constants.HF_HUB_ETAG_TIMEOUT
                info = HfApi().model_info(self.name, revision=self.revision, timeout=timeout, files_metadata=True)
        except OvspecError as error:
            return error
        self.revision = info.sha
        self.is_listed = True
        self.gguf_architecture = (info.gguf or {}).get("architecture")
        return {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def _cached(self, choose: Choose) -> list[str]:
        newest = self._cache / "refs" / "main"
        if self.revision is None and newest.is_file():
            self.revision = newest.read_text(encoding="utf-8").strip()
        present = [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*") if file.is_file()]
        names = choose(sorted(present))
        return names if set(names) <= set(present) else []

    def _note_newest(self) -> None:
        """As the hub's client does when it is given no revision. That is how the files are found offline."""
        with contextlib.suppress(OSError):  # a shared cache may be read-only
            (self._cache / "refs").mkdir(exist_ok=True)
            (self._cache / "refs" / "main").write_text(str(self.revision), encoding="utf-8")

    def _download(self, names: list[str], *, small: bool) -> None:
        from huggingface_hub import hf_hub_download

        def download(name: str) -> None:
            hf_hub_download(self.name, name, revision=self.revision)

        if small:
            with self._explained(), quietly(), ThreadPoolExecutor(_SMALL_FILES_AT_ONCE) as pool:
                list(pool.map(download, names))
            return
        progress.log.info("Fetching %s", self.name)  # the hub's client draws its own progress bars
        with self._explained(), contextlib.nullcontext() if sys.stderr.isatty() else quietly():
            for name in names:
                download(name)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client has several HTTP libraries under it, each with errors of its own
            raise self._explanation(error) from None

    def _explanation(self, error: BaseException) -> OvspecError:
        from huggingface_hub import errors

        repo = self.name
        causes = _causes(error)
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            return ModelError(f"{repo} is gated. Accept its terms on its Hugging Face page, then run `hf auth login`.")
        if isinstance(error, errors.RevisionNotFoundError):
            return ModelError(f"{repo} no longer has the revision {self.revision}. Convert the model again.")
        if isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)):
            return ModelError(
                f"There is no folder and no Hugging Face model called {repo}. Check the name; if it is private, "
                f"run `hf auth login`.{catalog.suggestion(repo)}"
            )
        if any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in causes):
            return ModelError(
                f"Cannot download {repo}: HF_HUB_OFFLINE forbids the network, and the hub's cache lacks some of its "
                "files. Unset that variable, or give a local folder."
            )
        for cause in causes:
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status in _REFUSALS:
                return ModelError(
                    f"Hugging Face would not serve {repo} (HTTP {status}). Check the name; if it is private "
                    f"or gated, accept its terms and run `hf auth login`.{catalog.suggestion(repo)}"
                )
            if _is_full_disk(cause):
                return InputError(f"The disk filled up while downloading {repo} to {self._cache}. {_FREE_SPACE}")
            if isinstance(cause, OSError) and cause.filename:
                return InputError(
                    f"Cannot download {repo} to {cause.filename}: {cause.strerror}. Set HF_HOME to another folder."
                )
        reason = last_line(error.__cause__ or error)[:120]
        return ModelError(
            f"Cannot download {repo}: Hugging Face is out of reach, or the connection was lost ({reason}). "
            "Check the network and proxy and try again, or give a local folder."
        )


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *(_causes(error.__cause__) if error.__cause__ else ())]


def _is_full_disk(error: BaseException) -> bool:
    """The Xet client passes the system's error on only as text. 112 is Windows's."""
    is_in_text = any(f"os error {code})" in str(error) for code in (errno.ENOSPC, 112))
    return is_in_text or getattr(error, "errno", None) == errno.ENOSPC
