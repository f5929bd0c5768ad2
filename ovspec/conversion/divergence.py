"""How far one model's predictions are from another's, on the same text."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Protocol

import numpy as np

from ovspec.backends.runner import SequenceInput
from ovspec.errors import InferenceError
from ovspec.pipelines.engine import EngineCore
from ovspec.text.passages import Passage
from ovspec.utils.intervals import interval

LARGE_DIVERGENCE = 0.1  # nats for each token. About here, one top token in seven has changed
_ANSWERS_AT_ONCE = 8


class Scorer(Protocol):
    def continue_greedily(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        """Up to `count` new tokens for each, with the one that ends it."""

    def logits(self, passage: Passage) -> np.ndarray:
        """A row for each token that is to be predicted."""


class EngineScorer:
    def __init__(self, engine: EngineCore) -> None:
        self.max_context = engine.max_context
        self._engine = engine

    def continue_greedily(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        sequences = [self._engine.add(prompt, max_new_tokens=count) for prompt in prompts]
        for sequence in sequences:
            self._engine.result(sequence)
        return [sequence.tokens[sequence.prompt_length :] for sequence in sequences]

    def logits(self, passage: Passage) -> np.ndarray:
        runner = self._engine.runner
        tokens = passage.tokens[:-1]
        first_scored = passage.start - 1
        cache = runner.open([], prompt_length=len(tokens))
        assert cache is not None
        rows = []
        try:
            if not runner.reserve(cache, len(tokens)):
                raise InferenceError("There is no memory left for the KV cache. Close other programs.")
            while cache.length < first_scored:
                stop = min(first_scored, cache.length + runner.prefill_chunk)
                runner.forward([SequenceInput(cache, tokens[cache.length : stop], 1)])
            while chunk := tokens[cache.length : cache.length + runner.max_scored_rows]:
                (output,) = runner.forward([SequenceInput(cache, chunk, len(chunk), wants_logits=True)])
                rows.append(np.array(output.logits, np.float32))
        finally:
            runner.rewind(cache, 0)
            runner.release(cache)
        return np.concatenate(rows)


def with_answers(passages: Iterable[Passage], writer: Scorer, count: int, max_context: int) -> Iterator[Passage]:
    """`writer` answers the prompts that came without an answer, a few at a time."""
    remaining = iter(passages)
    while group := list(islice(remaining, _ANSWERS_AT_ONCE)):
        prompts = [passage.tokens for passage in group if not passage.has_answer]
        room = max_context - max(map(len, prompts), default=0)
        answers = iter(writer.continue_greedily(prompts, min(count, room)) if prompts else ())
        for passage in group:
            yield passage if passage.has_answer else passage._replace(tokens=passage.tokens + next(answers))


# Each figure is a mean over the tokens, and then this function of it. The sums are kept in this order.
_FIGURES: dict[str, Callable[[float], float]] = {
    "kl_divergence": lambda mean: max(mean, 0.0),
    "top1_agreement": lambda mean: min(max(mean, 0.0), 1.0),
    "perplexity": math.exp,
    "reference_perplexity": math.exp,
}


class Divergence:
    """A few sums for each passage, so that it holds nothing of the text."""

    def __init__(self) -> None:
        self.tokens = 0
        self._sums: list[list[float]] = []  # each figure's, and last the tokens

    def add(self, passage: Passage, logits: np.ndarray, reference_logits: np.ndarray) -> int | None:
        """Returns how many tokens of the answer come before the first on which the two disagree, if any does."""
        if not (np.isfinite(logits).all() and np.isfinite(reference_logits).all()):
            raise InferenceError(f"A model gave NaN or infinity on {passage.origin}. Its weights may be damaged.")
        width = min(logits.shape[1], reference_logits.shape[1])  # one may pad its vocabulary further
        divergence = surprise = reference_surprise = 0.0
        for token, own, reference in zip(passage.tokens[passage.start :], logits, reference_logits, strict=True):
            own, reference = _log_softmax(own[:width]), _log_softmax(reference[:width])
            divergence += float((np.exp(reference) * (reference - own)).sum())
            surprise -= float(own[token])
            reference_surprise -= float(reference[token])
        agrees = logits.argmax(-1) == reference_logits.argmax(-1)
        self._sums.append([divergence, float(agrees.sum()), surprise, reference_surprise, len(agrees)])
        self.tokens += len(agrees)
        return None if agrees.all() else int(agrees.argmin())

    def figures(self) -> dict[str, float]:
        means = (np.sum(self._sums, 0) / self.tokens).tolist()
        found = {name: finish(means[column]) for column, (name, finish) in enumerate(_FIGURES.items())}
        return found | {"tokens": self.tokens}

    def intervals(self) -> dict[str, tuple[float, float] | None]:
        """A passage is one sample, since its tokens are alike."""
        sums = np.array(self._sums)
        found = {}
        for column, (name, finish) in enumerate(_FIGURES.items()):
            means = interval(sums[:, [column, -1]], lambda totals: totals[:, 0] / totals[:, 1])
            found[name] = means and (finish(means[0]), finish(means[1]))
        return found


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
