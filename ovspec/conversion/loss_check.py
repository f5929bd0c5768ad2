"""The short form of `ovspec eval` that ends an int4 conversion."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from ovspec.architectures.registry import build_decoder
from ovspec.bundles import room
from ovspec.bundles.bundle import Bundle
from ovspec.conversion.decoder_plan import DecoderPlan
from ovspec.conversion.divergence import LARGE_DIVERGENCE, Divergence, EngineScorer, with_answers
from ovspec.conversion.trial import trial_engine
from ovspec.graph.reference import Reference, Rows
from ovspec.loaders.checkpoint import Checkpoint
from ovspec.pipelines.options import RunOptions
from ovspec.text.passages import Passage, read_passages
from ovspec.text.prompt_file import evaluation_prompts
from ovspec.utils import progress
from ovspec.utils.memory import available_memory

log = logging.getLogger("ovspec")

_PROMPTS = 3  # enough to tell a large loss. The original is run in floats, which is most of a conversion's time
_ANSWER_TOKENS = 40
_FINEST_GROUP = 32
_SUGGESTED_RATIO = 0.6


class Original(Protocol):
    def logits(self, passages: Sequence[Passage]) -> Iterator[np.ndarray]:
        """For each, a row for each token that is to be predicted."""


@dataclass(frozen=True)
class StoredOriginal:
    """A checkpoint that ovspec builds. All the passages share one reading of its weights, and little memory."""

    checkpoint: Checkpoint

    def logits(self, passages: Sequence[Passage]) -> Iterator[np.ndarray]:
        model = build_decoder(self.checkpoint.config, self.checkpoint.tensors)
        reference = Reference(model)
        rows = Rows.of_texts([passage.tokens[:-1] for passage in passages])
        (normed,) = reference.run(rows, [model.normed])
        is_scored = np.concatenate([np.arange(1, len(one.tokens)) >= one.start for one in passages])
        (logits,) = reference.run(None, [model.logits], {model.normed: normed[is_scored]})
        return iter(np.split(logits, np.cumsum([len(one.tokens) - one.start for one in passages])[:-1]))


@dataclass(frozen=True)
class ExportedOriginal:
    folder: Path

    def logits(self, passages: Sequence[Passage]) -> Iterator[np.ndarray]:
        with closing(trial_engine(Bundle.open(self.folder), RunOptions(drafter="none"))) as engine:
            yield from map(EngineScorer(engine).logits, passages)


def measure_loss(compressed: Bundle, original: Original) -> dict[str, float] | None:
    """On the compressed model's own answers. None if it does not fit in the memory that is free."""
    size = room.parameter_count(compressed.config.raw) * room.BYTES_PER_WEIGHT["int4"]
    if size > available_memory():
        log.info("Too little memory is free to measure what int4 cost. `ovspec eval` does that.")
        return None
    with closing(trial_engine(compressed, RunOptions(drafter="none"))) as engine:
        scorer = EngineScorer(engine)
        prompts = read_passages(evaluation_prompts()[:_PROMPTS], engine.tokenizer, engine.max_context)
        passages = list(with_answers(prompts, scorer, _ANSWER_TOKENS, engine.max_context))
        own_logits = [scorer.logits(passage) for passage in passages]
    divergence = Divergence()
    with progress.stage("Comparing it with the original"):
        for passage, own, theirs in zip(passages, own_logits, original.logits(passages), strict=True):
            divergence.add(passage, own, theirs)
    figures = divergence.figures()
    return {name: round(figures[name], 4) for name in ("kl_divergence", "top1_agreement", "tokens")}


def report_loss(figures: dict[str, float], plan: DecoderPlan) -> None:
    line = (
        f"int4 against the original: KL divergence {figures['kl_divergence']:.3f}, "
        f"top-1 agreement {figures['top1_agreement']:.0%}, on {figures['tokens']} tokens."
    )
    if figures["kl_divergence"] < LARGE_DIVERGENCE:
        log.info("%s `ovspec eval` measures more.", line)
    else:
        log.warning("%s That is a large loss: try %s.", line, ", or ".join(_remedies(plan)))


def _remedies(plan: DecoderPlan) -> list[str]:
    """Those that are not in use yet, cheapest to run first."""
    compression = plan.compression
    remedies = []
    if not plan.fit and plan.route == "build":
        remedies.append(
            f"leaving out {'--awq and --scale-estimation' if compression.needs_data else '--no-calibration'}"
        )
    elif not plan.fit and not (compression.awq and compression.scale_estimation):
        remedies.append("--awq --scale-estimation")
    if plan.fit and plan.fit.mixes_widths and not plan.uses_nncf:  # it has spent its bits better than these would
        return ["--weight-format int8"]
    if compression.group_size == -1 or (compression.group_size or 0) > _FINEST_GROUP:
        remedies.append(f"--group-size {_FINEST_GROUP}")
    if (compression.ratio or 1) > _SUGGESTED_RATIO:
        remedies.append(f"--ratio {_SUGGESTED_RATIO}")
    return [*remedies, "--weight-format int8"]
