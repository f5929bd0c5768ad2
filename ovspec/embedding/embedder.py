"""`Embedder`: vectors for texts, and scores for texts against a query."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ovspec.backends.devices import devices_of
from ovspec.backends.options import BackendOptions
from ovspec.embedding.model import RetrievalModel
from ovspec.embedding.runner import BATCH_TOKENS, BatchRunner, stored_bytes, transformer_of
from ovspec.embedding.tokens import InputEncoder, TextOrIds, read_tokenizer_config
from ovspec.errors import InputError
from ovspec.graph.reference import normalise
from ovspec.loaders.sentence_transformers import Normalize, Pooling
from ovspec.utils.files import PathLike
from ovspec.utils.validation import check_integer, check_type

_NPU_LENGTH = 512
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # names that models give the same prompt


class Counted(NamedTuple):
    values: np.ndarray
    num_tokens: int  # that the model read, with its prompts and special tokens


def estimate_memory(model: PathLike) -> int:
    """The bytes that an `Embedder` of it takes. This downloads the model, and refuses one that cannot run."""
    found = RetrievalModel.open(model)
    return 2 * stored_bytes(transformer_of(found.forward)) + BATCH_TOKENS * 100_000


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
        recipe = found.recipe
        own_length = _own_length(found)

        self.task = recipe.task
        self.max_length = int(max_length or (min(own_length, _NPU_LENGTH) if target.kind == "NPU" else own_length))
        self.prompts = {name: text or "" for name, text in recipe.settings.prompts.items()}
        self._name = found.source.name
        self._settings = recipe.settings
        modules = [module.settings for module in recipe.modules]
        self._normalises = bool(modules) and isinstance(modules[-1], Normalize)
        self._pools_prompt = all(module.include_prompt for module in modules if isinstance(module, Pooling))
        self._encoder = InputEncoder(found.folder, recipe.transformer, found.config.vocab_size, self.max_length)
        self._width = found.forward.logits.width
        self.dimensions = min(recipe.settings.truncate_dim or self._width, self._width)
        self._runner = BatchRunner(found, target, self.max_length)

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
        vectors, _ = self.embed_with_usage(
            texts,
            prompt_name=prompt_name,
            prompt=prompt,
            dimensions=dimensions,
            normalize=normalize,
            truncate=truncate,
        )
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(
        self, query: str, texts: Iterable[str], *, prompt: str | None = None, truncate: bool = False
    ) -> np.ndarray:
        """A score for each text, in their order. The higher it is, the better the text answers the query."""
        return self.rerank_with_usage(query, texts, prompt=prompt, truncate=truncate).values

    def embed_with_usage(
        self,
        texts: str | Iterable[TextOrIds],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        truncate: bool = False,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Counted:
        """`embed` for a server. `should_stop` is asked before each batch, and True raises `StoppedError`."""
        if self.task != "embed":
            raise InputError(f"{self._name} is a reranker, which gives no vectors. Use rerank, or an embedding model.")
        check_integer("dimensions", dimensions, 1, self._width)
        check_type("normalize", normalize, bool, "True or False")
        check_type("truncate", truncate, bool, "True or False")
        inputs = _listed(texts)
        if (prompt or prompt_name) and not all(isinstance(text, str) for text in inputs):
            raise InputError("Token ids are read as they are, so they take no prompt. Give texts, or drop the prompt.")
        prefix = self._prompt(prompt_name, prompt)
        tokens = self._encoder.encode_texts(inputs, prefix, truncate=truncate)
        skipped = 0 if self._pools_prompt else self._encoder.prompt_length(prefix)
        vectors = self._runner.run(tokens, [skipped * isinstance(text, str) for text in inputs], should_stop)
        vectors = np.ascontiguousarray(vectors[:, : dimensions or self.dimensions])
        if normalize or self._normalises:  # again, if some dimensions were dropped
            vectors = normalise(vectors)
        return Counted(vectors, _count(tokens))

    def rerank_with_usage(
        self,
        query: str,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        truncate: bool = False,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Counted:
        """`rerank` for a server, likewise."""
        check_type("truncate", truncate, bool, "True or False")
        documents = _listed(texts)
        if wrong := [type(text).__name__ for text in (query, *documents) if not isinstance(text, str)]:
            raise InputError(f"rerank takes a query and a list of texts, and no {wrong[0]}.")
        if self.task == "embed":
            return self._similarities(query, documents, prompt, truncate=truncate, should_stop=should_stop)
        tokens = self._encoder.encode_pairs(query, documents, self._prompt(None, prompt), truncate=truncate)
        return Counted(self._runner.run(tokens, [0] * len(tokens), should_stop)[:, 0], _count(tokens))

    def close(self) -> None:
        """Free the model, once the batch that is under way has finished."""
        self._runner.close()

    def __enter__(self) -> "Embedder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prompt(self, name: str | None, text: str | None) -> str:
        """Every model takes the names `query` and `document`. If it has no such prompt, that adds nothing."""
        check_type("prompt_name", name, str, "a name")
        check_type("prompt", text, str, "a text")
        if text is not None and name is not None:
            raise InputError("prompt and prompt_name set the same thing. Drop one of them.")
        if text is not None:
            return text
        if name == "document":
            return next(filter(None, map(self.prompts.get, _DOCUMENT_PROMPTS)), "")
        if name not in (None, "query", *self.prompts):
            known = ", ".join(dict.fromkeys(["query", "document", *self.prompts]))
            raise InputError(f"{self._name} has no prompt named {name!r}. It has: {known}.")
        return self.prompts.get(name or self._settings.default_prompt_name or "", "")

    def _similarities(self, query: str, documents: list[str], prompt: str | None, **options: Any) -> Counted:
        """By the measure that the model names."""
        measure = self._settings.similarity_fn_name
        options["normalize"] = measure == "cosine"
        name = "query" if prompt is None else None
        try:
            (wanted,), query_tokens = self.embed_with_usage([query], prompt_name=name, prompt=prompt, **options)
        except InputError as error:
            raise type(error)(str(error).replace("Input 0", "The query")) from None
        vectors, document_tokens = self.embed_with_usage(documents, prompt_name="document", **options)
        if measure in ("euclidean", "manhattan"):
            scores = -np.linalg.norm(vectors - wanted, 2 if measure == "euclidean" else 1, axis=1)
        else:
            scores = vectors @ wanted
        return Counted(scores, query_tokens + document_tokens)


def _own_length(model: RetrievalModel) -> int:
    """The length that sentence-transformers would cut its inputs to."""
    stated = model.recipe.transformer.max_seq_length or read_tokenizer_config(model.folder).get("model_max_length")
    return min(stated, model.max_positions) if isinstance(stated, int) and stated > 0 else model.max_positions


def _listed(texts: Any) -> list[Any]:
    if isinstance(texts, str):
        return [texts]
    if isinstance(texts, bytes | Mapping | set | frozenset) or not isinstance(texts, Iterable):
        raise InputError(f"texts must be a list of texts, not {type(texts).__name__}.")
    return list(texts)


def _count(inputs: list[np.ndarray]) -> int:
    return sum(tokens.shape[1] for tokens in inputs)
