"""Adds a DFlash draft to a bundle."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ovspec.bundles.bundle import Bundle
from ovspec.conversion.export import fit
from ovspec.conversion.export.dflash import DFlashCheckpoint
from ovspec.conversion.export.dflash_ir import export_dflash, fit_to_fp16
from ovspec.conversion.head import embedding_table, samples_of
from ovspec.transforms import graph
from ovspec.transforms.reading import read_graph

_SAME_WEIGHTS = 0.99  # their mean cosine, which compression lowers a little


def add_dflash(
    checkpoint: DFlashCheckpoint, target: Bundle, output: Path, weight_format: str, own_embedding: bool
) -> dict[str, Any]:
    """Write the draft to `output`, and return what the manifest needs to know about it."""
    config = checkpoint.model.config
    if _has_targets_lm_head(checkpoint, target):
        checkpoint = replace(checkpoint, lm_head=None)
    table = embedding_table(target)
    samples = samples_of(target, checkpoint.taps, table)
    if checkpoint.embedding is not None and not own_embedding:
        fit.warn_unless_targets(checkpoint.embedding, samples)
        checkpoint = replace(checkpoint, embedding=None)
    fit_to_fp16(checkpoint, samples, table)
    export_dflash(checkpoint, output, weight_format)
    return {
        "block_size": config.block_size,
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": config.sample_from_anchor,
        "attention": [layer.model_dump() for layer in config.attention],
    }


def _has_targets_lm_head(checkpoint: DFlashCheckpoint, target: Bundle) -> bool:
    """One with a smaller vocabulary is kept, since it is quicker."""
    stored = checkpoint.lm_head
    if stored is None or len(stored) != target.config.vocab_size:
        return False
    return fit.similarity(stored, graph.lm_head_weights(read_graph(target.target))) > _SAME_WEIGHTS
