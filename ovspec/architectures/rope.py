"""From a config's rope settings to the frequencies and the gain that they stand for."""

import math
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from ovspec.graph.ops import Rotation

DEFAULT_THETA = 10_000.0


def gather_rope(keys: dict[str, Any], default_theta: float = DEFAULT_THETA) -> dict[str, Any]:
    """Remove the rope settings from a config, old style or new, and return them in the new style."""
    rope = {"rope_theta": keys.pop("rope_theta", None) or default_theta}
    rope |= keys.pop("rope_parameters", None) or {}
    rope |= keys.pop("rope_scaling", None) or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.pop("type", None)
    return {name: value for name, value in rope.items() if value is not None}


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    # A bundle's context ends where dynamic and long rope would begin to change with the text's length.
    # On text, the three axes of mrope hold the same position.
    rope_type: Literal["default", "dynamic", "mrope", "linear", "llama3", "yarn", "longrope", "proportional"] = (
        "default"
    )
    rope_theta: float = Field(DEFAULT_THETA, gt=1)
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    attention_factor: PositiveFloat | None = None
    # Llama 3's
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    # YaRN's
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    finetuned: bool = False  # a remark
    # LongRoPE's
    short_factor: list[PositiveFloat] | None = None
    long_factor: list[PositiveFloat] | None = None
    # mrope's
    mrope_section: list[int] | None = None
    mrope_interleaved: bool = False

    def rotation(self, head_size: int, max_positions: int) -> Rotation:
        """Raises `ValueError` if a setting that the type needs is missing."""
        if self.rope_type == "proportional":
            return self._proportional(head_size)
        size = int(head_size * self.partial_rotary_factor)
        if size % 2 or not size:
            raise ValueError(f"{size} values of a head cannot be turned in pairs")
        frequencies = self.rope_theta ** -(np.arange(0, size, 2) / size)
        original = self.original_max_position_embeddings or max_positions
        factor = self.factor or max_positions / original
        gain = 1.0
        if self.rope_type == "linear":
            frequencies /= self._needed("factor")
        elif self.rope_type == "llama3":
            frequencies = _blend(frequencies, self._needed("factor"), self._llama3_kept(frequencies, original))
        elif self.rope_type == "yarn":
            frequencies = _blend(frequencies, self._needed("factor"), self._yarn_kept(size, original))
            gain = self.attention_factor or self._yarn_gain(factor)
        elif self.rope_type == "longrope":
            frequencies /= np.array(self._needed("short_factor"))
            gain = self.attention_factor or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        return Rotation(tuple(frequencies.astype(np.float32).tolist()), gain)

    def _proportional(self, head_size: int) -> Rotation:
        """Gemma 4 pairs values as if it turned the whole head, and leaves the slow pairs where they are."""
        frequencies = self.rope_theta ** -(np.arange(0, head_size, 2) / head_size) / (self.factor or 1)
        frequencies[int(head_size * self.partial_rotary_factor) // 2 :] = 0
        return Rotation(tuple(frequencies.astype(np.float32).tolist()))

    def _needed(self, name: str) -> Any:
        if getattr(self, name) is None:
            raise ValueError(f"the rope scaling {self.rope_type!r} has no {name}")
        return getattr(self, name)

    def _llama3_kept(self, frequencies: np.ndarray, original: int) -> np.ndarray:
        """Values that turn many times within the original context keep their frequency."""
        low = self._needed("low_freq_factor")
        high = self._needed("high_freq_factor")
        turns = original * frequencies / (2 * math.pi)
        return np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > low).astype(float)

    def _yarn_kept(self, size: int, original: int) -> np.ndarray:
        def index_that_turns(times: float) -> float:
            return size * math.log(original / (times * 2 * math.pi)) / (2 * math.log(self.rope_theta))

        first = index_that_turns(self.beta_fast)
        last = index_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        return 1 - np.clip((np.arange(size // 2) - first) / ((last - first) or 0.001), 0, 1)

    def _yarn_gain(self, factor: float) -> float:
        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        return gain(self.mscale) / gain(self.mscale_all_dim) if self.mscale and self.mscale_all_dim else gain(1)


def _blend(frequencies: np.ndarray, factor: float, kept: np.ndarray) -> np.ndarray:
    return frequencies * (kept + (1 - kept) / factor)
