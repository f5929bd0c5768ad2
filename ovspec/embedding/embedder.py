"""`Embedder`: vectors for texts, and scores for texts against a query."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ovspec.backends.devices import devices_of
from ovspec.backends.options import BackendOptions
from ovspec.embedding.model import RetrievalModel
from ovspec.embedding.processor import Job, RetrievalProcessor, default_length
from ovspec.embedding.runner import BatchRunner
from ovspec.embedding.tokens import TextOrIds
from ovspec.utils.files import PathLike
from ovspec.utils.validation import check_integer, check_type


class Embedder:
    """An embedding model or a reranker, from a folder or a Hugging Face id. Threads can share one."""

    def __init__(
        self,
        model: PathLike,
        device: str = "CPU",
        *,
        max_length: int | None = None,
        exact: bool = False,
        threads: int | None = None,
        ov_config: Mapping[str, Any] | None = None,
        emulate_npu: bool = False,
    ) -> None:
        options = BackendOptions(
            device=device, exact=exact, threads=threads, ov_config=ov_config or {}, emulate_npu=emulate_npu
        )
        target, _ = devices_of(options)
        target.check()
        found = RetrievalModel.open(model)
        check_integer("max_length", max_length, 1, found.max_positions)
        self.max_length = int(max_length or default_length(found, target))
        self._processor = RetrievalProcessor(found, self.max_length)
        self._runner = BatchRunner(found, target, self.max_length)
        self.task = self._processor.task
        self.prompts = self._processor.prompts
        self.dimensions = self._processor.dimensions

    def embed(
        self,
        texts: str | Iterable[TextOrIds],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        truncate: bool = False,
    ) -> np.ndarray:
        """A row of float32 for each text or list of token ids. A lone text gives a lone vector."""
        job = self._processor.embed(
            texts,
            prompt_name=prompt_name,
            prompt=prompt,
            dimensions=dimensions,
            normalize=normalize,
            truncate_to=self._length_if(truncate),
        )
        vectors = self._run(job)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(
        self, query: str, texts: Iterable[str], *, prompt: str | None = None, truncate: bool = False
    ) -> np.ndarray:
        """A score for each text, in their order. The higher it is, the better the text answers the query."""
        return self._run(self._processor.rerank(query, texts, prompt=prompt, truncate_to=self._length_if(truncate)))

    def close(self) -> None:
        """Free the model, once the batch that is under way has finished."""
        self._runner.close()

    def __enter__(self) -> "Embedder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _length_if(self, truncate: bool) -> int | None:
        check_type("truncate", truncate, bool, "True or False")
        return self.max_length if truncate else None

    def _run(self, job: Job) -> np.ndarray:
        *_, result = self._runner.steps(job)
        assert result is not None
        return result
