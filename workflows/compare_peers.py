"""Race ovspec against openvino-genai and llama.cpp, and print the tables of docs/performance.md.

    python workflows/compare_peers.py --prompts PROMPTS.jsonl [--llama-server FILE --gguf FILE [--gguf-draft FILE]]

It needs the `genai` extra, and llama.cpp's server compiled for this CPU. Every ratio is from runs that took turns.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
from http_peers import OUR_SERVER, llama_cpp_modes, our_server, servers

from ovspec.bench.benchmark import BenchPrompt, Workload, make_batches, run_benchmark
from ovspec.bench.cases import PLAIN, Case
from ovspec.bench.genai import PLAIN_SETTINGS, GenAICase, complete_exports, open_pipeline, write_peer_head
from ovspec.bench.loading import load_cases
from ovspec.bench.summary import summarise
from ovspec.bundles.bundle import Bundle
from ovspec.conversion.resolve import open_model
from ovspec.pipelines.options import RunOptions
from ovspec.sampling.options import DecodingOptions
from ovspec.text.prompt_file import built_in_prompts, read_prompts
from ovspec.text.prompts import encode_prompt

PARTS = ("decoding", "servers", "first-token", "batch", "start-up")
_AUTO = "auto"
_NEW_TOKENS = 128
_BATCH = 16
_PROMPT_LENGTHS = (30, 300, 2000, 7000)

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
                raise SystemExit("A case failed to start.")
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


def print_speeds(cases: Sequence[Case], workload: Workload, bundle: Bundle, baseline: str = _AUTO) -> None:
    runs = [run for batch in run_benchmark(cases, workload, 0, 0, bundle.tokenizer) for run in batch]
    print("| Setting | Tokens/s | ovspec against it (95%) | Tokens per pass | Texts as ovspec's |")
    print("|---|---|---|---|---|")
    if baseline == OUR_SERVER:  # a server's text has no end token, so it compares only with other servers'
        runs = [run for run in runs if run.label != PLAIN]
    summaries = summarise(runs, baseline)
    for summary in summaries:
        name = summary.setting if summary.is_peer else f"ovspec {summary.setting}"
        ratio = f"{1 / summary.speed_up:.2f}x"
        if summary.speed_up_interval:
            low, high = summary.speed_up_interval
            ratio += f" ({1 / high:.2f}-{1 / low:.2f})"
        per_pass = f"{summary.tokens_per_pass:.2f}" if summary.tokens_per_pass else ""
        same = f"{summary.identical_runs} of {summary.runs}"
        print(f"| {name} | {summary.tokens_per_s:.1f} | {ratio} | {per_pass} | {same} |")
    if baseline != _AUTO:
        return
    ours = next(summary for summary in summarise(runs) if summary.setting == _AUTO)
    print("\nAgainst plain:", ", ".join(f"{name} {gain:.2f}x" for name, gain in ours.speed_up_by_category.items()))
    print("A step:", ", ".join(f"{name} {share:.0%}" for name, share in ours.time_split.items()), end="\n\n")


def print_first_tokens(
    cases: Sequence[Case], prompts: Sequence[BenchPrompt], lengths: Sequence[int], rounds: int
) -> None:
    text = [token for prompt in prompts for token in prompt.tokens] * max(lengths)
    times: dict[tuple[str, int], list[float]] = {}
    for length in lengths:
        for case in [*cases] * rounds:
            timing = case.run([text[:length]], 1, True)
            times.setdefault((case.label, length), []).append(timing.arrivals[0][0])
    print(f"| First token, ms | {' | '.join(map(str, lengths))} |\n|{'---|' * (len(lengths) + 1)}")
    for case in cases:
        medians = (1000 * statistics.median(times[case.label, length]) for length in lengths)
        print(f"| {case.label} | {' | '.join(f'{median:.0f}' for median in medians)} |")
    print()


def print_start_up(bundle: Bundle, device: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        draft = bundle.draft or ""
        if bundle.draft_kind == "eagle3":
            draft = write_peer_head(bundle, Path(scratch), right_taps=False)
        sides = {"ovspec": (_OURS, ""), "genai, plain": (_THEIRS, ""), "genai, with the draft": (_THEIRS, draft)}
        runs = [
            [start_up(program, bundle.target.parent, folder, device) for program, folder in sides.values()]
            for _ in range(1 + rounds)
        ][1:]
    print("| | Warm start to first token, s | Peak memory, MiB |\n|---|---|---|")
    for index, name in enumerate(sides):
        seconds, memory = (statistics.median(run[index][figure] for run in runs) for figure in (0, 1))
        print(f"| {name} | {seconds:.2f} | {memory:.0f} |")


def encode_prompts(bundle: Bundle, file: str | None, every: int) -> list[BenchPrompt]:
    prompts = []
    for index, entry in enumerate((read_prompts(file) if file else built_in_prompts())[::every]):
        tokens = encode_prompt(
            entry.prompt, DecodingOptions(**entry.options), bundle.tokenizer, bundle.config.vocab_size
        )
        prompts.append(BenchPrompt(index, tokens, entry.category, 0.0))
    return prompts


def plain_genai(bundle: Bundle, device: str, skip: str) -> list[Case]:
    """With each of its settings, since the best for decoding need not be the best for a prompt."""
    complete_exports(bundle)
    choices = {f"genai plain ({name})": chosen for name, chosen in {"defaults": {}, **PLAIN_SETTINGS}.items()}
    return [
        GenAICase(label, open_pipeline(bundle.target, device, None, **chosen), bundle.tokenizer.eos_ids, {})
        for label, chosen in choices.items()
        if not re.search(skip, label)
    ]


def race(bundle: Bundle, options: RunOptions, args: argparse.Namespace) -> None:
    prompts = encode_prompts(bundle, args.prompts, args.every)
    workload = Workload(make_batches(prompts, 1, [1]), _NEW_TOKENS, ignore_eos=False, chat_template=True)
    tunes_genai = not args.no_genai and bool({"decoding", "batch"} & set(args.parts))
    cases, setup = load_cases(bundle, options, [_AUTO], workload, against_genai=tunes_genai)
    cases = [case for case in cases if not re.search(args.skip, case.label)]
    plain, ours, *_ = cases
    print(f"{setup.model}, {setup.precision}, on {setup.hardware}\n")

    def llama_cpp(longest_prompt: int, wanted: str = "") -> dict[str, list[object]]:
        if not args.gguf:
            return {}
        modes = llama_cpp_modes(args.llama_server, args.gguf, args.gguf_draft, bundle, longest_prompt, args.flash_attn)
        return {label: line for label, line in modes.items() if wanted in label and not re.search(args.skip, label)}

    if "decoding" in args.parts:
        print_speeds(cases, workload, bundle)
    if "servers" in args.parts and args.gguf:
        commands = {OUR_SERVER: our_server(bundle, args.device)} | llama_cpp(max(len(one.tokens) for one in prompts))
        with servers(commands, bundle.tokenizer) as started:
            print_speeds([plain, *started], workload, bundle, baseline=OUR_SERVER)
    if "first-token" in args.parts:  # drafts cannot bring it sooner
        plain_peers = [] if args.no_genai else plain_genai(bundle, args.device, args.skip)
        with servers(llama_cpp(max(args.lengths), "plain"), bundle.tokenizer) as started:
            print_first_tokens([ours, *plain_peers, *started], prompts, args.lengths, args.rounds)
    if "batch" in args.parts:  # without the peer's SDPA back end, which pads a batch and is not continuous
        batches = Workload(make_batches(prompts, 1, [_BATCH]), _NEW_TOKENS, ignore_eos=False, chat_template=True)
        print_speeds([case for case in cases if "SDPA" not in case.label], batches, bundle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", help="a bundle or a model to convert; default: the starter pair")
    parser.add_argument("-d", "--device", default="CPU")
    parser.add_argument("--prompts", help="default: the built-in set")
    parser.add_argument("--every", type=int, default=1, help="take every Nth prompt")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's program")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--gguf-draft", type=Path, help="and the same head or draft model")
    parser.add_argument("--flash-attn", choices=("on", "off"), default="off", help="for llama.cpp with drafts")
    parser.add_argument("--no-genai", action="store_true", help="finding its best settings takes minutes")
    parser.add_argument("--skip", default="(?!)", help="a regex for peer settings to leave out, to save time")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--lengths", type=int, nargs="+", default=_PROMPT_LENGTHS, help="of prompts, for first tokens")
    parser.add_argument("--rounds", type=int, default=5, help="for first tokens and start-up")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf) or (args.gguf_draft and not args.gguf):
        parser.error("llama.cpp needs both --llama-server and --gguf")
    options = RunOptions.parse({"device": args.device})
    bundle = open_model(args.model, options)
    if set(args.parts) - {"start-up"}:
        race(bundle, options, args)
    if "start-up" in args.parts:
        print_start_up(bundle, args.device, args.rounds)


if __name__ == "__main__":
    main()
