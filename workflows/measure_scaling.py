"""Measure how the CPU kernels scale with threads, beside llama.cpp's `llama-bench`, for docs/performance.md.

python workflows/measure_scaling.py FILE.gguf --llama-bench PROGRAM
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
from collections import defaultdict

import ovspec

_PREFILL_TOKENS = 512
_SHORT_PROMPT_TOKENS = 16  # to warm up with, and to decode after


def ovspec_speeds(gguf: str, threads: int, new_tokens: int) -> dict[str, float]:
    """In tokens per second, through the whole engine."""
    prompt = random.Random(0).choices(range(100, 1000), k=_PREFILL_TOKENS)
    with ovspec.Pipeline(gguf, kernels="ovspec", drafter="none", threads=threads) as pipe:
        pipe.generate(prompt[-_SHORT_PROMPT_TOKENS:], max_new_tokens=2)
        prefill = pipe.generate(prompt, max_new_tokens=1).stats
        decode = pipe.generate(prompt[:_SHORT_PROMPT_TOKENS], max_new_tokens=new_tokens + 1, ignore_eos=True).stats
    return {"Decoding": decode.decode_tokens_per_s, "Prefill": 1000 * _PREFILL_TOKENS / prefill.ttft_ms}


def llama_cpp_speeds(program: str, gguf: str, threads: int, new_tokens: int) -> dict[str, float]:
    """Its own warm-up would repeat the long prefill, so a short one goes first."""
    sizes = ["-p", f"{_SHORT_PROMPT_TOKENS},{_PREFILL_TOKENS}", "-n", str(new_tokens)]
    command = [program, "-m", gguf, "-t", str(threads), *sizes, "-r", "1", "--no-warmup", "-o", "json"]
    _, prefill, decode = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {"Decoding": decode["avg_ts"], "Prefill": prefill["avg_ts"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gguf", help="both run this file, as it is stored")
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=64)
    args = parser.parse_args()

    speeds: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(args.rounds):  # in turns, so that a busy spell falls on both
        for threads in args.threads:
            sides = {
                "ovspec": ovspec_speeds(args.gguf, threads, args.new_tokens),
                "llama.cpp": llama_cpp_speeds(args.llama_bench, args.gguf, threads, args.new_tokens),
            }
            for side, phases in sides.items():
                for phase, speed in phases.items():
                    print(f"{phase}, {side}, {threads} threads: {speed:.1f}", file=sys.stderr)
                    speeds[f"{phase}, {side}"][threads].append(speed)

    print(f"| Median tokens/s (range), by threads | {' | '.join(map(str, args.threads))} |")
    print(f"|{'---|' * (len(args.threads) + 1)}")
    for name, row in sorted(speeds.items()):
        cells = [f"{statistics.median(runs):.1f} ({min(runs):.1f} to {max(runs):.1f})" for runs in row.values()]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
