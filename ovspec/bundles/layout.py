"""Which of an export's files hold its decoder."""

import re
from pathlib import Path

from ovspec.bundles.config import ModelConfig

GRAPH = "openvino_model.xml"
# A vision-language export has these two instead, beside its vision models.
LANGUAGE_GRAPH = "openvino_language_model.xml"
EMBEDDING_GRAPH = "openvino_text_embeddings_model.xml"
PER_LAYER_GRAPH = "openvino_text_embeddings_per_layer_model.xml"  # Gemma 4's second embedding
MTP_GRAPH = "openvino_mtp_model.xml"  # and this one, if its checkpoint has an MTP head
DESCRIPTION = "ovspec_model.json"  # beside a graph that ovspec has built, or in place of one that is yet to be
# The vision tower that ovspec builds, and its settings.
TOWER_GRAPH = "ovspec_vision.xml"
VISION = "ovspec_vision.json"
# An export's. Only Qwen's has more than the first.
VISION_GRAPHS = tuple(f"openvino_vision_embeddings{part}_model.xml" for part in ("", "_pos", "_merger"))

_MOST_SMALL_BYTES = 600_000_000
_STATE_SHAPE = re.compile(rb'variable_shape="([^"]*)"')


def graph_files(folder: Path) -> list[Path]:
    """The decoder's own comes first."""
    if folder.name == MTP_GRAPH:  # a head that has no folder of its own
        return [folder]
    if (folder / LANGUAGE_GRAPH).is_file() and not (folder / GRAPH).is_file():
        per_layer = [folder / PER_LAYER_GRAPH] if (folder / PER_LAYER_GRAPH).is_file() else []
        return [folder / LANGUAGE_GRAPH, folder / EMBEDDING_GRAPH, *per_layer]
    return [folder / GRAPH]


def weight_files(folder: Path) -> list[Path]:
    return [file.with_suffix(".bin") for file in graph_files(folder)]


def is_exported(folder: Path) -> bool:
    return graph_files(folder)[0].is_file()


def is_linked(folder: Path) -> bool:
    """Whether it only points at the files that it was converted from, and has no graph yet."""
    return (folder / DESCRIPTION).is_file() and not is_exported(folder)


def mtp_graph(folder: Path) -> Path | None:
    file = folder / MTP_GRAPH
    return file if file.is_file() and file.with_suffix(".bin").is_file() else None


def is_small(folder: Path) -> bool:
    return weight_files(folder)[0].stat().st_size <= _MOST_SMALL_BYTES


def has_recurrent_state(folder: Path) -> bool:
    """A KV cache grows along an axis, besides the batch's. This is far quicker than reading the graph."""
    if is_linked(folder):
        return ModelConfig(folder).lists_recurrent_layers
    shapes = _STATE_SHAPE.findall(graph_files(folder)[0].read_bytes())
    return any(all(size.strip().isdigit() for size in shape.split(b",")[1:]) for shape in shapes)


def attends_by_position(folder: Path) -> bool:
    """Whether its attention goes by `position_ids` and a mask that can be edited. With ALiBi, it counts cached rows."""
    text = graph_files(folder)[0].read_bytes()
    return b"position_ids" in text and b'"ScaledDotProductAttention"' in text
