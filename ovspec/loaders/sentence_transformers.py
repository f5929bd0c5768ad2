"""What a model's sentence-transformers files say: its modules, its prompts and its limits.

Every key that may change a vector or a score is used, or refused by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ovspec.architectures.registry import ENCODERS
from ovspec.errors import ModelError
from ovspec.graph.ops import Activation, PoolingMode
from ovspec.utils.files import parse_json, read_json, read_optional_json, read_text

Task = Literal["embed", "rerank"]

_MODULE_LIST = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER_SETTINGS = "sentence_*_config.json"  # today always `bert`. Early releases put the family's name there
_PACKAGE = "sentence_transformers."
_ACTIVATIONS: dict[str, Activation] = {
    "GELU": "gelu",
    "Identity": "identity",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}
# In the order in which their vectors are joined.
_POOLING_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits", "text-generation": "logits"}

_Settings = TypeVar("_Settings", bound="Settings")


def _activation(path: object) -> Activation:
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in _ACTIVATIONS:
        raise ValueError(f"it must be one of torch.nn's {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


_TorchActivation = Annotated[Any, AfterValidator(_activation)]
_Pooled = Literal["sentence_embedding", "scores"]


class Settings(BaseModel):
    """The keys of one file."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(cls: type[_Settings], raw: Mapping[str, Any], file: Path) -> _Settings:
        """A key that is null, or an empty object, keeps its default."""
        try:
            return cls.model_validate({key: value for key, value in raw.items() if value not in (None, {})})
        except ValidationError as error:
            first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        if first["type"] == "missing":
            raise ModelError(f"{file} is missing, or has no {key}. Download all the model's files, with their folders.")
        reason = "" if first["type"] == "extra_forbidden" else f" ({first['msg'].removeprefix('Value error, ')})"
        raise ModelError(
            f"{file} sets {key}={first['input']!r}, which ovspec does not implement{reason}. "
            "Correct it, or use another model."
        )


class Pooling(Settings):
    embedding_dimension: PositiveInt = Field(
        validation_alias=AliasChoices("embedding_dimension", "word_embedding_dimension")
    )
    pooling_mode: tuple[PoolingMode, ...] = Field(min_length=1)
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _in_todays_words(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        # A switch that is not a plain true or false stays, and so is refused.
        switches = {key: raw[key] for key in _POOLING_SWITCHES if raw.get(key) in (True, False)}
        modes = (
            raw.get("pooling_mode") or [_POOLING_SWITCHES[key] for key, is_on in switches.items() if is_on] or "mean"
        )
        others = {key: value for key, value in raw.items() if key not in switches}
        return others | {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class Dense(Settings):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: _TorchActivation = "tanh"
    use_residual: bool = False
    module_input_name: _Pooled = "sentence_embedding"
    module_output_name: _Pooled = "sentence_embedding"


class LayerNorm(Settings):
    dimension: PositiveInt


class Normalize(Settings):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"


class Dropout(Settings):
    dropout: float = 0.0  # only training applies it


class LogitScore(Settings):
    """A decoder's score: the logit of one next token, such as "yes", less that of another."""

    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


_MODULES = {kind.__name__: kind for kind in (Pooling, Dense, LayerNorm, Normalize, Dropout, LogitScore)}


class Modality(Settings):
    method: Literal["forward"]
    method_output_name: str
    format: Literal["flat", "structured"] = "flat"  # of a message's content: a text, or a list of parts


class TemplateOptions(Settings):
    add_generation_prompt: bool = False
    enable_thinking: bool | None = None


class Processing(Settings):
    chat_template: TemplateOptions = Field(default_factory=TemplateOptions)


class Transformer(Settings):
    transformer_task: Literal["feature-extraction", "sequence-classification", "text-generation"] = "feature-extraction"
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[Literal["text", "message"], Modality] = Field(default_factory=dict)
    module_output_name: Literal["token_embeddings", "scores", "causal_logits"] | None = None
    processing_kwargs: Processing = Field(default_factory=Processing)
    unpad_inputs: bool = False  # which changes only the speed


class ModelSettings(Settings):
    versions: Any = Field(None, validation_alias="__version__")
    requirements: Any = None  # of Python packages
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = Field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity_fn_name: Literal["cosine", "dot", "dot_product", "euclidean", "manhattan"] = "cosine"
    truncate_dim: PositiveInt | None = None
    activation_fn: _TorchActivation = None  # on a reranker's score
    keep_in_fp32_modules: Any = None  # a head always runs in f32 here


@dataclass(frozen=True)
class Module:
    path: str  # of its folder, within the model's
    settings: Settings


@dataclass(frozen=True)
class Recipe:
    task: Task
    transformer: Transformer
    modules: tuple[Module, ...]  # those after the transformer
    settings: ModelSettings
    score_activation: Activation


def retrieval_task(folder: Path) -> Task | None:
    """From the small files at the top of a model's folder. None for any other model, such as one that generates."""
    if (folder / _MODULE_LIST).is_file():
        return "rerank" if read_optional_json(folder / _MODEL_SETTINGS).get("model_type") == "CrossEncoder" else "embed"
    config = read_optional_json(folder / "config.json")
    if _is_classifier(config):
        return "rerank"
    return "embed" if str(config.get("model_type")) in ENCODERS else None


def module_folders(folder: Path) -> list[str]:
    """Those that `read_recipe` reads, so that they can be downloaded first."""
    return [path for _, path in _listed_modules(folder)]


def read_recipe(folder: Path) -> Recipe:
    task = retrieval_task(folder)
    config = read_json(folder / "config.json")
    if task is None:
        raise ModelError(
            f"{folder} is not an embedding model or a reranker: it has no {_MODULE_LIST} to say how its states are "
            "pooled. Use a sentence-transformers model, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    settings = ModelSettings.parse(read_optional_json(folder / _MODEL_SETTINGS), folder / _MODEL_SETTINGS)
    if settings.default_prompt_name not in (None, *settings.prompts):
        raise ModelError(
            f"{folder / _MODEL_SETTINGS} has a default_prompt_name that is not in its prompts. Correct it."
        )
    if (folder / _MODULE_LIST).is_file():
        transformer = _read_transformer(folder)
        modules = [_read_module(folder, kind, path) for kind, path in _listed_modules(folder)]
    elif task == "rerank":
        transformer = Transformer(transformer_task="sequence-classification")
        modules = []
    else:  # sentence-transformers' default for a bare encoder
        transformer = Transformer()
        width = config.get("hidden_size") or config.get("dim")
        modules = [Module("", Pooling.parse({"embedding_dimension": width}, folder / "config.json"))]
    activation = settings.activation_fn or _activation_in(config, folder / "config.json")
    return Recipe(task, transformer, tuple(modules), settings, activation)


def _is_classifier(config: Mapping[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def _listed_modules(folder: Path) -> list[tuple[type[Settings], str]]:
    """The kind and the folder of each one after the transformer."""
    file = folder / _MODULE_LIST
    if not file.is_file():
        return []
    entries = parse_json(read_text(file), file)
    if not (entries and isinstance(entries, list) and all(map(_is_entry, entries))):
        raise ModelError(f"{file} must list the model's modules, each with a type and a path. Download it again.")
    found: list[tuple[type[Settings], str]] = []
    for index, entry in enumerate(entries):
        kind = entry["type"].rpartition(".")[2]
        path = PureWindowsPath(entry["path"])  # which knows both kinds of slash
        if not entry["type"].startswith(_PACKAGE) or kind not in (_MODULES if index else ["Transformer"]):
            raise ModelError(
                f"{file} lists the module {entry['type']}, which ovspec does not implement there. "
                f"It runs a Transformer, and after it any of {', '.join(_MODULES)}. Use another model."
            )
        if path.anchor or ".." in path.parts or bool(path.parts) != bool(index):
            raise ModelError(
                f"{file} puts its {kind} in {entry['path']!r}. The Transformer belongs at the top, and each other "
                "module in a folder below it. Save the model again with sentence-transformers."
            )
        if index:
            found.append((_MODULES[kind], path.as_posix()))
    return found


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("type"), str) and isinstance(entry.get("path"), str)


def _read_module(folder: Path, kind: type[Settings], path: str) -> Module:
    file = folder / path / "config.json"
    return Module(path, kind.parse(read_optional_json(file), file))


def _read_transformer(folder: Path) -> Transformer:
    file = min(folder.glob(_TRANSFORMER_SETTINGS), default=None)
    if file is None:
        return Transformer()
    transformer = Transformer.parse(read_json(file), file)
    for modality in transformer.modality_config.values():
        if modality.method_output_name != _OUTPUTS[transformer.transformer_task]:
            raise ModelError(
                f"{file} sets method_output_name={modality.method_output_name!r}, which ovspec does not implement. "
                "Use another model."
            )
    return transformer


def _activation_in(config: Mapping[str, Any], file: Path) -> Activation:
    """Where earlier releases note what they apply to a cross-encoder's score."""
    noted = config.get("sentence_transformers")
    path = noted.get("activation_fn") if isinstance(noted, dict) else None
    path = path or config.get("sbert_ce_default_activation_function")
    return ModelSettings.parse({"activation_fn": path}, file).activation_fn or "sigmoid"
