"""What a family of vision-language models has to say: how a picture becomes tokens, and those become rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from ovspec.errors import InputError, ModelError
from ovspec.graph import ops
from ovspec.graph.builder import Builder
from ovspec.graph.ops import Rotation, Value

if TYPE_CHECKING:  # a text-only run never imports Pillow
    from PIL.Image import Image

    from ovspec.vision.pictures import Picture

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # as Pillow and preprocessor configs number them
CHANNELS = 3

# Runs one of an export's graphs, by the part of its name between `openvino_` and `_model`. Gives all its outputs.
RunGraph = Callable[[str, Mapping[str, np.ndarray]], list[np.ndarray]]

_Settings = TypeVar("_Settings", bound="Settings")

POSITION_AXES = 3  # of a decoder's row, where it has several: time, line and column


@dataclass(frozen=True)
class Layout:
    """One picture in a prompt. It is cut into tiles, and each tile becomes a run of rows."""

    size: tuple[int, int]  # the width and height that it is resized to
    grid: tuple[int, int]  # of a tile's tokens: lines and columns
    texts: tuple[str, ...]  # before each tile, and after the last

    @property
    def num_tiles(self) -> int:
        return len(self.texts) - 1

    @property
    def tile_tokens(self) -> int:
        return self.grid[0] * self.grid[1]


@dataclass(frozen=True, eq=False)
class PromptImage:
    picture: "Picture"
    layout: Layout
    starts: tuple[int, ...]  # each tile's first row in the prompt

    def moved_by(self, rows: int) -> "PromptImage":
        return replace(self, starts=tuple(start + rows for start in self.starts))


@dataclass(frozen=True)
class Wiring:
    """How a decoder takes an image's rows."""

    width: int  # of its residual stream
    # The layers whose input gets a part of each row. The first one's replaces the embedding, and the others are added.
    num_layers: int = 1
    rotation: Rotation | None = None  # the decoder's, if its positions have several axes
    bidirectional: Literal["none", "sliding", "all"] = "none"  # the layers in which an image's rows see each other

    @property
    def row_width(self) -> int:
        return self.num_layers * self.width

    def is_bidirectional(self, window: int | None) -> bool:
        return self.bidirectional == "all" or (self.bidirectional == "sliding" and window is not None)


class Settings(BaseModel):
    """Some keys of one of a model's configs, with transformers' defaults."""

    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True, allow_inf_nan=False)

    @classmethod
    def parse(cls: type[_Settings], raw: Mapping[str, Any]) -> _Settings:
        try:
            return cls.model_validate({key: value for key, value in raw.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise ModelError(
                f"The model's settings for images have a {key} that ovspec cannot use: {first['msg']}."
            ) from None


class Preprocessor(Settings):
    do_resize: Literal[True] = True
    resample: int = Field(BICUBIC, ge=0, le=5)
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)

    def normalised(self, image: "Image") -> np.ndarray:
        """[channel, line, column]"""
        values = np.asarray(image, np.float32) * np.float32(self.rescale_factor if self.do_rescale else 1)
        if self.do_normalize:
            values = (values - np.array(self.image_mean, np.float32)) / np.array(self.image_std, np.float32)
        return values.transpose(2, 0, 1)


class Family(ABC):
    """It is made from a model's whole `config.json` and its preprocessor's config, and reads no weight."""

    template_mark: ClassVar[str]  # what its chat template writes for an image
    image_token: ClassVar[str]  # the token at each of an image's rows
    reads_padding: ClassVar[bool] = False  # whether the decoder is given the padding token there instead
    wiring: Wiring
    tower_rotation: Rotation | None = None

    @abstractmethod
    def __init__(self, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> None: ...

    @property
    def written_mark(self) -> str:
        """What stands for an image where the template writes none, as in a tool's result."""
        return self.template_mark

    def most_bidirectional_rows(self, max_tokens: int | None) -> int:
        """The most rows that see each other, and so must share a pass."""
        return 0

    @abstractmethod
    def layout(self, width: int, height: int, max_tokens: int | None) -> Layout:
        """With `max_tokens`, its tiles have no more rows than that."""

    @abstractmethod
    def tiles(self, image: "Image", layout: Layout) -> Iterator[np.ndarray]:
        """The normalised pixels of each, as [channel, line, column]."""

    @abstractmethod
    def build(self, graph: Builder) -> Value:
        """The tower, from one tile's patches to its rows."""

    @abstractmethod
    def tower_inputs(self, tile: np.ndarray) -> "Patches": ...

    @abstractmethod
    def run_export(self, run: RunGraph, tile: np.ndarray) -> np.ndarray:
        """A tile's rows from the graphs of a ready-made export."""


@dataclass(frozen=True)
class Patches:
    """A tile as a tower reads it. Those that merge into one token follow each other."""

    pixels: np.ndarray  # [patch, channel, line, column]
    places: np.ndarray  # [patch, 2]: its line and its column
    # Its position embedding is a weighted sum of some rows of a table. Both are [patch, term].
    table_rows: np.ndarray
    table_weights: np.ndarray


def cut_patches(tile: np.ndarray, size: int, merge: int) -> tuple[np.ndarray, np.ndarray]:
    """Their pixels and their places, in squares of `merge` by `merge` patches."""
    _, height, width = tile.shape
    lines, columns = height // size, width // size
    squares = np.indices((lines, columns)).reshape(2, lines // merge, merge, columns // merge, merge)
    places = squares.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
    whole = tile[:, : lines * size, : columns * size].reshape(CHANNELS, lines, size, columns, size)
    return whole.transpose(1, 3, 0, 2, 4)[places[:, 0], places[:, 1]], places


def grid_rotation(head_size: int, theta: float, axes: tuple[int, int]) -> Rotation:
    """Half of a head's pairs turn with one axis of a patch's place, and the rest with the other."""
    half = head_size // 2
    frequencies = (theta ** -(np.arange(0, half, 2) / half)).astype(np.float32).tolist()
    return Rotation(tuple(frequencies * 2), axes=tuple(axis for axis in axes for _ in frequencies))


def attend_to_all(graph: Builder, qkv: list[Value], head_size: int, scale: float) -> Value:
    return graph.emit(ops.BidirectionalAttention, "attention", qkv[0].width, *qkv, head_size=head_size, scale=scale)


def too_few_tokens(least: int, max_tokens: int) -> InputError:
    return InputError(f"This model needs {least} tokens for an image, and max_image_tokens is {max_tokens}. Raise it.")
