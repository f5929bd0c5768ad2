"""Runs every contestant on every prompt, in turns, so that a drift in the machine's speed falls on all alike."""

import itertools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from ovspec.bench.contestants import PLAIN, Contestant, Ours, Timing
from ovspec.bench.memory import Memory, watching_memory
from ovspec.tokenizer import Tokenizer


@dataclass(frozen=True)
class BenchPrompt:
    index: int
    tokens: list[int]
    category: str | None
    tokenization_ms: float


@dataclass(frozen=True)
class Workload:
    groups: Sequence[Sequence[BenchPrompt]]  # each is run at once
    new_tokens: int
    ignore_eos: bool
    chat_template: bool


@dataclass(frozen=True)
class Difference:
    prompt_index: int
    position: int
    expected: int
    found: int
    logit_gap: float


@dataclass
class Run:
    label: str
    iteration: int
    case: int  # runs with the same iteration and case are a pair
    prompts: Sequence[BenchPrompt]
    timing: Timing
    texts: list[str]
    detokenization_ms: float
    memory: Memory
    start: str
    end: str
    difference: Difference | None = None


def cases(prompts: Sequence[BenchPrompt], batch_size: int, concurrencies: Sequence[int]) -> list[list[BenchPrompt]]:
    """llm_bench's batch is copies of one prompt. A concurrency takes different ones, from all over the file."""
    if batch_size > 1:
        return [[prompt] * batch_size for prompt in prompts]
    groups = []
    for size in concurrencies:
        count = -(-len(prompts) // size)
        groups += [[prompts[(first + i * count) % len(prompts)] for i in range(size)] for first in range(count)]
    return groups


def race(
    contestants: Sequence[Contestant], workload: Workload, iterations: int, seed: int, tokenizer: Tokenizer
) -> Iterator[list[Run]]:
    """Yields each case's runs as they finish. Iteration 0 is llm_bench's warm-up."""
    for contestant in contestants:  # the very first calls build kernels
        contestant.run([workload.groups[0][0].tokens], min(workload.new_tokens, 32), True)
    plain = next(c for c in contestants if c.label == PLAIN and isinstance(c, Ours))
    order = random.Random(seed).sample(list(contestants), len(contestants))
    for iteration, case in itertools.product(range(iterations + 1), range(len(workload.groups))):
        order = [*order[1:], order[0]]
        runs = {c.label: _run(c, iteration, case, workload, tokenizer) for c in order}
        for contestant in contestants:
            if isinstance(contestant, Ours):
                runs[contestant.label].difference = _first_difference(plain, runs[PLAIN], runs[contestant.label])
        yield [runs[contestant.label] for contestant in contestants]


def _run(contestant: Contestant, iteration: int, case: int, workload: Workload, tokenizer: Tokenizer) -> Run:
    group, start = workload.groups[case], datetime.now(timezone.utc).isoformat()
    with watching_memory(0.5) as memory:
        timing = contestant.run([prompt.tokens for prompt in group], workload.new_tokens, workload.ignore_eos)
    end, started = datetime.now(timezone.utc).isoformat(), time.perf_counter()
    texts = [tokenizer.decode(tokens) for tokens in timing.tokens]
    detokenization_ms = 1000 * (time.perf_counter() - started)
    return Run(contestant.label, iteration, case, group, timing, texts, detokenization_ms, memory, start, end)


def _first_difference(plain: Ours, reference: Run, run: Run) -> Difference | None:
    for prompt, wanted, tokens in zip(run.prompts, reference.timing.tokens, run.timing.tokens, strict=True):
        for position, (expected, found) in enumerate(zip(wanted, tokens, strict=False)):
            if expected != found:
                return Difference(
                    prompt.index, position, expected, found, plain.logit_gap(prompt.tokens, position, found)
                )
    return None
