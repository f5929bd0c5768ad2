"""Runs every case on every prompt, in turns, so that a drift in the machine's speed falls on all alike."""

import itertools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from ovspec.bench.cases import PLAIN, Case, OvspecCase, Timing
from ovspec.bench.memory import Memory, watching_memory
from ovspec.text.tokenizer import Tokenizer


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
    batch: int  # runs with the same iteration and batch are a pair
    prompts: Sequence[BenchPrompt]
    timing: Timing
    texts: list[str]
    detokenization_ms: float
    memory: Memory
    start: str
    end: str
    difference: Difference | None = None


def make_batches(
    prompts: Sequence[BenchPrompt], batch_size: int, concurrencies: Sequence[int]
) -> list[list[BenchPrompt]]:
    """llm_bench's batch is copies of one prompt. A concurrency takes different ones, from all over the file."""
    if batch_size > 1:
        return [[prompt] * batch_size for prompt in prompts]
    groups = []
    for size in concurrencies:
        count = -(-len(prompts) // size)
        groups += [[prompts[(first + i * count) % len(prompts)] for i in range(size)] for first in range(count)]
    return groups


def run_benchmark(
    cases: Sequence[Case], workload: Workload, iterations: int, seed: int, tokenizer: Tokenizer
) -> Iterator[list[Run]]:
    """Yields each batch's runs as they finish. Iteration 0 is llm_bench's warm-up."""
    for case in cases:  # the very first calls build kernels
        case.run([workload.groups[0][0].tokens], min(workload.new_tokens, 32), True)
    plain = next(c for c in cases if c.label == PLAIN and isinstance(c, OvspecCase))
    order = random.Random(seed).sample(list(cases), len(cases))
    for iteration, batch in itertools.product(range(iterations + 1), range(len(workload.groups))):
        order = [*order[1:], order[0]]
        runs = {c.label: _run(c, iteration, batch, workload, tokenizer) for c in order}
        for case in cases:
            if isinstance(case, OvspecCase):
                runs[case.label].difference = _first_difference(plain, runs[PLAIN], runs[case.label])
        yield [runs[case.label] for case in cases]


def _run(case: Case, iteration: int, batch: int, workload: Workload, tokenizer: Tokenizer) -> Run:
    group, start = workload.groups[batch], datetime.now(timezone.utc).isoformat()
    with watching_memory(0.5) as memory:
        timing = case.run([prompt.tokens for prompt in group], workload.new_tokens, workload.ignore_eos)
    end, started = datetime.now(timezone.utc).isoformat(), time.perf_counter()
    texts = [tokenizer.decode(tokens) for tokens in timing.tokens]
    detokenization_ms = 1000 * (time.perf_counter() - started)
    return Run(case.label, iteration, batch, group, timing, texts, detokenization_ms, memory, start, end)


def _first_difference(plain: OvspecCase, reference: Run, run: Run) -> Difference | None:
    for prompt, wanted, tokens in zip(run.prompts, reference.timing.tokens, run.timing.tokens, strict=True):
        for position, (expected, found) in enumerate(zip(wanted, tokens, strict=False)):
            if expected != found:
                return Difference(
                    prompt.index, position, expected, found, plain.logit_gap(prompt.tokens, position, found)
                )
    return None
