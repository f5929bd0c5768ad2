"""Published heads: checks that one fits its target, and settles what its config leaves in doubt."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ovspec.architectures.dflash import DFlashConfig
from ovspec.architectures.eagle3 import HeadConfig
from ovspec.architectures.gemma4 import Gemma4Config
from ovspec.architectures.gemma4_assistant import AssistantConfig, kv_widths
from ovspec.architectures.registry import build_model, parse_config
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.layout import is_exported
from ovspec.bundles.sources import Source
from ovspec.conversion import head_fit, trial
from ovspec.conversion.exported_head import read_exported_tensors
from ovspec.conversion.head_fit import Target
from ovspec.errors import InputError, ModelError
from ovspec.graph.weights import Weight
from ovspec.importing.exports import shared_weights
from ovspec.loaders.checkpoint import read_tensors
from ovspec.loaders.heads.checkpoints import (
    EMBEDDING,
    LM_HEAD,
    Config,
    HeadCheckpoint,
    dflash_checkpoint,
    eagle3_checkpoint,
)
from ovspec.loaders.heads.dflash_config import parse_dflash_config
from ovspec.loaders.heads.eagle3_config import parse_head_config
from ovspec.loaders.stored import Checkpoint
from ovspec.transforms.tap_layers import check_taps, default_taps
from ovspec.utils.files import read_json

log = logging.getLogger("ovspec")

_TRAINERS_ROPE_BASE = 10000.0  # what several trainers used, whatever their config said
_CLEARLY_BETTER = 1.02
# Mean cosines between rows. Compression lowers them a little.
_SAME_EMBEDDING = 0.9
_SAME_LM_HEAD = 0.99


def read_eagle3(source: Source, target: ModelConfig, hidden_layers: Sequence[int] | None) -> HeadCheckpoint[HeadConfig]:
    """A head that fits the target's shapes, with its taps settled."""
    folder = source.small_files()
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} has no config.json, so it is not an Eagle3 head. Check the path.")
    config = parse_head_config(read_json(folder / "config.json"))
    needs_embedding = config.hidden_size != config.target_hidden_size
    head = eagle3_checkpoint(config, _stored_tensors(source, with_embedding=needs_embedding))
    head.build()

    fix = "Use the head that was trained for this target, or `ovspec train` one."
    if config.target_hidden_size != target.hidden_size:
        raise ModelError(
            f"The head is for a target of width {config.target_hidden_size}, not {target.hidden_size}. {fix}"
        )
    if config.vocab_size != target.vocab_size:
        raise ModelError(f"The head is for a vocabulary of {config.vocab_size} tokens, not {target.vocab_size}. {fix}")
    if needs_embedding and EMBEDDING not in head.tensors:
        raise ModelError(f"The head's width differs from the target's, and it has no embed_tokens of its own. {fix}")
    return head.with_config(taps=_taps(config.taps or default_taps(target.layers), hidden_layers, target))


def read_dflash(
    source: Source, target: ModelConfig, hidden_layers: Sequence[int] | None
) -> HeadCheckpoint[DFlashConfig]:
    config = parse_dflash_config(read_json(source.small_files() / "config.json"))
    sizes = {
        "width": (config.layer.hidden_size, target.hidden_size),
        "vocabulary": (config.layer.vocab_size, target.vocab_size),
        "layer count": (config.target_layers or target.layers, target.layers),
    }
    for name, (wanted, found) in sizes.items():
        if wanted != found:
            raise ModelError(
                f"The draft is for a target whose {name} is {wanted}, not {found}. "
                "Use the draft that was trained for this target."
            )
    taps = _taps(config.taps or config.default_taps(target.layers), hidden_layers, target)
    head = dflash_checkpoint(config, _stored_tensors(source)).with_config(taps=taps)
    head.build()
    return head


def read_assistant(source: Source, target_config: Mapping[str, Any]) -> Checkpoint:
    raw = read_json(source.small_files() / "config.json")
    config = AssistantConfig.parse(raw)
    target = parse_config(target_config)
    own = config.target_width, config.text.vocab_size, kv_widths(config.text)
    if not isinstance(target, Gemma4Config) or own != (target.hidden_size, target.vocab_size, kv_widths(target)):
        raise ModelError(f"{source.name} is the assistant of another model. Use the one that was made for this target.")
    head = Checkpoint(raw, _stored_tensors(source))
    build_model(head.config, head.tensors, "The assistant")
    return head


def _stored_tensors(source: Source, *, with_embedding: bool = False) -> dict[str, Weight]:
    place = source.weights()
    if source.is_gguf:
        from ovspec.loaders.gguf.heads import open_head

        return open_head(place).tensors
    return read_exported_tensors(place, with_embedding=with_embedding) if is_exported(place) else read_tensors(place)


def _taps(stated: Sequence[int], hidden_layers: Sequence[int] | None, target: ModelConfig) -> tuple[int, ...]:
    if hidden_layers and len(hidden_layers) != len(stated):
        raise InputError(f"The head reads {len(stated)} layers, and hidden_layers names {len(hidden_layers)}.")
    taps = tuple(hidden_layers or stated)
    check_taps(taps, target.layers)
    return taps


def fit_eagle3(
    head: HeadCheckpoint[HeadConfig], bundle: Bundle, rope_theta: float | None, *, own_embedding: bool
) -> tuple[HeadCheckpoint[HeadConfig], dict[str, Any]]:
    """The head as it is to be stored, and what the manifest needs to know about it."""
    embedding = shared_weights(bundle.target)["embedding"]
    target = Target(embedding, trial.samples(bundle, head.config.taps or ()))
    if head.config.hidden_size == bundle.config.hidden_size and not own_embedding:
        head = _with_targets_embedding(head, target)
    head = _with_better_rope(head, target, rope_theta)
    return head, {
        "normed_state": head.config.feed_normed_state,
        "fp16_scales": head_fit.eagle3_scales(head, target).model_dump(),
        "sliding_window": head.config.window,
        "rope_theta": head.config.rope["rope_theta"],
    }


def fit_dflash(
    head: HeadCheckpoint[DFlashConfig], bundle: Bundle, *, own_embedding: bool
) -> tuple[HeadCheckpoint[DFlashConfig], dict[str, Any]]:
    shared = shared_weights(bundle.target)
    lm_head = shared["lm_head"]
    target = Target(shared["embedding"], trial.samples(bundle, head.config.taps or ()))
    stored = head.tensors.get(LM_HEAD)  # one with a smaller vocabulary is kept, since it is quicker
    if stored and stored.shape == lm_head.shape and _similarity(stored, lm_head, stored.chunks()) > _SAME_LM_HEAD:
        head = head.without(LM_HEAD)
    if not own_embedding:
        head = _with_targets_embedding(head, target)
    config = head.config
    return head_fit.fit_dflash_to_fp16(head, target), {
        "block_size": config.block_size,
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": config.sample_from_anchor,
        "attention": [layer.model_dump() for layer in config.attention],
    }


def _with_targets_embedding(head: HeadCheckpoint[Config], target: Target) -> HeadCheckpoint[Config]:
    tokens = sorted({token for sample in target.samples for token in sample.tokens})
    rows = (slice(token, token + 1) for token in tokens)
    if (stored := head.tensors.get(EMBEDDING)) and _similarity(stored, target.embedding, rows) < _SAME_EMBEDDING:
        log.warning(
            "The head's stored embedding is not the target's; it may be random. The target's is used. "
            "If the head was trained with its own, add --head-embedding own."
        )
    return head.without(EMBEDDING)


def _similarity(first: Weight, second: Weight, runs_of_rows: Iterable[slice]) -> float:
    """The mean cosine between their rows."""
    cosines = []
    for rows in runs_of_rows:
        ours = first.floats(rows)
        theirs = second.floats(rows)
        lengths = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
        cosines.append((ours * theirs).sum(-1) / np.maximum(lengths, np.finfo(np.float32).tiny))
    return float(np.concatenate(cosines).mean())


def _with_better_rope(
    head: HeadCheckpoint[HeadConfig], target: Target, override: float | None
) -> HeadCheckpoint[HeadConfig]:
    """The base is the config's or the user's. If another may be right, both are tried, and the user is told."""

    def with_base(base: float) -> HeadCheckpoint[HeadConfig]:
        return head.with_config(rope=dict(head.config.rope, rope_theta=float(base)))

    stated = head.config.rope["rope_theta"]
    used = override or stated
    rival = stated if used != stated or head.config.rope_is_known else _TRAINERS_ROPE_BASE
    if rival != used:
        own, other = (head_fit.tokens_per_pass(with_base(base), target) for base in (used, rival))
        report = f"Rope base {used:.0f} gives {own:.2f} tokens per pass, and {rival:.0f} gives {other:.2f}."
        if other > _CLEARLY_BETTER * own:
            log.warning("%s The second is better: convert again with --rope-theta %.0f.", report, rival)
        else:
            log.info("%s Keeping the first.", report)
    return with_base(used)
