"""What the decoders' configs have in common, in transformers' words and with its defaults."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ovspec.architectures.rope import DEFAULT_THETA, RopeConfig, gather_rope
from ovspec.errors import ModelError
from ovspec.graph.ops import Activation, Rotation, Routing

LayerType = Literal["full_attention", "sliding_attention"]

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
# A key that no field takes is refused if its name has one of these words. The others are remarks.
_ARITHMETIC = re.compile(
    r"(^|_)(act|activation|alibi|attention|attn|bias|cap|clamp|clip|dim|embed|embeddings?|eps|epsilon|experts?|factor"
    r"|ffn|gated?|heads?|hidden|kv|layernorm|layers?|logits?|mlp|moe|mult|multiplier|norm|parallel|position|qk|qkv"
    r"|residual|m?rope|rotary|router|scalar|scaled?|scaling|sinks?|softcap|softcapping|swiglu|theta|window)(_|$)"
)
# These have such a word, and matter only to training, to another engine, or in a model that sets another key too.
_INERT = re.compile(
    r"_.*|.*(dropout|pdrop|implementation|version)|output_(attentions|hidden_states)|(use_)?flash_att.*|use_.*sdpa"
    r"|sliding_window|use_sliding_window|max_window_layers|layer_types|original_max_position_embeddings"
    r"|rope_interleaved|hidden_act|sliding_window_size|router_(aux_loss_coef|jitter_noise)|output_router_logits"
    r"|.*dropout_prob"
)


class NotBuiltError(ModelError):
    """A family, or a variant of one, that ovspec does not build itself. optimum-intel may still export it."""


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise ValueError(f"{name!r} is not implemented")
    return _ACTIVATIONS[name]


ActivationName = Annotated[str, AfterValidator(_activation)]
_Config = TypeVar("_Config", bound="DecoderConfig")
_Model = TypeVar("_Model", bound=BaseModel)


class Mixture(NamedTuple):
    """A layer's experts."""

    num_experts: int
    width: int  # of each one's MLP
    routing: Routing


class DecoderConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, allow_inf_nan=False)
    default_theta: ClassVar[float] = DEFAULT_THETA
    # Keys that the family's published configs have, and that repeat another key or that no implementation reads.
    remarks: ClassVar[tuple[str, ...]] = ()

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: ActivationName = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig

    @classmethod
    def parse(cls: type[_Config], raw: Mapping[str, Any]) -> _Config:
        try:
            config = validated(cls, raw, cls.remarks)
            config.rotation(0)
        except ModelError:
            raise
        except (ValueError, TypeError, ArithmeticError) as error:
            raise ModelError(f"The model's config has rope settings that do not fit together: {error}.") from None
        if config.num_attention_heads % config.kv_heads:
            raise ModelError("The model's config has KV heads that do not divide its heads. Download it again.")
        return config

    @model_validator(mode="before")
    @classmethod
    def _in_todays_words(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        keys = cls.with_rope_gathered(dict(raw))
        types = keys.get("layer_types")
        if isinstance(types, list) and 0 < len(types) < keys.get("num_hidden_layers", 0):
            raise ValueError("layer_types has fewer entries than there are layers")
        return keys

    @classmethod
    def with_rope_gathered(cls, keys: dict[str, Any]) -> dict[str, Any]:
        rope = gather_rope(keys, cls.default_theta)
        return keys | {"rope_parameters": rope}

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def activation(self) -> Activation:
        return "silu" if self.hidden_act == "silu" else "gelu_tanh"

    def rotation(self, layer: int) -> Rotation | None:
        return self.rope_parameters.rotation(self.head_size, self.max_position_embeddings)

    def window(self, layer: int) -> int | None:
        return None

    def mixture(self, layer: int) -> Mixture | None:
        """None for a layer with one MLP."""
        return None


class MixtureConfig(DecoderConfig):
    """For a family with experts."""

    remarks: ClassVar[tuple[str, ...]] = ("num_local_experts",)  # beside num_experts
    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt

    @model_validator(mode="after")
    def _has_enough_experts(self) -> "MixtureConfig":
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("a token would use more experts than there are")
        return self

    def mixture(self, layer: int) -> Mixture | None:
        return Mixture(self.num_experts, self.intermediate_size, Routing(self.num_experts_per_tok))


class SlidingConfig(DecoderConfig):
    """For a family in which each layer sees either a window or everything."""

    sliding_window: PositiveInt | None = None
    layer_types: list[LayerType] | None = None

    def slides_by_default(self, layer: int) -> bool:
        return True

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides_by_default(layer)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer) else None


def validated(kind: type[_Model], raw: Mapping[str, Any], remarks: tuple[str, ...]) -> _Model:
    """Use every key that may change the arithmetic, or refuse it by name."""
    try:
        config = kind.model_validate(raw)
    except ValidationError as error:
        raise _explained(error) from None
    for key, value in (config.model_extra or {}).items():
        if value and _ARITHMETIC.search(key) and not (_INERT.fullmatch(key) or key in remarks):
            raise ModelError(
                f"The model's config sets {key}={value!r}, which ovspec does not implement. "
                "If it has no effect on the model's arithmetic, remove it from config.json."
            )
    return config


def _explained(error: ValidationError) -> ModelError:
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return ModelError(f"The model's config has no {key}. Download it again.")
    if key and first["type"] in ("literal_error", "value_error", "extra_forbidden"):
        return NotBuiltError(f"its config sets {key}={first['input']!r}")
    return ModelError(f"The model's config has a bad {key or 'value'}: {first['msg']}. Download it again.")
