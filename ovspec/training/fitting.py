"""Fits a head to the written conversations, and saves it with its card."""

import logging
from collections.abc import Callable, Sequence

import torch

from ovspec.bundles.bundle import Bundle
from ovspec.conversion.acceptance import POOR_TOKENS_PER_PASS
from ovspec.training import report
from ovspec.training.checkpoint import Checkpoint, write_checkpoint
from ovspec.training.objective import Objective
from ovspec.training.settings import RunFolder, TrainOptions
from ovspec.training.shards import Shards, endless, epoch
from ovspec.training.trainer import Recipe, Trainer, feature_rms, new_head, training_device
from ovspec.transforms import graph
from ovspec.transforms.reading import read_graph

log = logging.getLogger("ovspec")

_CONTINUED_RATE = 3e-4


def fit_head(
    bundle: Bundle,
    taps: Sequence[int],
    start: Checkpoint | None,
    shards: Shards,
    folder: RunFolder,
    options: TrainOptions,
    seconds: float,
    on_progress: Callable[[float, str], None],
) -> None:
    target, width, device = read_graph(bundle.target), bundle.config.hidden_size, training_device()
    embedding = torch.from_numpy(graph.read_weight(graph.embedding(target).input_value(0)))
    lm_head = torch.from_numpy(graph.lm_head_weights(target))
    training = shards.training
    held_out = shards.held_out or training[:8]
    rate = options.learning_rate
    if start:
        recipe = Recipe(seconds, _CONTINUED_RATE if rate is None else rate, single_step_share=0.0)
    else:
        recipe = Recipe(seconds, Recipe.learning_rate if rate is None else rate)
        size = options.draft_vocab_size or max(8192, len(lm_head) // 8)
        start = new_head(bundle.config.raw, taps, lm_head, (c.tokens[c.answer_start :] for c in training), size)
    objective = Objective(start, embedding, lm_head, feature_rms(epoch(training[:64], width, device)))
    trainer = Trainer(objective, recipe, folder.state, device)
    drawn = 0

    def show() -> None:
        nonlocal drawn
        text = "Training"
        if trainer.curve:
            last = trainer.curve[-1]
            depths = " ".join(f"{share:.0%}" for share in last["by_depth"])
            text += f": held-out acceptance {depths}, {last['tokens_per_pass']:.2f} tokens per pass"
        if len(trainer.curve) > drawn:
            drawn = len(trainer.curve)
            report.draw_curve(trainer.curve, folder.output / report.CURVE)
        on_progress(min(trainer.progress, 1.0), text)

    trainer.run(endless(training, width, device), lambda: epoch(held_out, width, device), show)
    name = str(bundle.manifest.source or folder.record["target"])
    write_checkpoint(objective.checkpoint(), folder.output, {"target": name})
    facts = {
        "conversations": len(training),
        "tokens": sum(len(conversation.tokens) for conversation in training),
        "held_out": len(held_out),
        "prompts": "its owner's prompts" if options.prompts else "varied openings",
        "start": "an earlier head" if options.from_head else "random weights",
        "device": "the CPU" if device.type == "cpu" else "a GPU",
    }
    folder.save(curve=trainer.curve, facts=facts)
    report.write_card(folder.output, name, taps, facts, trainer.curve[-1])
    if (reached := trainer.curve[-1]["tokens_per_pass"]) < POOR_TOKENS_PER_PASS:
        log.warning("At %.2f tokens per pass, this head is too weak to gain speed. Train with more --minutes.", reached)
