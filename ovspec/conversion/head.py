"""Adds an Eagle3 head to a bundle: checks that it belongs to the target, tunes what is in doubt, exports it."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.layout import is_exported
from ovspec.conversion import trial
from ovspec.conversion.export import fit
from ovspec.conversion.export.checkpoint import Checkpoint, read_checkpoint
from ovspec.conversion.export.exported_head import read_exported_head
from ovspec.conversion.export.head_ir import export_head
from ovspec.errors import InputError, ModelError
from ovspec.transforms import graph
from ovspec.transforms.reading import read_graph
from ovspec.transforms.tap_layers import check_taps, default_taps

log = logging.getLogger("ovspec")

_TRAINERS_ROPE_BASE = 10000.0  # what several trainers used, whatever their config said


def read_head(folder: Path, target: ModelConfig, hidden_layers: Sequence[int] | None = None) -> Checkpoint:
    """A head that fits the target's shapes, with its taps settled."""
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} has no config.json, so it is not an Eagle3 head. Check the path.")
    checkpoint = read_exported_head(folder) if is_exported(folder) else read_checkpoint(folder)
    config, fix = checkpoint.head.config, "Use the head that was trained for this target, or `ovspec train` one."
    if config.target_hidden_size != target.hidden_size:
        raise ModelError(
            f"The head is for a target of width {config.target_hidden_size}, not {target.hidden_size}. {fix}"
        )
    if config.vocab_size != target.vocab_size:
        raise ModelError(f"The head is for a vocabulary of {config.vocab_size} tokens, not {target.vocab_size}. {fix}")
    if config.hidden_size != target.hidden_size and checkpoint.embedding is None:
        raise ModelError(f"The head's width differs from the target's, and it has no embed_tokens of its own. {fix}")
    taps = tuple(hidden_layers or config.taps or default_taps(target.layers))
    if len(taps) != config.tap_count:
        raise InputError(f"The head reads {config.tap_count} layers, and hidden_layers names {len(taps)}.")
    check_taps(taps, target.layers)
    return checkpoint.with_config(taps=taps)


def add_head(
    checkpoint: Checkpoint,
    target: Bundle,
    output: Path,
    weight_format: str,
    rope_theta: float | None,
    own_embedding: bool,
) -> dict[str, Any]:
    """Write the head to `output`, and return what the manifest needs to know about it."""
    samples = samples_of(target, checkpoint.head.config.taps or (), embedding_table(target))
    stored = checkpoint.embedding
    if stored is not None and stored.shape[1] == target.config.hidden_size and not own_embedding:
        fit.warn_unless_targets(stored, samples)
        checkpoint = replace(checkpoint, embedding=None)
    checkpoint = _choose_rope(checkpoint, samples, rope_theta)
    export_head(checkpoint, output, weight_format)
    return {
        "normed_state": checkpoint.head.config.feed_normed_state,
        "fp16_scales": asdict(fit.fp16_scales(checkpoint, samples)),
        "sliding_window": checkpoint.head.config.window,
        "rope_theta": checkpoint.head.config.rope["rope_theta"],
    }


def embedding_table(target: Bundle) -> np.ndarray:
    return graph.read_weight(graph.embedding(read_graph(target.target)).input_value(0))


def samples_of(target: Bundle, taps: Sequence[int], table: np.ndarray) -> list[fit.Sample]:
    answers = trial.answers_with_features(target, taps)
    return [fit.Sample(tokens, start, features, table[tokens[:-1]]) for tokens, start, features in answers]


def _choose_rope(checkpoint: Checkpoint, samples: Sequence[fit.Sample], override: float | None) -> Checkpoint:
    config = checkpoint.head.config
    stated = config.rope["rope_theta"]
    used = override or stated
    rival = stated if used != stated else used if config.rope_is_known else _TRAINERS_ROPE_BASE
    heads = {base: checkpoint.with_config(rope=dict(config.rope, rope_theta=float(base))) for base in (used, rival)}
    if rival != used:
        scores = {base: fit.tokens_per_pass(head, samples) for base, head in heads.items()}
        report = (
            f"Rope base {used:.0f} gives {scores[used]:.2f} tokens per pass, and {rival:.0f} gives {scores[rival]:.2f}."
        )
        if scores[rival] > 1.02 * scores[used]:
            log.warning("%s The second is better: convert again with --rope-theta %.0f.", report, rival)
        else:
            log.info("%s Keeping the first.", report)
    return heads[used]
