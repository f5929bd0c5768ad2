"""Reports with llm_bench's names and meanings. What ovspec adds comes after them, under names of its own."""

import csv
import hashlib
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ovspec.bench.benchmark import Run
from ovspec.bench.memory import Memory
from ovspec.bench.summary import measured, recommend, summarise
from ovspec.utils.files import replacing, write_json

# CSV column: the JSON field that holds the same figure.
_MEASURES = {
    "input_size": "input_size",
    "infer_count": "infer_count",
    "generation_time(s)": "generation_time",
    "output_size": "output_size",
    "latency(ms)": "latency",
    "1st_latency(ms)": "first_latency",
    "2nd_avg_latency(ms)": "second_avg_latency",
    "1st_infer_latency(ms)": "first_infer_latency",
    "2nd_infer_avg_latency(ms)": "second_infer_avg_latency",
    "tokenization_time": "tokenization_time",
    "detokenization_time": "detokenization_time",
}
_PEAKS = ("max_rss_mem", "max_sys_mem", "max_increase_rss_mem", "max_increase_sys_mem")
COLUMNS = [
    *("iteration", "model", "framework", "device", "pretrain_time(s)", "initial_sys_mem(MiB)", "initial_rss_mem(MiB)"),
    *(f"compile_{name}(MiB)" for name in _PEAKS),
    *list(_MEASURES)[:7],
    "precision",
    *(f"{name}(MiB)" for name in _PEAKS),
    *("prompt_idx", "chat_idx", "1st_infer_latency(ms)", "2nd_infer_avg_latency(ms)", "num_beams", "batch_size"),
    *("tokenization_time", "detokenization_time", "result_md5", "start", "end"),
]
_LEGEND = (
    "input_size and output_size: tokens, over the whole batch",
    "infer_count: the limit on new tokens for each sequence",
    "latency: the generation time over one sequence's new tokens",
    "1st_latency: the time to the first token; 2nd_avg_latency: the mean time for each later one",
    "1st_infer_latency and 2nd_infer_avg_latency: the part of those that was spent inside OpenVINO",
    "iteration 0 is the warm-up, which avg and mini and median leave out",
)


@dataclass(frozen=True)
class Setup:
    model: str
    framework: str
    device: str
    precision: str
    setting: str  # the one whose runs fill llm_bench's rows
    new_tokens: int
    load_seconds: float
    load_memory: Memory
    peak_rss_mib: float  # of the benchmarked model alone, before anything else was loaded
    hardware: str
    chat_template: bool


def _peaks(memory: Memory) -> dict[str, float]:
    values = memory.rss, memory.system, memory.rss - memory.initial_rss, memory.system - memory.initial_system
    return dict(zip(_PEAKS, values, strict=True))


def _load_memory(setup: Setup) -> dict[str, float]:
    memory = setup.load_memory
    initial = {"initial_sys_mem(MiB)": memory.initial_system, "initial_rss_mem(MiB)": memory.initial_rss}
    return initial | {f"compile_{name}(MiB)": value for name, value in _peaks(memory).items()}


def _result(run: Run, setup: Setup) -> dict[str, Any]:
    timing, size = run.timing, len(run.prompts)
    output_size, times = sum(map(len, timing.tokens)), timing.arrivals[0]
    second = 1000 * (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else None
    return {
        "iteration": run.iteration,
        "input_size": sum(len(prompt.tokens) for prompt in run.prompts),
        "infer_count": setup.new_tokens,
        "generation_time": timing.seconds,
        "output_size": output_size,
        "latency": 1000 * timing.seconds * size / output_size,
        "first_latency": 1000 * times[0],
        "second_avg_latency": second,
        "first_infer_latency": 1000 * (timing.first_infer or 0),
        "second_infer_avg_latency": second and 1000 * (timing.later_infer or 0) / (len(times) - 1),
        "tokenization_time": sum(prompt.tokenization_ms for prompt in run.prompts),
        "detokenization_time": run.detokenization_ms,
        "second_token_throughput": second and size * 1000 / second,
        "prompt_idx": run.prompts[0].index,
        "chat_idx": "",
        "batch_size": size,
        "result_md5": [hashlib.md5(text.encode("utf-8"), usedforsecurity=False).hexdigest() for text in run.texts],
        "start": run.start,
        "end": run.end,
    } | _peaks(run.memory)


def _fold(results: Sequence[Mapping[str, Any]], name: str, fold: Callable[[list[float]], float]) -> float | None:
    values = [result[name] for result in results if result[name] is not None]
    return fold(values) if values else None


def write_json_report(file: Path, runs: Sequence[Run], setup: Setup) -> None:
    own = [run for run in runs if run.label == setup.setting]
    counted = [_result(run, setup) for run in measured(own)]
    averaged = [name for name in _MEASURES.values() if not name.endswith(("_size", "_count"))] + [
        "second_token_throughput"
    ]
    summaries = summarise(runs)
    metadata = {name: getattr(setup, name) for name in ("model", "framework", "device", "precision")}
    report = {
        "metadata": metadata | {"num_beams": 1, "batch_size": len(own[0].prompts)},
        "perfdata": {
            "compile_time": setup.load_seconds,
            "results": [_result(run, setup) for run in own],
            "results_averaged": {name: _fold(counted, name, statistics.fmean) for name in averaged},
        }
        | _load_memory(setup),
        "ovspec": {name: getattr(setup, name) for name in ("setting", "hardware", "chat_template", "peak_rss_mib")}
        | {
            "summaries": [asdict(summary) | {"verdict": summary.verdict} for summary in summaries],
            "recommended": {str(size): best and best.setting for size, best in recommend(summaries).items()},
        },
    }
    write_json(file, report)


def write_csv_report(file: Path, runs: Sequence[Run], setup: Setup) -> None:
    results = [_result(run, setup) for run in runs if run.label == setup.setting]
    shared = {name: getattr(setup, name) for name in ("model", "framework", "device", "precision")} | {"num_beams": 1}
    rows: list[dict[str, Any]] = []
    by_prompt = defaultdict(list)
    for result in results:
        peaks = {f"{name}(MiB)": result[name] for name in _PEAKS}
        rows.append(shared | result | peaks | {column: result[name] for column, name in _MEASURES.items()})
        if result["iteration"]:
            by_prompt[result["prompt_idx"], result["batch_size"]].append(result)
    rows[0] |= {"pretrain_time(s)": setup.load_seconds} | _load_memory(setup)
    folds: dict[str, Any] = {"avg": statistics.fmean, "mini": min, "median": statistics.median}
    for (index, size), group in by_prompt.items():
        for label, fold in folds.items():
            figures = {column: _fold(group, name, fold) for column, name in _MEASURES.items()}
            rows.append(shared | figures | {"iteration": label, "prompt_idx": index, "batch_size": size})
    with replacing(file) as scratch, scratch.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, COLUMNS, extrasaction="ignore")
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
        writer.writerows([{}, *({"iteration": line} for line in _LEGEND)])


def _cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return "NA" if value is None else round(value, 5) if isinstance(value, float) else value


def write_texts(folder: Path, run: Run, setup: Setup) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = re.sub(r"[^\w.-]", "_", setup.model)
    for row, (prompt, text) in enumerate(zip(run.prompts, run.texts, strict=True)):
        batch = f"_bs{len(run.prompts)}_{row}" if len(run.prompts) > 1 else ""
        (folder / f"{model}_p{prompt.index}{batch}_iter{run.iteration}_output.txt").write_text(text, encoding="utf-8")
