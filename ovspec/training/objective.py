"""What the head is fitted to: the unrolled loss, and acceptance counted as the engine counts it."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ovspec.conversion.acceptance import Acceptance, Tally
from ovspec.training.checkpoint import Checkpoint

_STEP_DECAY = 0.8
_PROMPT_WEIGHT = 0.2
_REJECTED_WEIGHT = 0.3


@dataclass
class Batch:
    """Conversations padded on the right. Position j holds token j and what the target computed from it."""

    tokens: Tensor  # [batch, rows]
    features: Tensor  # [batch, rows, taps * width]
    final: Tensor  # [batch, rows, width]: what the target's lm_head reads
    answer_starts: list[int]
    lengths: list[int]


class Objective(nn.Module):
    target_ids: Tensor
    embedding: Tensor
    target_rows: Tensor
    feature_rms: Tensor

    def __init__(self, start: Checkpoint, embedding: Tensor, lm_head: Tensor, feature_rms: Tensor) -> None:
        """`embedding` and `lm_head` are the target's. `start.head` is trained in place."""
        super().__init__()
        self.head = start.head
        self._own_embedding = start.embedding if start.head.config.hidden_size != embedding.shape[1] else None
        embedding = embedding if self._own_embedding is None else self._own_embedding
        self.register_buffer("target_ids", start.target_ids, persistent=False)
        self.register_buffer("embedding", embedding.float(), persistent=False)
        self.register_buffer("target_rows", lm_head[start.target_ids].float(), persistent=False)
        # Channels differ a hundredfold in size, so `fc` is trained on rescaled ones.
        normed = self.head.config.norm_before_fc or self.head.config.fc_norm
        self.register_buffer("feature_rms", torch.ones_like(feature_rms) if normed else feature_rms)
        self.head.fc.weight.data *= self.feature_rms

    def checkpoint(self) -> Checkpoint:
        """A copy of the head that takes the target's features as they are."""
        copy = type(self.head)(self.head.config)
        copy.load_state_dict(self.head.state_dict() | {"fc.weight": self.head.fc.weight / self.feature_rms})
        return Checkpoint(copy.eval(), self.target_ids.cpu(), self._own_embedding)

    def _unroll(self, batch: Batch, steps: int) -> Iterable[Tensor]:
        outputs = self.head.unroll(self.embedding[batch.tokens], batch.features / self.feature_rms, steps)
        return (output.normed for output in outputs)

    def loss(self, batch: Batch, steps: int, feature_weight: float) -> Tensor:
        """Summed over positions, so that batches of any size can be accumulated."""
        with torch.no_grad():
            wanted = _logits(batch.final, self.target_rows).softmax(-1)
            best = wanted.argmax(-1)
            # Half of the mass goes to the target's own choice, which is what greedy decoding accepts.
            wanted.mul_(0.5).scatter_add_(-1, best[..., None], torch.full_like(wanted[..., :1], 0.5))
            weights = self._weights(batch)
        total = torch.zeros((), device=weights.device)
        reached = torch.ones_like(weights)
        for step, normed in enumerate(self._unroll(batch, steps)):
            ahead = step + 1
            normed = normed[:, :-ahead]
            logits = _logits(normed, self.head.lm_head.weight)
            losses = -(wanted[:, ahead:] * logits.log_softmax(-1)).sum(-1)
            if feature_weight and normed.shape[-1] == batch.final.shape[-1]:
                distance = functional.smooth_l1_loss(normed, batch.final[:, ahead:].float(), reduction="none")
                losses = losses + feature_weight * distance.mean(-1)
            # A draft counts only after its predecessors were right, so those chains get the capacity.
            reached = reached[:, : logits.shape[1]]
            total = total + _STEP_DECAY**step * (losses * weights[:, ahead:] * reached).sum()
            reached = torch.where(logits.argmax(-1) == best[:, ahead:], reached, _REJECTED_WEIGHT)
        return total

    def _weights(self, batch: Batch) -> Tensor:
        device = batch.tokens.device
        predicted = torch.arange(batch.tokens.shape[1], device=device)[None] + 1
        starts, lengths = (torch.tensor(ends, device=device)[:, None] for ends in (batch.answer_starts, batch.lengths))
        return torch.where(predicted >= starts, 1.0, _PROMPT_WEIGHT) * (predicted <= lengths)

    @torch.no_grad()
    def acceptance(self, batches: Iterable[Batch], depth: int = 3) -> Acceptance:
        """On greedy answers."""
        tally = Tally(depth)
        for batch in batches:
            logits = (_logits(normed, self.head.lm_head.weight) for normed in self._unroll(batch, depth))
            drafts = [self.target_ids[rows.argmax(-1)].tolist() for rows in logits]
            for index, tokens in enumerate(batch.tokens.tolist()):
                tally.walk([step[index] for step in drafts], tokens[: batch.lengths[index]], batch.answer_starts[index])
        return tally.result()


def _logits(hidden: Tensor, rows: Tensor) -> Tensor:
    # In bfloat16, logits near 20 are 0.125 apart, which is coarse enough to change the top token.
    with torch.autocast(hidden.device.type, enabled=False):
        return functional.linear(hidden.float(), rows)
