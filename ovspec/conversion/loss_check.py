"""The short form of `ovspec eval` that ends an int4 conversion: the export before and after it is compressed."""

import logging
from contextlib import closing

from ovspec.bundles.bundle import Bundle
from ovspec.conversion.divergence import LARGE_DIVERGENCE, Divergence, EngineScorer, with_answers
from ovspec.conversion.export.compression import Compression
from ovspec.conversion.trial import trial_engine
from ovspec.pipelines.options import RunOptions
from ovspec.text.passages import read_passages
from ovspec.text.prompt_file import evaluation_prompts

log = logging.getLogger("ovspec")

_PROMPTS = 8
_ANSWER_TOKENS = 40
_FINEST_GROUP = 32
_SUGGESTED_RATIO = 0.6


class LossCheck:
    def __init__(self, uncompressed: Bundle) -> None:
        with closing(trial_engine(uncompressed, RunOptions(drafter="none"))) as engine:
            scorer = EngineScorer(engine)
            prompts = read_passages(evaluation_prompts()[:_PROMPTS], engine.tokenizer, engine.max_context)
            passages = with_answers(prompts, scorer, _ANSWER_TOKENS, engine.max_context)
            self._baseline = [(passage, scorer.logits(passage)) for passage in passages]

    def measure(self, compressed: Bundle) -> dict[str, float]:
        divergence = Divergence()
        with closing(trial_engine(compressed, RunOptions(drafter="none"))) as engine:
            for passage, reference_logits in self._baseline:
                divergence.add(passage, EngineScorer(engine).logits(passage), reference_logits)
        figures = divergence.figures()
        return {name: round(figures[name], 4) for name in ("kl_divergence", "top1_agreement", "tokens")}


def report_loss(figures: dict[str, float], compression: Compression) -> None:
    line = (
        f"int4 against the original: KL divergence {figures['kl_divergence']:.3f}, "
        f"top-1 agreement {figures['top1_agreement']:.0%}, on {figures['tokens']} tokens."
    )
    if figures["kl_divergence"] < LARGE_DIVERGENCE:
        log.info("%s `ovspec eval` measures more.", line)
    else:
        log.warning("%s That is a large loss: try %s.", line, ", or ".join(_remedies(compression)))


def _remedies(compression: Compression) -> list[str]:
    """Those that are not in use yet, cheapest to run first."""
    remedies = []
    if not (compression.awq and compression.scale_estimation):
        remedies.append("--awq --scale-estimation")
    if compression.group_size == -1 or (compression.group_size or 0) > _FINEST_GROUP:
        remedies.append(f"--group-size {_FINEST_GROUP}")
    if (compression.ratio or 1) > _SUGGESTED_RATIO:
        remedies.append(f"--ratio {_SUGGESTED_RATIO}")
    return [*remedies, "--weight-format int8"]
