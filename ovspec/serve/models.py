"""The models that were named at the start, and which of them a request means.

A model's tokenizer is always at hand. So a request is read, and a bad one refused, without loading any weights.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ovspec.backends.devices import devices_of
from ovspec.backends.loading import context_limit
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.layout import is_linked, weight_files
from ovspec.bundles.room import BYTES_PER_WEIGHT, parameter_count
from ovspec.embedding.model import RetrievalModel
from ovspec.embedding.processor import RetrievalProcessor, default_length
from ovspec.embedding.runner import BatchRunner, saved_graph, stored_bytes
from ovspec.errors import InputError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.loading import load_engine, runs_draft
from ovspec.pipelines.options import RunOptions
from ovspec.pipelines.processor import Processor
from ovspec.sampling.options import DecodingOptions
from ovspec.serve.errors import ApiError
from ovspec.text.prompts import Encoded, Prompt
from ovspec.utils.validation import check_type

MAX_COUNTED_TOKENS = 262_144  # or the context. Clients count a longer text in order to learn how much to cut
_RETRIEVER_COPIES = 2  # of its weights: OpenVINO lays them out again for the device
_ANSWER_SHARE = 0.25  # of the context, the most that a truncated prompt leaves free


class ServedModel(ABC):
    kind: str  # as a message names it
    max_context: int
    weight_bytes: int

    def __init__(self, given: str, source: str | None = None) -> None:
        """`given` is how the user named it, and `source` what it was converted from."""
        self.given = given
        last_part = Path(given).resolve().name if Path(given).exists() else None
        self.names = list(dict.fromkeys(filter(None, [source, last_part, given])))  # it is listed under the first

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    @abstractmethod
    def is_loaded(self) -> bool: ...

    @abstractmethod
    def load(self) -> str:
        """Returns what runs it."""

    @abstractmethod
    def unload(self) -> None: ...


class ChatModel(ServedModel):
    kind = "chat model"

    def __init__(self, given: str | None, bundle: Bundle, run: RunOptions, defaults: Mapping[str, Any]) -> None:
        """`defaults` are decoding options that the server's operator has set."""
        super().__init__(given or bundle.path.name, bundle.manifest.source)
        runs_draft(bundle, run)  # a refusal belongs at the start, and not with the first request
        self.engine: EngineCore | None = None
        self.tokenizer = bundle.tokenizer
        self.vocab_size = bundle.config.vocab_size
        self.max_context = context_limit(bundle.config.max_context, run)
        self.weight_bytes = _weight_bytes(bundle)
        self.may_see = bundle.may_see
        self._bundle = bundle
        self._run = run
        self._defaults = defaults
        self._processor = Processor(
            bundle, self.max_context, self.max_context, takes_drafts=True, max_image_tokens=run.max_image_tokens
        )

    @property
    def is_loaded(self) -> bool:
        return self.engine is not None

    def load(self) -> str:
        self.engine = load_engine(self._bundle, self._run, one_user=False)
        return self.engine.description

    def unload(self) -> None:
        engine, self.engine = self.engine, None
        if engine:
            engine.close()

    @property
    def template_switches(self) -> Collection[str]:
        return self.tokenizer.template.switches if self.tokenizer.template else ()

    def parse(self, options: Mapping[str, Any]) -> DecodingOptions:
        return self._processor.parse({**options, **self._defaults})

    def encode(self, prompt: Prompt, options: DecodingOptions) -> Encoded:
        return self._processor.encode(prompt, options)

    def encode_to_count(self, prompt: Prompt, options: DecodingOptions) -> list[int]:
        limit = max(MAX_COUNTED_TOKENS, self.max_context)
        return self._processor.encode_within(prompt, options, limit)

    def room_for_prompt(self, max_new_tokens: int | None) -> int:
        """What to truncate a prompt to."""
        most = max(int(self.max_context * _ANSWER_SHARE), 1)
        return self.max_context - min(max_new_tokens or most, most)


def _weight_bytes(bundle: Bundle) -> int:
    files = [file for folder in (bundle.target, bundle.draft) if folder for file in weight_files(folder)]
    size = sum(file.stat().st_size for file in files if file.is_file())
    if is_linked(bundle.target):  # it has no weights of its own yet
        per_weight = BYTES_PER_WEIGHT.get(bundle.manifest.weight_format or "", BYTES_PER_WEIGHT["int8"])
        size += int(parameter_count(bundle.config.raw) * per_weight)
    return size


class Retriever(ServedModel):
    """Of the run options, it follows those in `RUN_OPTIONS`."""

    kind = "reranker or embedding model"
    RUN_OPTIONS = ("device", "emulate_npu", "threads", "exact", "ov_config", "max_context")

    def __init__(self, given: str, model: RetrievalModel, run: RunOptions) -> None:
        super().__init__(given, model.source.name)
        self._model = model
        self._device, _ = devices_of(run)
        self._device.check()
        length = default_length(model, self._device)
        self.max_context = min(length, run.max_context or length)
        self.runner: BatchRunner | None = None
        self.processor = RetrievalProcessor(model, self.max_context)
        self.weight_bytes = _RETRIEVER_COPIES * stored_bytes(model)
        saved_graph(model)  # now, so that no request waits for a conversion

    @staticmethod
    def open(given: str, run: RunOptions) -> "Retriever":
        model = RetrievalModel.open(given)
        return (EmbeddingModel if model.recipe.task == "embed" else Reranker)(given, model, run)

    @property
    def is_loaded(self) -> bool:
        return self.runner is not None

    def load(self) -> str:
        self.runner = BatchRunner(self._model, self._device, self.max_context)
        return f"{self.kind} on {self._device}"

    def unload(self) -> None:
        self.runner = None


class EmbeddingModel(Retriever):
    kind = "embedding model"


class Reranker(Retriever):
    kind = "reranker"


_Model = TypeVar("_Model", bound=ServedModel)


class Catalog:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.models = list(models)
        self.created = int(time.time())
        all_names = [name for model in models for name in model.names]
        for model in models:
            if [other.given for other in models].count(model.given) > 1:
                raise InputError(f"{model.given} is named twice. Give each model once.")
            model.names = [name for name in model.names if name == model.given or all_names.count(name) == 1]
        self._by_name = {name: model for model in models for name in model.names}

    def named(self, name: str) -> ServedModel:
        if name not in self._by_name:
            listed = ", ".join(model.name for model in self.models)
            raise ApiError(404, f"There is no such model. This server has: {listed}.", "model", "model_not_found")
        return self._by_name[name]

    def find_to_rerank(self, name: Any) -> Retriever:
        """An embedding model ranks by similarity, if it is named or there is no reranker."""
        check_type("model", name, str, "text")
        has_reranker = any(isinstance(model, Reranker) for model in self.models)
        if has_reranker and not isinstance(self._by_name.get(name), EmbeddingModel):
            return self.find(name, Reranker)
        return self.find(name, Retriever)

    def find(self, name: Any, kind: type[_Model]) -> _Model:
        """No name is the first model of this kind. An unknown name is the only one, if there is only one."""
        candidates = [model for model in self.models if isinstance(model, kind)]
        if not candidates:
            raise ApiError(400, f"This server has no {kind.kind}. Name one when you start `ovspec serve`.", "model")
        check_type("model", name, str, "text")
        if not (name and name.strip()) or (len(candidates) == 1 and name not in self._by_name):
            return candidates[0]
        model = self.named(name)
        if not isinstance(model, kind):
            listed = " or ".join(candidate.name for candidate in candidates)
            raise ApiError(400, f"{model.name} is no {kind.kind}, which this route needs. Ask for {listed}.", "model")
        return model
