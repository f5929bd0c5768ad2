"""Conversations with their features on disk, in shards that are each written whole or not at all."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ovspec.training.objective import Batch
from ovspec.transforms.fp16_scaling import FP16_MAX
from ovspec.utils.files import read_json, replacing, write_json

_HELD_OUT_EVERY, _MOST_HELD_OUT = 12, 48
_BATCH_TOKENS = 700


@dataclass(frozen=True)
class Conversation:
    tokens: list[int]
    answer_start: int
    is_held_out: bool
    rows: np.ndarray  # for every token but the last: the taps, then what the target's LM head read


class Shards:
    def __init__(self, folder: Path) -> None:
        self.conversations: list[Conversation] = []
        self.seconds = 0.0  # spent on writing what has been saved
        self.size = 0
        self._folder, self._saved, self._shards = folder, 0, 0
        for index in sorted(folder.glob("*.json")):
            self._load(index)
        self._seen = {hash(tuple(conversation.tokens)) for conversation in self.conversations}

    @property
    def unsaved_bytes(self) -> int:
        return sum(conversation.rows.nbytes for conversation in self.conversations[self._saved :])

    @property
    def held_out(self) -> list[Conversation]:
        return [conversation for conversation in self.conversations if conversation.is_held_out]

    @property
    def training(self) -> list[Conversation]:
        return [conversation for conversation in self.conversations if not conversation.is_held_out]

    def add(self, tokens: list[int], answer_start: int, is_greedy: bool, features: np.ndarray) -> None:
        # Short openings can lead to the same greedy conversation, which would leak into the held-out set.
        if (key := hash(tuple(tokens))) in self._seen or len(tokens) < 6:
            return
        if any(tokens[:answer_start] == c.tokens[: c.answer_start] for c in self.held_out):
            return
        self._seen.add(key)
        is_held_out = is_greedy and len(self.held_out) < min(_MOST_HELD_OUT, len(self.conversations) / _HELD_OUT_EVERY)
        rows = features.clip(-FP16_MAX, FP16_MAX).astype(np.float16)
        self.conversations.append(Conversation(tokens, answer_start, is_held_out, rows))
        self.size += rows.nbytes

    def save(self, seconds: float) -> None:
        if not (new := self.conversations[self._saved :]):
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        index = self._folder / f"{self._shards:05}.json"
        with replacing(index.with_suffix(".npy")) as scratch, scratch.open("wb") as file:
            np.save(file, np.concatenate([conversation.rows for conversation in new]))
        write_json(index, {"seconds": seconds, "entries": [(c.tokens, c.answer_start, c.is_held_out) for c in new]})
        self.size -= self.unsaved_bytes
        del self.conversations[self._saved :]
        self._load(index)

    def _load(self, index: Path) -> None:
        stored, rows, start = read_json(index), np.load(index.with_suffix(".npy"), "r"), 0
        for tokens, answer_start, is_held_out in stored["entries"]:
            self.conversations.append(
                Conversation(tokens, answer_start, is_held_out, rows[start : start + len(tokens) - 1])
            )
            start += len(tokens) - 1
        self.seconds, self.size = stored["seconds"], self.size + rows.nbytes
        self._saved, self._shards = len(self.conversations), self._shards + 1


def epoch(conversations: Sequence[Conversation], width: int, device: torch.device) -> Iterator[Batch]:
    """Shuffled batches, each of similar lengths so that little is padding. `width` is the target's."""
    groups: list[list[Conversation]] = [[]]
    for conversation in sorted(conversations, key=lambda c: len(c.tokens) * random.uniform(0.9, 1.1)):
        if len(conversation.tokens) * len(groups[-1]) >= _BATCH_TOKENS:
            groups.append([])
        groups[-1].append(conversation)
    random.shuffle(groups)
    for group in filter(None, groups):
        tokens = pad_sequence([torch.tensor(c.tokens[:-1]) for c in group], batch_first=True).to(device)
        rows = pad_sequence([torch.from_numpy(np.array(c.rows)) for c in group], batch_first=True).to(device).float()
        starts, lengths = [c.answer_start for c in group], [len(c.rows) for c in group]
        yield Batch(tokens, rows[..., :-width], rows[..., -width:], starts, lengths)


def endless(conversations: Sequence[Conversation], width: int, device: torch.device) -> Iterator[Batch]:
    return itertools.chain.from_iterable(epoch(conversations, width, device) for _ in itertools.count())
