"""Measure the CPU kernels against the memory's speed and against OpenVINO, for docs/performance.md.

    python workflows/measure_kernels.py [-m MODEL]

It prints what a pass costs by its rows and after a long prompt, the share of the CPU's peak that a prefill reaches, how
far the logits are from `--exact`, and the speed beside a busy core. The peak needs the `native` extra.
"""

import argparse
import ctypes
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import ovspec
from ovspec.api import open_engine
from ovspec.backends.kernels.library import choose_library
from ovspec.backends.kernels.loading import load_decoder
from ovspec.backends.kernels.threads import default_thread_count
from ovspec.backends.runner import Runner, SequenceCache, SequenceInput
from ovspec.bundles.description import read_model
from ovspec.graph.model import Model
from ovspec.graph.ops import Attention, Linear
from ovspec.pipelines.engine import EngineCore
from ovspec.text.prompt_file import built_in_prompts
from ovspec_native.build import compile_library, library_name

PARTS = ("passes", "long", "prefill", "accuracy", "busy")
_ROUTES = ("ovspec", "openvino")
_CONTEXT = 300
_LONG_CONTEXT = 7000
_KEY_BYTES = 2
_PREFILL_TOKENS = 512
_PREFILL_ROUNDS = 5
_PEAK_ROUNDS = 100_000_000
_ROWS = (1, 2, 4, 8, 16)
_ROUNDS = 15
_NEW_TOKENS = 96
_WORDS_IN_LINE = 8  # of 64 bits, in a cache line


def median_seconds(calls: Mapping[object, Callable[[], object]], rounds: int = _ROUNDS) -> dict[object, float]:
    """In turns. Each is timed on its second call, once the other's threads have gone to sleep and its own are awake."""
    times: dict[object, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def plain_engine(model: str | None, **options: object) -> EngineCore:
    return open_engine(model, {"drafter": "none", **options}, one_user=False)


def model_of(engine: EngineCore) -> Model:
    model = read_model(engine.bundle.target)
    if model is None:
        raise SystemExit("This part needs a model that ovspec builds itself, and not a ready-made export.")
    return model


def prefilled(runner: Runner, tokens: list[int], room: int) -> SequenceCache:
    cache = runner.open([], prompt_length=len(tokens))
    assert cache is not None and runner.reserve(cache, len(tokens) + room)
    for start in range(0, len(tokens), runner.prefill_chunk):
        runner.forward([SequenceInput(cache, tokens[start : start + runner.prefill_chunk], 1)])
    return cache


def run_pass(runner: Runner, cache: SequenceCache, rows: int) -> None:
    context = cache.length
    runner.reserve(cache, context + rows)
    runner.forward([SequenceInput(cache, list(range(rows)), rows)])
    runner.rewind(cache, context)


def passes(engine: EngineCore, name: str, widths: Sequence[int]) -> dict[object, Callable[[], object]]:
    cache = prefilled(engine.runner, list(range(_CONTEXT)), max(widths))
    return {(name, rows): partial(run_pass, engine.runner, cache, rows) for rows in widths}


def beside_a_read(
    calls: Mapping[object, Callable[[], object]], weights: np.ndarray
) -> tuple[dict[object, float], float]:
    """The calls' seconds, and those that the threads take just to read the weights."""
    words = weights[: len(weights) // _WORDS_IN_LINE * _WORDS_IN_LINE].view(np.uint64)
    shares = np.array_split(words, default_thread_count())
    with ThreadPoolExecutor(len(shares)) as threads:  # one word of each line fetches all of it
        reads: dict[object, Callable[[], object]] = {
            "read": lambda: list(threads.map(lambda share: share[::_WORDS_IN_LINE].sum(), shares)),
            "scan": lambda: list(threads.map(np.max, shares)),
        }
        seconds = median_seconds({**calls, **reads})
    return seconds, min(seconds[name] for name in reads)


def print_passes(model: str | None) -> None:
    calls: dict[object, Callable[[], object]] = {}
    for route in _ROUTES:
        engine = plain_engine(model, kernels=route)
        calls |= passes(engine, route, _ROWS)
    weights = load_decoder(engine.bundle.target, choose_library()).data
    seconds, limit = beside_a_read(calls, weights)
    print(f"Reading {weights.nbytes / 1e6:.0f} MB of weights takes {1000 * limit:.1f} ms.\n")
    print(f"| ms for rows | {' | '.join(map(str, _ROWS))} | One row, of the limit |\n|{'---|' * (len(_ROWS) + 2)}")
    for route in _ROUTES:
        cells = " | ".join(f"{1000 * seconds[route, rows]:.1f}" for rows in _ROWS)
        print(f"| {route} | {cells} | {limit / seconds[route, 1]:.0%} |")


def print_long(model: str | None) -> None:
    """The limit is the time to read the weights and the KV cache."""
    engine = plain_engine(model, kernels="ovspec")
    cache = prefilled(engine.runner, list(range(_LONG_CONTEXT)), 1)
    weights = load_decoder(engine.bundle.target, choose_library()).data
    seconds, limit = beside_a_read({"pass": partial(run_pass, engine.runner, cache, 1)}, weights)
    layers = model_of(engine).ops_of(Attention)
    value_bytes = 1 if choose_library().has_byte_values else _KEY_BYTES
    cache_bytes = _LONG_CONTEXT * sum(op.keys.width * _KEY_BYTES + op.values.width * value_bytes for op in layers)
    limit *= 1 + cache_bytes / weights.nbytes
    share = limit / seconds["pass"]
    print(f"\nAfter {_LONG_CONTEXT} tokens, one row takes {1000 * seconds['pass']:.1f} ms: {share:.0%} of the limit.")


def print_prefill(model: str | None) -> None:
    """Only the products with the weights count as work. Of the last layer, a prompt needs no more than q, k and v."""
    engine = plain_engine(model, kernels="ovspec")
    *layers, last, _ = model_of(engine).layers()
    needed = [op for layer in layers for op in layer.ops if isinstance(op, Linear)]
    needed += [op for op in last.ops if isinstance(op, Linear)][:3]
    products = _PREFILL_TOKENS * sum(op.x.width * op.output.width for op in needed)
    isa = choose_library().isa
    count = default_thread_count()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ThreadPoolExecutor(count) as threads:
        file = Path(scratch, library_name(isa))
        compile_library(file, isa, source=Path(__file__).with_name("peak.c"))
        multiply_for = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(("multiply_for", ctypes.CDLL(str(file))))
        calls: dict[object, Callable[[], object]] = {
            "peak": lambda: list(threads.map(multiply_for, [_PEAK_ROUNDS] * count)),
            "prefill": lambda: engine.runner.release(prefilled(engine.runner, list(range(_PREFILL_TOKENS)), 0)),
        }
        seconds = median_seconds(calls, _PREFILL_ROUNDS)
        peak = count * _PEAK_ROUNDS * multiply_for(1) / seconds["peak"]
    speed = _PREFILL_TOKENS / seconds["prefill"]
    print(f"\nThe CPU's peak is {2 * peak / 1e12:.2f} int8 TOPS.")
    print(
        f"{_PREFILL_TOKENS} tokens are read at {speed:.0f} a second: {products / seconds['prefill'] / peak:.0%} of it."
    )


def log_probabilities(engine: EngineCore, texts: list[tuple[list[int], list[int]]]) -> np.ndarray:
    """At each position of each answer."""
    runner, rows = engine.runner, []
    for prompt, answer in texts:
        cache = prefilled(runner, prompt[:-1], len(answer))
        entry = SequenceInput(cache, prompt[-1:] + answer[:-1], len(answer), wants_logits=True)
        logits = runner.forward([entry])[0].logits
        assert logits is not None
        rows.append(logits - np.logaddexp.reduce(logits.astype(np.float64), -1, keepdims=True))
        runner.release(cache)
    return np.concatenate(rows)


def print_accuracy(model: str | None) -> None:
    writer = ovspec.Engine(model, drafter="none")
    requests = [writer.add_request(entry.prompt, max_new_tokens=_NEW_TOKENS) for entry in built_in_prompts()]
    texts = [(request.prompt_token_ids, request.result().token_ids) for request in requests]
    exact = log_probabilities(plain_engine(model, exact=True), texts)
    print(f"\n| Against --exact, {len(exact)} tokens | Mean KL divergence | Same top token |\n|---|---|---|")
    for route in _ROUTES:
        found = log_probabilities(plain_engine(model, kernels=route), texts)
        divergence = (np.exp(exact) * (exact - found)).sum(-1).mean()
        print(f"| {route} | {divergence:.6f} | {(found.argmax(-1) == exact.argmax(-1)).mean():.1%} |")


def print_busy(model: str | None) -> None:
    pipes = {route: ovspec.Pipeline(model, kernels=route) for route in _ROUTES}
    speeds: dict[str, list[float]] = {route: [] for route in _ROUTES}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            psutil.Process(loop.pid).cpu_affinity(psutil.Process().cpu_affinity()[-1:])
            for entry in built_in_prompts():
                for route, pipe in pipes.items():
                    speeds[route].append(
                        pipe.generate(entry.prompt, max_new_tokens=_NEW_TOKENS).stats.decode_tokens_per_s
                    )
        finally:
            loop.kill()
    print("\n| With a busy loop on one core | Tokens/s |\n|---|---|")
    for route in _ROUTES:
        print(f"| {route} | {statistics.harmonic_mean(speeds[route]):.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", help="a bundle or a model to convert; default: the starter pair")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    for part, measure in zip(PARTS, (print_passes, print_long, print_prefill, print_accuracy, print_busy), strict=True):
        if part in args.parts:
            measure(args.model)


if __name__ == "__main__":
    main()
