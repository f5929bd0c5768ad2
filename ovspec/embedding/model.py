"""From a name to a model's files, and from those to one list of ops: the transformer, then its pooling and head."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ovspec.architectures.bert import EncoderConfig
from ovspec.architectures.config import DecoderConfig, NotBuiltError
from ovspec.architectures.registry import ARCHITECTURES, ENCODERS, parse_config
from ovspec.bundles.origin import Origin
from ovspec.bundles.sources import Source
from ovspec.errors import ModelError, OvspecError
from ovspec.graph import ops
from ovspec.graph.builder import Builder
from ovspec.graph.model import Model
from ovspec.graph.ops import Value
from ovspec.graph.weights import Weight
from ovspec.loaders import sentence_transformers as st
from ovspec.loaders.checkpoint import decoder_config, read_config, read_tensors, weight_files
from ovspec.loaders.sentence_transformers import Recipe, Task
from ovspec.utils.files import PathLike
from ovspec.utils.validation import check_type

_MODULE = "modules."  # before the names of the modules' tensors
_TORCH_EPSILON = 1e-5  # of `torch.nn.LayerNorm`
_ENCODER_NAMES = (
    (re.compile(r"^(bert|distilbert|electra|model|mpnet|roberta)\."), ""),
    (re.compile(r"\.gamma$"), ".weight"),
    (re.compile(r"\.beta$"), ".bias"),
)
# Heads for pretraining or for another task, and buffers that older releases of transformers saved.
_NOT_THE_ENCODERS = (
    *("cls.", "decoder.", "discriminator_predictions.", "head.", "lm_head.", "vocab_"),
    *("classifier.", "pooler.", "pre_classifier."),
    *("embeddings.position_ids", "embeddings.token_type_ids"),
)


def model_task(model: PathLike) -> Task | None:
    """Whether a model is an embedder, a reranker or neither. Only its small files are downloaded and read.

    A name that leads to no model is neither, so that the code which loads the others can say what is wrong with it.
    """
    try:
        source = Source.find(model)
        return None if source.is_gguf else st.retrieval_task(source.small_files())
    except OvspecError:
        return None


@dataclass(frozen=True)
class RetrievalModel:
    """An embedder or a reranker, as far as its small files tell."""

    source: Source
    folder: Path
    recipe: Recipe
    raw: Mapping[str, Any]  # its `config.json`
    config: EncoderConfig | DecoderConfig

    @classmethod
    def open(cls, model: PathLike) -> "RetrievalModel":
        """What cannot be honoured is refused here, before the weights are downloaded."""
        check_type("model", model, str | os.PathLike, "a folder or a name")
        source = Source.find(model)
        if source.is_gguf:
            raise ModelError(f"{source.name} is GGUF. For embeddings and reranking, give the original model.")
        folder = source.small_files()
        _fetch_module_settings(source, folder)
        recipe = st.read_recipe(folder)
        raw = read_config(folder)
        try:
            config = _parse(raw)
        except NotBuiltError as reason:
            raise ModelError(
                f"ovspec cannot run {source.name}, since {reason}. docs/retrieval.md lists the families that it runs."
            ) from None
        labels = len(raw["id2label"]) if isinstance(raw.get("id2label"), dict) else raw.get("num_labels", 2)
        if recipe.transformer.transformer_task == "sequence-classification" and labels != 1:
            raise ModelError(
                f"{source.name} is a classifier of {labels} labels, and a reranker has one. Use a reranker."
            )
        return cls(source, folder, recipe, raw, config)

    @property
    def max_positions(self) -> int:
        config = self.config
        return config.max_length if isinstance(config, EncoderConfig) else config.max_position_embeddings

    @cached_property
    def forward(self) -> Model:
        """This downloads the weights, and reads few of them. Its `logits` are the vectors, or the scores."""
        self.source.weights()
        graph = Builder(self._transformer_tensors() | self._module_tensors(), self.source.name)
        hidden, x = self._encoder(graph) if isinstance(self.config, EncoderConfig) else self._decoder(graph)
        for module in self.recipe.modules:
            x = self._module(graph, module, hidden, x)
        if x is None or (self.recipe.task == "rerank" and x.width != 1):
            wanted = "one score for a pair" if self.recipe.task == "rerank" else "one vector for a text"
            raise ModelError(f"The modules of {self.source.name} do not end in {wanted}. Use another model.")
        if self.recipe.task == "rerank":
            x = graph.activate(x, self.recipe.score_activation)
        model = graph.finish(hidden, x)
        return replace(model, ops=tuple(map(self._checked, model.ops_for([x]))))

    def _transformer_tensors(self) -> dict[str, Weight]:
        if isinstance(self.config, DecoderConfig):
            return Origin(self.source).checkpoint().tensors
        tensors = {}
        for name, weight in read_tensors(self.folder).items():
            for pattern, replacement in _ENCODER_NAMES:
                name = pattern.sub(replacement, name)
            tensors[name] = replace(weight, name=name)
        return tensors

    def _module_tensors(self) -> dict[str, Weight]:
        tensors: dict[str, Weight] = {}
        for module in self.recipe.modules:
            if isinstance(module.settings, st.Dense | st.LayerNorm):
                _fetch_module_weights(self.source, module.path)
                stored = read_tensors(self.folder / module.path)
                tensors |= {f"{_MODULE}{module.path}.{name}": weight for name, weight in stored.items()}
        return tensors

    def _encoder(self, graph: Builder) -> tuple[Value, Value | None]:
        """Its last hidden states, and its score if it has a head of its own."""
        family = ENCODERS[self.raw["model_type"]]
        graph.ignore(*_NOT_THE_ENCODERS)
        hidden = family.build(graph, self.config)
        is_classifier = self.recipe.transformer.transformer_task == "sequence-classification"
        return hidden, family.score(graph, self.config, hidden) if is_classifier else None

    def _decoder(self, graph: Builder) -> tuple[Value, Value | None]:
        """Likewise."""
        task = self.recipe.transformer.transformer_task
        graph.ignore(_MODULE, "score.")
        config = self.config
        if task != "text-generation":  # then it may have been saved without its LM head, which does not run
            config = config.model_copy(update={"tie_word_embeddings": True})
        _, build = ARCHITECTURES[decoder_config(self.raw)["model_type"]]
        decoder = build(graph, config)
        if task == "sequence-classification":
            return decoder.normed, graph.linear(graph.pool(decoder.normed, "lasttoken"), "score", 1)
        scoring = next((one.settings for one in self.recipe.modules if isinstance(one.settings, st.LogitScore)), None)
        return decoder.normed, self._logit_score(graph, decoder, scoring) if scoring else None

    def _logit_score(self, graph: Builder, decoder: Model, settings: st.LogitScore) -> Value:
        """Of the LM head, only the two tokens' rows are read."""
        lm_head = decoder.lm_head
        assert isinstance(lm_head.weight, Weight)
        if (lm_head.x, lm_head.output) != (decoder.normed, decoder.logits):
            raise ModelError(
                f"{self.source.name} scales its logits, which LogitScore cannot follow. Use another model."
            )
        tokens = [token for token in (settings.true_token_id, settings.false_token_id) if token is not None]
        if max(tokens) >= self.config.vocab_size:
            raise ModelError(f"The LogitScore of {self.source.name} names a token that it lacks. Download it again.")
        true_row, *false_rows = (lm_head.weight.floats(slice(token, token + 1)) for token in tokens)
        difference = Weight.of("logit_score", true_row - sum(false_rows))
        return graph.emit(ops.Linear, "logit_score", 1, graph.pool(decoder.normed, "lasttoken"), difference)

    def _module(self, graph: Builder, module: st.Module, hidden: Value, x: Value | None) -> Value | None:
        """`x` is None until there is one row for each text."""
        name = _MODULE + module.path
        match module.settings:
            case st.Pooling(pooling_mode=modes) if x is None:
                return graph.concat(*(graph.pool(hidden, mode) for mode in modes))
            case st.Dense() as dense if x:
                h = graph.linear(x, f"{name}.linear", dense.out_features, bias=dense.bias)
                h = graph.activate(h, dense.activation_function)
                if dense.use_residual:
                    h = graph.add(x if x.width == h.width else graph.linear(x, f"{name}.residual", h.width), h)
                return h
            case st.LayerNorm() if x:
                return graph.layer_norm(x, f"{name}.norm", _TORCH_EPSILON)
            case st.Normalize() if x:
                return graph.emit(ops.Normalise, name, x.width, x)
            case st.Dropout():
                return x
            case st.LogitScore() if x and self.recipe.transformer.transformer_task == "text-generation":
                return x
        raise ModelError(
            f"{self.source.name} has a {type(module.settings).__name__} module in a place where ovspec cannot run it. "
            "Check the order in its modules.json."
        )

    def _checked(self, op: ops.Op) -> ops.Op:
        """Refuses an op that a graph of whole texts lacks, and lets a decoder see ahead if its config says so."""
        if isinstance(op, ops.Convolution | ops.DeltaRule) or (isinstance(op, ops.Attention) and op.sinks):
            raise ModelError(
                f"{self.source.name} has recurrent layers or attention sinks, which ovspec runs only to generate. "
                "Use another model."
            )
        if type(op) is ops.Attention and self.raw.get("use_bidirectional_attention"):
            # EmbeddingGemma's window is its whole width, of which half lies on each side.
            keys = {field.name: getattr(op, field.name) for field in fields(op)}
            return replace(ops.BidirectionalAttention(**keys), window=op.window and op.window // 2 + 1)
        return op


def _parse(raw: Mapping[str, Any]) -> EncoderConfig | DecoderConfig:
    if any(name.startswith("AutoModel") for name in raw.get("auto_map") or ()):
        raise NotBuiltError("it has code of its own")
    if family := ENCODERS.get(str(raw.get("model_type"))):
        return family.config.parse(raw)
    if raw.get("is_causal") is False:
        raise NotBuiltError("its config sets is_causal=False")
    keys = decoder_config(raw)
    if keys.get("model_type") == "gemma3_text":
        keys.pop("use_bidirectional_attention", None)
    keys.pop("sbert_ce_default_activation_function", None)
    return parse_config(keys)


def _fetch_module_settings(source: Source, folder: Path) -> None:
    wanted = {f"{path}/config.json" for path in st.module_folders(folder)}
    if source.hub and wanted:
        source.hub.fetch(lambda names: sorted(wanted.intersection(names)), small=True)


def _fetch_module_weights(source: Source, path: str) -> None:
    if hub := source.hub:

        def choose(names: list[str]) -> list[str]:
            own = [name.removeprefix(f"{path}/") for name in names if name.startswith(f"{path}/")]
            return [f"{path}/{name}" for name in weight_files(hub.folder / path, own)]

        hub.fetch(choose)
