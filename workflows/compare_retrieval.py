"""Race `ovspec.Embedder` against sentence-transformers on the CPU, and print the table of docs/retrieval.md.

    python workflows/compare_retrieval.py [MODEL ...] [--prompts FILE] [--rounds N]

It needs sentence-transformers, which runs in float32 and counts at the better of two batch sizes. The sides take
turns. It fails if a cosine is below 0.999, if a reranker gives another order, or if ovspec is the slower.
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

import ovspec
from ovspec.graph.reference import normalise
from ovspec.text.prompt_file import evaluation_prompts, read_prompts

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
_LEAST_COSINE = 0.999
_PEER_BATCH_SIZES = (8, 32)  # the second is its default
_SENTENCES = 128
_LONE_CALLS = 32
_QUERIES = 2
_PAUSE = 0.05  # seconds, for the other side's threads to stop spinning

Run = Callable[[], np.ndarray]
Workload = tuple[str, list[Any]]  # its name, and each call's texts or pairs


def workloads(task: str, passages: list[str]) -> Iterator[Workload]:
    sentences = [sentence for text in passages for sentence in re.split(r"(?<=[.?!])\s+", text)]
    sentences = sentences[:: max(len(sentences) // _SENTENCES, 1)][:_SENTENCES]
    if task == "embed":
        yield f"{len(sentences)} sentences", [sentences]
        yield f"{len(passages)} passages", [passages]
        yield "one sentence a call", [[sentence] for sentence in sentences[:_LONE_CALLS]]
    else:
        queries = [text for text in sentences if text.endswith("?")][:_QUERIES] or sentences[:_QUERIES]
        yield f"{len(passages)} passages a query", [[(query, text) for text in passages] for query in queries]


def run_ours(embedder: ovspec.Embedder, calls: list[Any]) -> np.ndarray:
    if embedder.task == "embed":
        return np.concatenate([embedder.embed(texts, truncate=True) for texts in calls])
    return np.stack([embedder.rerank(pairs[0][0], [text for _, text in pairs], truncate=True) for pairs in calls])


def run_peer(peer: Any, batch_size: int, calls: list[Any]) -> np.ndarray:
    if isinstance(peer, SentenceTransformer):
        return np.concatenate([peer.encode(texts, batch_size=batch_size) for texts in calls])
    return np.stack([peer.predict(pairs, batch_size=batch_size) for pairs in calls])


def median_seconds(runs: list[Run], rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, own in zip(runs, times, strict=True):
            time.sleep(_PAUSE)
            started = time.perf_counter()
            run()
            own.append(time.perf_counter() - started)
    return [statistics.median(own) for own in times]


def agreement(task: str, found: np.ndarray, wanted: np.ndarray) -> tuple[bool, str]:
    if task == "embed":
        cosine = (normalise(found) * normalise(wanted)).sum(1).min()
        return bool(cosine >= _LEAST_COSINE), f"cosine {cosine:.5f}"
    moved = int((found.argsort(kind="stable") != wanted.argsort(kind="stable")).sum())
    order = f"{moved} of {found.size} ranks differ" if moved else "same order"
    return not moved, f"{order}, scores within {np.abs(found - wanted).max():.0e}"


def compare(model: str, passages: list[str], rounds: int) -> bool:
    """Prints its rows, and returns whether they pass."""
    ours = [ovspec.Embedder(model), ovspec.Embedder(model, exact=True)]
    task = ours[0].task
    kind = SentenceTransformer if task == "embed" else CrossEncoder
    peer = kind(model, device="cpu", model_kwargs={"dtype": "float32"})
    passes = True
    for name, calls in workloads(task, passages):
        runs: list[Run] = [partial(run_ours, embedder, calls) for embedder in ours]
        runs += [partial(run_peer, peer, size, calls) for size in _PEER_BATCH_SIZES]
        found, *_, wanted = [run() for run in runs]  # which warms them up too
        agrees, how_well = agreement(task, found, wanted)
        passes &= agrees
        row = [model.rpartition("/")[2], name, how_well]
        if rounds:
            default, exact, *theirs = median_seconds(runs, rounds)
            count = sum(map(len, calls))
            row.append(f"{count / min(theirs):.0f}")
            row += [f"{count / seconds:.0f} ({min(theirs) / seconds:.2f}x)" for seconds in (default, exact)]
            passes &= default <= min(theirs)
        print(f"| {' | '.join(row)} |", flush=True)
    return passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--prompts", type=Path, help="the passages, as a prompt file. Default: ovspec's own prompts")
    parser.add_argument("--rounds", type=int, default=5, help="0 compares the results, and times nothing")
    args = parser.parse_args()
    entries = read_prompts(args.prompts) if args.prompts else evaluation_prompts()
    passages = [entry.prompt if isinstance(entry.prompt, str) else entry.prompt[-1]["content"] for entry in entries]
    print("| Model | Input | Agreement | sentence-transformers, texts/s | ovspec | ovspec, `exact` |")
    print("|---|---|---|---|---|---|")
    results = [compare(model, passages, args.rounds) for model in args.models]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
