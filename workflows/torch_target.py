"""The target in PyTorch on a GPU, as a source of training data for `train_starter_head.py`.

OpenVINO does not run on CUDA. There, thousands of conversations can be written at once, and the
features are cheaper to compute again for each batch than to keep on disk.
"""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM

from ovspec.text.conversations import Writing
from ovspec.training.objective import Batch

Conversation = tuple[list[int], int, bool]  # tokens, where the answer starts, whether it is greedy


class _Cache:
    """Keys and values of right-padded rows, each of which grows from its own length."""

    def __init__(self, config: Any, rows: int, capacity: int, like: Tensor) -> None:
        shape = (config.num_hidden_layers, 2, rows, config.num_key_value_heads, capacity, config.head_dim)
        self.data = like.new_zeros(shape)
        self.rows = torch.arange(rows, device=like.device)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **call: Any) -> tuple[Tensor, None]:
    cache: Any = call.get("cache")
    visible = call.get("visible")
    if visible is None:
        if cache is not None:
            cache.data[module.layer_idx, :, call["rows"], :, : key.shape[2]] = torch.stack([key, value])
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2), None
    keys, values = cache.data[module.layer_idx]
    keys[cache.rows, :, call["at"]], values[cache.rows, :, call["at"]] = key[:, :, 0], value[:, :, 0]
    # The query heads that share a key head become rows, so that the cache is read once.
    grouped = query.reshape(len(query), key.shape[1], -1, key.shape[3])
    span = visible.shape[-1]
    scores = (grouped * call["scaling"]) @ keys[:, :, :span].transpose(2, 3) + visible
    return (scores.softmax(-1) @ values[:, :, :span]).reshape(len(query), 1, -1, key.shape[3]), None


class TorchTarget:
    def __init__(self, folder: Path, taps: Sequence[int], eos_ids: frozenset[int], device: torch.device) -> None:
        AttentionInterface.register("ovspec_rows", _attend)
        dtype = torch.float32 if device.type == "cpu" else torch.float16
        self.model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="ovspec_rows")
        self.model.to(device).eval().requires_grad_(False)
        self._taps, self._eos_ids, self._device = taps, eos_ids, device

    def _padded(self, sequences: Sequence[list[int]]) -> Tensor:
        width = -(-max(map(len, sequences)) // 16) * 16
        return torch.tensor([tokens + [0] * (width - len(tokens)) for tokens in sequences], device=self._device)

    @torch.no_grad()
    def write(self, writings: Sequence[Writing]) -> list[list[int]]:
        """What the target writes for each prompt, with the EOS where it came to one."""
        limit, longest = max(w.limit for w in writings), max(len(w.prompt) for w in writings)
        capacity = -(-(longest + limit + 16) // 64) * 64
        cache = _Cache(self.model.config, len(writings), capacity, self.model.lm_head.weight)
        share = max(1, 100_000 // longest)
        for start in range(0, len(writings), share):
            rows = slice(start, start + share)
            self.model.model(self._padded([w.prompt for w in writings[rows]]), use_cache=False, cache=cache, rows=rows)
        at = torch.tensor([len(w.prompt) - 1 for w in writings], device=self._device)
        tokens = torch.tensor([w.prompt[-1] for w in writings], device=self._device)
        temperatures = torch.tensor([w.temperature for w in writings], device=self._device)[:, None]
        written = []
        for step in range(limit):
            columns = torch.arange(-(-(longest + step) // 64) * 64, device=self._device)
            visible = torch.where(columns <= at[:, None], 0.0, -torch.inf).to(cache.data.dtype)[:, None, None]
            call = {"position_ids": at[:, None], "use_cache": False, "cache": cache, "visible": visible, "at": at}
            logits = self.model(tokens[:, None], **call).logits[:, 0]
            noise = torch.empty_like(logits, dtype=torch.float32).exponential_().clamp_min_(1e-7).log_()
            tokens, at = noise.mul_(-temperatures).add_(logits).argmax(-1), at + 1
            written.append(tokens)
        rows_written = torch.stack(written, 1).tolist()
        return [self._through_eos(row[: w.limit]) for row, w in zip(rows_written, writings, strict=True)]

    def _through_eos(self, tokens: list[int]) -> list[int]:
        return tokens[: min((tokens.index(eos) + 1 for eos in self._eos_ids if eos in tokens), default=None)]

    @torch.no_grad()
    def batch(self, conversations: Sequence[Conversation]) -> Batch:
        sequences = [tokens for tokens, _, _ in conversations]
        tokens = self._padded(sequences)
        output = self.model.model(tokens, use_cache=False, output_hidden_states=True)
        features = torch.cat([output.hidden_states[tap] for tap in self._taps], -1).nan_to_num()
        starts = [start for _, start, _ in conversations]
        return Batch(tokens, features, output.last_hidden_state.nan_to_num(), starts, list(map(len, sequences)))

    def epoch(self, conversations: Sequence[Conversation], tokens: int) -> Iterator[Batch]:
        """Shuffled batches of about `tokens`, each of similar lengths so that little is padding."""
        groups: list[list[Conversation]] = [[]]
        for conversation in sorted(conversations, key=lambda c: len(c[0]) * random.uniform(0.95, 1.05)):
            if len(conversation[0]) * len(groups[-1]) >= tokens:
                groups.append([])
            groups[-1].append(conversation)
        random.shuffle(groups)
        return map(self.batch, filter(None, groups))
