"""What every format's reader gives: a checkpoint, whose tensors stay in their files until their rows are asked for."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ovspec.errors import ModelError
from ovspec.graph.weights import Weight, format_of

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # of MXFP4: twice E2M1's values

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]  # with no word of quantisation, which the tensors' formats have taken over
    tensors: dict[str, Weight]
    stored_format: str | None = None  # if it is quantised, the name that users know, such as Q4_K_M

    def split_off_mtp(self) -> tuple["Checkpoint", "Checkpoint | None"]:
        """The decoder, and the MTP head that some store beside it."""
        head = {name: weight for name, weight in self.tensors.items() if name.startswith("mtp.")}
        decoder = {name: weight for name, weight in self.tensors.items() if name not in head}
        config = self.config | ({"mtp_num_hidden_layers": 0} if "mtp_num_hidden_layers" in self.config else {})
        mtp = replace(self, config={"model_type": "mtp", "target": config}, tensors=head) if head else None
        return replace(self, config=config, tensors=decoder), mtp

    def tied_if_stored_twice(self) -> "Checkpoint":
        """Without an LM head that is a copy of the embedding. Two that differ do so in the first rows that are read."""
        embedding = self.tensors.get(EMBEDDING)
        lm_head = self.tensors.get(LM_HEAD)
        if not (embedding and lm_head and embedding.size) or embedding.shape != lm_head.shape:
            return self
        equal = (np.array_equal(embedding.floats(rows), lm_head.floats(rows)) for rows in embedding.chunks())
        if embedding is not lm_head and not all(equal):
            return self
        tensors = {name: weight for name, weight in self.tensors.items() if name != LM_HEAD}
        return replace(self, config=self.config | {"tie_word_embeddings": True}, tensors=tensors)


@dataclass(frozen=True)
class StoredTower:
    config: dict[str, Any]  # the whole model's, as far as images need it
    preprocessor: dict[str, Any]
    open: Callable[[], Checkpoint]


def refuse_lfs_pointer(file: Path) -> None:
    """Without Git LFS, `git clone` leaves a few lines of text in place of each large file."""
    with suppress(OSError), file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"{file} is a Git LFS pointer. Run `git lfs pull`, or give the model's Hugging Face id.")


def stored_tensor(name: str, file: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Weight:
    """Its rows are read and not mapped, so that what has been converted does not count as the process's memory."""
    shape = shape or (1,)
    row_items = prod(shape[1:])

    def read_rows(rows: slice) -> np.ndarray:
        values = np.empty((rows.stop - rows.start, *shape[1:]), dtype)
        try:
            with file.open("rb") as stream:
                stream.seek(offset + rows.start * row_items * dtype.itemsize)
                found = stream.readinto(values.reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise ModelError(f"Cannot read {file}: {error.strerror}. Check that it is still there.") from None
        if found != values.nbytes:
            raise ModelError(f"{file} is cut short. Download or copy it again.")
        return values

    return Weight(name, shape, format_of(dtype), read_rows)
