"""The training loop: a time budget, a schedule that follows the clock, and checkpoints to resume from."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ovspec.architectures.eagle3 import HeadConfig
from ovspec.architectures.rope import gather_rope
from ovspec.errors import InferenceError
from ovspec.training.checkpoint import Checkpoint
from ovspec.training.head import Eagle3Head
from ovspec.training.muon import Muon
from ovspec.training.objective import Batch, Objective
from ovspec.utils.files import replacing

_REPORTS = 12
_SECONDS_BETWEEN_SAVES = 90

_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Recipe:
    seconds: float
    learning_rate: float = 3e-3
    tokens_per_update: int = 2048
    steps: int = 3  # a depth that was never unrolled stays poor
    single_step_share: float = 0.4  # early on, one step teaches as much at a third of the cost
    train_lm_head: bool = False  # pays only with tens of millions of tokens


def training_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("xpu" if torch.xpu.is_available() else "cpu")


def new_head(
    target: Mapping[str, Any], taps: Sequence[int], lm_head: Tensor, answers: Iterable[Sequence[int]], vocab_size: int
) -> Checkpoint:
    """An untrained head in the target's own proportions, which drafts the commonest tokens of `answers`."""
    counts = Counter(token for answer in answers for token in answer)
    # Among tokens never seen, low ids are the commoner ones in a BPE vocabulary.
    ranked = sorted(range(len(lm_head)), key=lambda token: -counts[token])
    target_ids = torch.tensor(sorted(ranked[:vocab_size]))
    width, heads = target["hidden_size"], target["num_attention_heads"]
    config = HeadConfig(
        hidden_size=width,
        target_hidden_size=width,
        intermediate_size=target["intermediate_size"],
        heads=heads,
        kv_heads=target.get("num_key_value_heads") or heads,
        head_dim=target.get("head_dim") or width // heads,
        vocab_size=len(lm_head),
        draft_vocab_size=len(target_ids),
        rms_norm_eps=target.get("rms_norm_eps", _NORM_EPSILON),
        rope={"rope_type": "default", "rope_theta": _rope_base(target)},
        max_positions=target["max_position_embeddings"],
        taps=tuple(taps),
    )
    head = Eagle3Head(config)
    head.lm_head.weight.data.copy_(lm_head[target_ids])
    return Checkpoint(head, target_ids)


def _rope_base(target: Mapping[str, Any]) -> float:
    """Where layers differ in it, that of those which see everything, as the head does."""
    rope = gather_rope(dict(target))
    return rope.get("full_attention", rope)["rope_theta"]


def feature_rms(batches: Iterable[Batch]) -> Tensor:
    """Each channel's size, without the first position, whose values are outliers."""
    rows = torch.cat([batch.features[i, 1:length] for batch in batches for i, length in enumerate(batch.lengths)])
    return rows.float().square().mean(0).sqrt().clamp_min(1e-3).cpu()


class Trainer:
    def __init__(self, objective: Objective, recipe: Recipe, state_file: Path, device: torch.device) -> None:
        self.objective = objective.to(device)
        self.curve: list[dict[str, Any]] = []
        self.seconds = 0.0
        self.updates = 0
        self.tokens = 0
        self._recipe, self._state_file, self._device = recipe, state_file, device
        head = objective.head
        head.lm_head.requires_grad_(recipe.train_lm_head)
        matrices = [p for p in head.parameters() if p.ndim == 2 and p is not head.lm_head.weight]
        others = [p for p in head.parameters() if p.requires_grad and (p.ndim == 1 or p is head.lm_head.weight)]
        self._optimisers = (Muon(matrices, 0.05), torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0.0))
        if state_file.is_file():
            self._restore()

    @property
    def progress(self) -> float:
        return self.seconds / self._recipe.seconds

    def run(
        self, batches: Iterator[Batch], held_out: Callable[[], Iterable[Batch]], on_update: Callable[[], None]
    ) -> None:
        """Train until the budget is spent. Ctrl-C saves first; a kill loses `_SECONDS_BETWEEN_SAVES` at most."""
        loss = 0.0
        started, saved = time.monotonic() - self.seconds, self.seconds
        try:
            while self.progress < 1:
                loss = self._update(batches)
                self.seconds = time.monotonic() - started
                if self.progress >= min(1, (len(self.curve) + 1) / _REPORTS):
                    self._report(loss, held_out())
                if self.seconds - saved > _SECONDS_BETWEEN_SAVES:
                    self.save()
                    saved = self.seconds
                on_update()
        except KeyboardInterrupt:
            self.save()
            raise
        if not self.curve or self.curve[-1]["tokens"] != self.tokens:  # resumed with its time already spent
            self._report(loss, held_out())
            on_update()
        self.save()

    def _update(self, batches: Iterator[Batch]) -> float:
        recipe, progress = self._recipe, self.progress
        steps = 1 if progress < recipe.single_step_share else recipe.steps
        tokens, total = 0, 0.0
        while tokens < recipe.tokens_per_update:
            batch = next(batches)
            with self._autocast():
                loss = self.objective.loss(batch, steps, feature_weight=0.5 * (1 - progress))
            (loss / recipe.tokens_per_update).backward()
            tokens, total = tokens + sum(batch.lengths), total + loss.item()
        if not torch.nn.utils.clip_grad_norm_(self.objective.head.parameters(), 1.0).isfinite():
            raise InferenceError("Training diverged. Add --resume and a lower --learning-rate.")
        rate = recipe.learning_rate * min((self.updates + 1) / 10, 1.0, 0.02 + (1 - progress) / 0.6)
        for optimiser, share in zip(self._optimisers, (1.0, 0.3), strict=True):
            for group in optimiser.param_groups:
                group["lr"] = rate * share
            optimiser.step()
            optimiser.zero_grad()
        self.updates += 1
        self.tokens += tokens
        return total / tokens

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._device.type != "cpu")

    def _report(self, loss: float, held_out: Iterable[Batch]) -> None:
        with self._autocast():
            acceptance = self.objective.acceptance(held_out)
        self.curve.append({"minutes": self.seconds / 60, "tokens": self.tokens, "loss": loss} | vars(acceptance))

    def save(self) -> None:
        state = {
            "objective": self.objective.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
            "counters": [self.seconds, self.updates, self.tokens, self.curve],
        }
        with replacing(self._state_file) as scratch:
            torch.save(state, scratch)

    def _restore(self) -> None:
        state = torch.load(self._state_file, map_location=self._device, weights_only=True)
        self.objective.load_state_dict(state["objective"])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        self.seconds, self.updates, self.tokens, self.curve = state["counters"]
