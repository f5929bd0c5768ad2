"""BERT, and the encoders that have its pass under other names: RoBERTa, XLM-RoBERTa, ELECTRA, DistilBERT and MPNet."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from ovspec.architectures.config import validated
from ovspec.errors import ModelError
from ovspec.graph import ops, views
from ovspec.graph.builder import Builder
from ovspec.graph.ops import Activation, Value
from ovspec.graph.weights import Weight

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_MPNET_BUCKETS = 32
_MPNET_MAX_DISTANCE = 128

_Config = TypeVar("_Config", bound="EncoderConfig")


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"{name!r} is not implemented")
    return _ACTIVATIONS[name]


EncoderActivation = Annotated[Any, AfterValidator(lambda name: _activation(str(name)))]


class EncoderConfig(BaseModel):
    """What the encoders have in common, in transformers' words and with its defaults."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, allow_inf_nan=False)
    remarks: ClassVar[tuple[str, ...]] = ()  # as in `DecoderConfig`

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 512
    is_decoder: Literal[False] = False
    tie_word_embeddings: bool = True  # with the head that it was pretrained with, which is not used

    @classmethod
    def parse(cls: type[_Config], raw: Mapping[str, Any]) -> _Config:
        config = validated(cls, raw, cls.remarks)
        if config.hidden_size % config.num_attention_heads:
            raise ModelError("The model's config has heads that do not divide its width. Download it again.")
        return config

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings


class LayerNames(NamedTuple):
    """Where a family keeps a layer's weights."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"


class Classifier(NamedTuple):
    """The two layers that make a score of the first token's row."""

    dense: str
    activation: Activation
    output: str


class BertConfig(EncoderConfig):
    remarks: ClassVar[tuple[str, ...]] = (
        "pooler_num_attention_heads",
        "pooler_num_fc_layers",
        "pooler_size_per_head",
        "sbert_ce_default_activation_function",
        "summary_activation",
    )
    names: ClassVar[LayerNames] = LayerNames()
    classifier: ClassVar[Classifier] = Classifier("pooler.dense", "tanh", "classifier")

    hidden_act: EncoderActivation = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    type_vocab_size: NonNegativeInt = 2
    position_embedding_type: Literal["absolute"] = "absolute"

    @property
    def first_position(self) -> int:
        """The row of the position table that a text's first token takes."""
        return 0

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.first_position

    def distance_bias(self, graph: Builder) -> Weight | None:
        return None


class ElectraConfig(BertConfig):
    remarks: ClassVar[tuple[str, ...]] = (*BertConfig.remarks, "embedding_size")  # the tables' shapes are checked
    classifier: ClassVar[Classifier] = Classifier("classifier.dense", "gelu", "classifier.out_proj")


class RobertaConfig(BertConfig):
    classifier: ClassVar[Classifier] = Classifier("classifier.dense", "tanh", "classifier.out_proj")

    pad_token_id: NonNegativeInt = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


class DistilBertConfig(BertConfig):
    names: ClassVar[LayerNames] = LayerNames(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        output_norm="output_layer_norm",
    )
    classifier: ClassVar[Classifier] = Classifier("pre_classifier", "relu", "classifier")

    hidden_size: PositiveInt = Field(validation_alias="dim")
    intermediate_size: PositiveInt = Field(validation_alias="hidden_dim")
    num_hidden_layers: PositiveInt = Field(validation_alias="n_layers")
    num_attention_heads: PositiveInt = Field(validation_alias="n_heads")
    hidden_act: EncoderActivation = Field("gelu", validation_alias="activation")
    type_vocab_size: NonNegativeInt = 0


class MPNetConfig(RobertaConfig):
    names: ClassVar[LayerNames] = LayerNames(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    type_vocab_size: NonNegativeInt = 0
    relative_attention_num_buckets: Literal[32] = 32

    def distance_bias(self, graph: Builder) -> Weight:
        """T5's buckets: half are for each direction. Near keys get one each, and far ones share them by logarithm."""
        table = graph.weight("encoder.relative_attention_bias.weight", _MPNET_BUCKETS, self.num_attention_heads)
        per_side = _MPNET_BUCKETS // 2
        near = per_side // 2
        distances = np.arange(-_MPNET_MAX_DISTANCE, _MPNET_MAX_DISTANCE + 1)
        sizes = np.abs(distances)
        far = near + near * np.log2(np.maximum(sizes, near) / near) / np.log2(_MPNET_MAX_DISTANCE / near)
        buckets = np.where(sizes < near, sizes, np.minimum(far.astype(int), per_side - 1)) + per_side * (distances > 0)
        return views.take_rows(table, "distance_bias", len(buckets), buckets.__getitem__)


def build(graph: Builder, config: BertConfig) -> Value:
    names = config.names
    epsilon = config.layer_norm_eps
    attention = {"head_size": config.head_size, "scale": config.head_size**-0.5}
    distance_bias = config.distance_bias(graph)
    x = graph.layer_norm(_embeddings(graph, config), "embeddings.LayerNorm", epsilon)

    for layer in range(config.num_hidden_layers):
        name = f"{names.layers}.{layer}"

        qkv = [graph.linear(x, f"{name}.{part}", x.width, bias=True) for part in names.qkv]
        h = graph.emit(ops.BidirectionalAttention, "attention", x.width, *qkv, **attention, distance_bias=distance_bias)
        h = graph.linear(h, f"{name}.{names.attention_output}", x.width, bias=True)
        x = graph.layer_norm(graph.add(x, h), f"{name}.{names.attention_norm}", epsilon)

        h = graph.linear(x, f"{name}.{names.up}", config.intermediate_size, bias=True)
        h = graph.linear(graph.activate(h, config.hidden_act), f"{name}.{names.down}", x.width, bias=True)
        x = graph.layer_norm(graph.add(x, h), f"{name}.{names.output_norm}", epsilon)

    return x


def score(graph: Builder, config: BertConfig, hidden: Value) -> Value:
    """transformers' head for sequence classification, with one label."""
    dense, activation, output = config.classifier
    x = graph.linear(graph.pool(hidden, "cls"), dense, hidden.width, bias=True)
    return graph.linear(graph.activate(x, activation), output, 1, bias=True)


def _embeddings(graph: Builder, config: BertConfig) -> Value:
    width = config.hidden_size
    x = graph.embed(graph.weight("embeddings.word_embeddings.weight", config.vocab_size, width))
    if config.type_vocab_size:
        types = graph.weight("embeddings.token_type_embeddings.weight", config.type_vocab_size, width)
        x = graph.add(x, graph.emit(ops.EmbedTokenTypes, "token_types", width, types))
    stored = graph.weight("embeddings.position_embeddings.weight", config.max_position_embeddings, width)
    positions = views.take_rows(stored, "positions", config.max_length, lambda rows: rows + config.first_position)
    return graph.add(x, graph.emit(ops.EmbedPositions, "positions", width, positions))
