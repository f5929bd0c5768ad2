"""Race ovspec against openvino-genai, and print the tables of docs/performance.md.

    python workflows/compare_peers.py --prompts PROMPTS.jsonl

It needs the `genai` extra. Arguments that it does not know go to `ovspec bench`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from ovspec.bench.genai import write_peer_head
from ovspec.bundle import Bundle
from ovspec.conversion.resolve import open_model
from ovspec.files import read_json
from ovspec.pipelines.options import RunOptions

# Each side as its own users would write it: a first token, then a whole answer to a longer prompt.
_OURS = """
import sys, ovspec
pipe = ovspec.Pipeline(sys.argv[1], sys.argv[3])
"""
_THEIRS = """
import sys, ovspec, openvino_genai as genai  # ovspec only switches telemetry off
draft = {"draft_model": genai.draft_model(sys.argv[2], sys.argv[3])} if sys.argv[2] else {}
pipe = genai.LLMPipeline(sys.argv[1] + "/target", sys.argv[3], **draft)
"""
_WORK = """
pipe.generate("Why is the sky blue?", max_new_tokens=1)
print("first token", flush=True)
pipe.generate("Summarize this: " + "The river rose in the night and the bridge was closed. " * 60, max_new_tokens=128)
"""


def start_up(program: str, *arguments: object) -> tuple[float, float]:
    """Seconds from launching Python to the first token, and the peak resident memory in MiB."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, "-c", program + _WORK, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        while b"first token" not in (line := process.stdout.readline()):
            if not line:
                raise SystemExit("A contestant failed to start.")
        seconds = time.perf_counter() - started
        while process.poll() is None:
            peak = max(peak, _peak_bytes(process))
            time.sleep(0.02)
    return seconds, peak / 2**20


def _peak_bytes(process: psutil.Process) -> int:
    """The system's own high-water mark, which includes loading."""
    try:
        if sys.platform == "linux":
            status = Path(f"/proc/{process.pid}/status").read_text(encoding="ascii", errors="replace")
            return 1024 * int(status.partition("VmHWM:")[2].split()[0])
        return int(getattr(process.memory_info(), "peak_wset", process.memory_info().rss))
    except (OSError, IndexError, psutil.Error):  # it has just ended
        return 0


def print_speeds(summaries: list[dict[str, Any]]) -> None:
    print("| Setting | At once | Tokens/s | Against ovspec plain (95%) | Tokens per pass | First token, ms |")
    print("|---|---|---|---|---|---|")
    for s in summaries:
        name = s["setting"] if s["tokens_per_pass"] is None else f"ovspec {s['setting']}"
        gain = "{:.2f}x ({:.2f}-{:.2f})".format(s["speed_up"], *s["speed_up_interval"])
        per_pass = f"{s['tokens_per_pass']:.2f}" if s["tokens_per_pass"] else ""
        first = f"{s['first_token_ms']['mean']:.0f}" if s["first_token_ms"] else ""
        print(f"| {name} | {s['concurrency']} | {s['tokens_per_s']:.1f} | {gain} | {per_pass} | {first} |")


def print_start_up(bundle: Bundle, device: str, scratch: Path) -> None:
    head = write_peer_head(bundle, scratch / "head", right_taps=False) if bundle.draft_kind == "eagle3" else ""
    rounds = [[start_up(side, bundle.target.parent, head, device) for side in (_OURS, _THEIRS)] for _ in range(6)][1:]
    print("\n| | Warm start to first token, s | Peak memory, MiB |\n|---|---|---|")
    for index, name in enumerate(("ovspec", "genai")):
        seconds, memory = (statistics.median(both[index][figure] for both in rounds) for figure in (0, 1))
        print(f"| {name} | {seconds:.2f} | {memory:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", help="a bundle or a model to convert; default: the starter pair")
    parser.add_argument("-d", "--device", default="CPU")
    parser.add_argument("--prompts", help="default: the built-in set")
    parser.add_argument("--start-up-only", action="store_true")
    args, others = parser.parse_known_args()
    bundle = open_model(args.model, RunOptions.parse({"device": args.device}))
    with tempfile.TemporaryDirectory() as scratch:
        if not args.start_up_only:
            report = Path(scratch, "report.json")
            bench = ["-m", str(bundle.target.parent), "-d", args.device, "-ic", "128", "-rj", str(report)]
            bench += ["--apply_chat_template", "--stop-at-eos", "--against", "genai", *others]
            bench += ["-pf", args.prompts] if args.prompts else []
            subprocess.run([sys.executable, "-m", "ovspec", "bench", *bench], stdout=sys.stderr, check=True)
            found = read_json(report)
            print(f"{json.dumps(found['metadata'])}\n{found['ovspec']['hardware']}\n")
            print_speeds(found["ovspec"]["summaries"])
        print_start_up(bundle, args.device, Path(scratch))


if __name__ == "__main__":
    main()
