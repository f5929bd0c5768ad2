"""Checks and tokenises what an embedder or a reranker is asked. This needs no weights, and threads can share it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ovspec.backends.devices import Device
from ovspec.embedding.model import RetrievalModel
from ovspec.embedding.tokens import InputEncoder, TextOrIds, read_tokenizer_config
from ovspec.errors import InputError
from ovspec.graph.reference import normalise
from ovspec.loaders.sentence_transformers import Normalize, Pooling
from ovspec.utils.validation import check_integer, check_type

_NPU_LENGTH = 512
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # names that models give the same prompt


@dataclass(frozen=True)
class Job:
    inputs: list[np.ndarray]
    skipped: list[int]  # for each input, how many of its first tokens the pooling leaves out
    finish: Callable[[np.ndarray], np.ndarray]  # from the model's row for each input to the vectors or the scores

    @property
    def num_tokens(self) -> int:
        return sum(tokens.shape[1] for tokens in self.inputs)


def default_length(model: RetrievalModel, device: Device) -> int:
    """The length that sentence-transformers would cut its inputs to. The NPU, which pads them, gets no long one."""
    stated = model.recipe.transformer.max_seq_length or read_tokenizer_config(model.folder).get("model_max_length")
    length = min(stated, model.max_positions) if isinstance(stated, int) and stated > 0 else model.max_positions
    return min(length, _NPU_LENGTH) if device.kind == "NPU" else length


class RetrievalProcessor:
    """Its methods take `truncate_to`: the tokens that an input is cut to. With None, a long one is refused."""

    def __init__(self, model: RetrievalModel, max_length: int) -> None:
        recipe = model.recipe
        modules = [module.settings for module in recipe.modules]
        self.task = recipe.task
        self.prompts = {name: text or "" for name, text in recipe.settings.prompts.items()}
        self.encoder = InputEncoder(model.folder, recipe.transformer, model.config.vocab_size, max_length)
        self._name = model.source.name
        self._settings = recipe.settings
        self.normalises = bool(modules) and isinstance(modules[-1], Normalize)
        self._pools_prompt = all(module.include_prompt for module in modules if isinstance(module, Pooling))
        self._width = model.forward.logits.width
        self.dimensions = min(recipe.settings.truncate_dim or self._width, self._width)

    def embed(
        self,
        texts: str | Iterable[TextOrIds],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        truncate_to: int | None = None,
    ) -> Job:
        if self.task != "embed":
            raise InputError(f"{self._name} is a reranker, which gives no vectors. Use rerank, or an embedding model.")
        check_integer("dimensions", dimensions, 1, self._width)
        check_type("normalize", normalize, bool, "True or False")
        inputs = _listed(texts)
        prefix = self._prompt(prompt_name, prompt)
        if prefix and (prompt or prompt_name) and not all(isinstance(text, str) for text in inputs):
            raise InputError("Token ids are read as they are, so they take no prompt. Give texts, or drop the prompt.")
        tokens = self.encoder.encode_texts(inputs, prefix, truncate_to)
        skipped = 0 if self._pools_prompt else self.encoder.prompt_length(prefix)
        finish = partial(self._vectors, dimensions=dimensions, normalize=normalize)
        return Job(tokens, [skipped if isinstance(text, str) else 0 for text in inputs], finish)

    def rerank(
        self, query: str, texts: Iterable[str], *, prompt: str | None = None, truncate_to: int | None = None
    ) -> Job:
        documents = _listed(texts)
        if wrong := [type(text).__name__ for text in (query, *documents) if not isinstance(text, str)]:
            raise InputError(f"rerank takes a query and a list of texts, and no {wrong[0]}.")
        if self.task == "rerank":
            tokens = self.encoder.encode_pairs(query, documents, self._prompt(None, prompt), truncate_to)
            return Job(tokens, [0] * len(tokens), lambda rows: rows[:, 0])

        name = "query" if prompt is None else None
        try:
            asked = self.embed([query], prompt_name=name, prompt=prompt, truncate_to=truncate_to)
        except InputError as error:
            raise type(error)(str(error).replace("Input 0", "The query")) from None
        offered = self.embed(documents, prompt_name="document", truncate_to=truncate_to)
        return Job(asked.inputs + offered.inputs, asked.skipped + offered.skipped, self._similarities)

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
            raise InputError(f"{self._name} has no prompt named {name!r:.40}. It has: {known}.")
        return self.prompts.get(name or self._settings.default_prompt_name or "", "")

    def _vectors(self, rows: np.ndarray, dimensions: int | None, normalize: bool) -> np.ndarray:
        vectors = np.ascontiguousarray(rows[:, : dimensions or self.dimensions])
        # A model that normalises does so again, in case some dimensions were dropped.
        return normalise(vectors) if normalize or self.normalises else vectors

    def _similarities(self, rows: np.ndarray) -> np.ndarray:
        """Of the first row to each of the others, by the measure that the model names."""
        measure = self._settings.similarity_fn_name
        vectors = self._vectors(rows, None, normalize=measure == "cosine")
        if measure in ("euclidean", "manhattan"):
            return -np.linalg.norm(vectors[1:] - vectors[0], 2 if measure == "euclidean" else 1, axis=1)
        return vectors[1:] @ vectors[0]


def _listed(texts: Any) -> list[Any]:
    if isinstance(texts, str):
        return [texts]
    if isinstance(texts, bytes | Mapping | set | frozenset) or not isinstance(texts, Iterable):
        raise InputError(f"texts must be a list of texts, not {type(texts).__name__}.")
    return list(texts)
