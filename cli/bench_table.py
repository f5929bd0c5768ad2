"""A benchmark's result in the terminal."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from ovspec.bench.benchmark import Run
from ovspec.bench.cases import PLAIN
from ovspec.bench.llm_bench import Setup
from ovspec.bench.summary import Summary, recommend, summarise

from . import terminal


def show(runs: Sequence[Run], setup: Setup, plot: Path | None) -> None:
    summaries = summarise(runs)
    title = f"{setup.model}, {setup.precision}, on {setup.device}: {setup.hardware}"
    terminal.write(f"{title}\n")
    for size in sorted({summary.concurrency for summary in summaries}):
        _show_tables([summary for summary in summaries if summary.concurrency == size], size)
    for line in _remarks(summaries, runs, setup):
        terminal.write(f"{line}\n")
    if plot:
        from ovspec.bench.plot import draw

        draw(summaries, title, plot)


def _print(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(columns):
        table.add_column(terminal.harmless(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(terminal.harmless, row))
    if not terminal.output.is_terminal:
        terminal.output.width = 160
    terminal.output.print(table)


def _show_tables(summaries: Sequence[Summary], size: int) -> None:
    def speed(s: Summary) -> list[str]:
        spread = "{:.2f}-{:.2f}".format(*s.speed_up_interval) if s.speed_up_interval else "too few runs"
        gain = ["", "", ""] if s.setting == PLAIN else [f"{s.speed_up:.2f}x", spread, s.verdict]
        per_pass = "" if s.is_peer else f"{s.tokens_per_pass:.2f}"
        return [s.setting, f"{s.tokens_per_s:.1f}", *gain, per_pass, f"{s.identical_runs}/{s.runs}"]

    def detail(s: Summary) -> list[str]:
        split = "/".join(f"{100 * share:.0f}" for share in s.time_split.values())
        accepted = " ".join(f"{100 * share:.0f}" for share in s.acceptance_by_depth[:5])
        return [s.setting, accepted, split, _spread(s.first_token_ms), _spread(s.inter_token_ms)]

    title = "Decode speed, one request" if size == 1 else f"Throughput with prefill, {size} requests at once"
    columns = ["Setting", "Tokens/s", "Speed-up", "95% range", "", "Tokens per pass", "Same text"]
    _print(title, columns, [speed(s) for s in summaries])
    columns = [
        "Setting",
        "Accepted by depth, %",
        "Draft/verify/host, %",
        "First token ms p50/90/99",
        "Between tokens ms",
    ]
    _print("", columns, [detail(s) for s in summaries])
    others = [s for s in summaries if s.setting != PLAIN]
    if categories := list(others[0].speed_up_by_category):
        rows = [[name, *(_by_category(s, name) for s in others)] for name in categories]
        _print("Speed-up (tokens per pass) by category", ["Category", *(s.setting for s in others)], rows)


def _spread(milliseconds: Mapping[str, float]) -> str:
    return "/".join(f"{value:.0f}" for name, value in milliseconds.items() if name != "mean")


def _by_category(summary: Summary, name: str) -> str:
    per_pass = "" if summary.is_peer else f" ({summary.tokens_per_pass_by_category[name]:.2f})"
    return f"{summary.speed_up_by_category[name]:.2f}x{per_pass}"


def _remarks(summaries: Sequence[Summary], runs: Sequence[Run], setup: Setup) -> list[str]:
    lines = [f"Peak memory: {setup.peak_rss_mib:.0f} MiB. Load time: {setup.load_seconds:.1f} s."]
    for summary in summaries:
        if found := summary.first_difference:
            lines.append(
                f"With {summary.setting}, the text first differed at token {found.position} "
                f"of prompt {found.prompt_index}: id {found.found} for {found.expected}, "
                f"a logit gap of {found.logit_gap:.3f}."
            )
    if not any(summary.first_difference for summary in summaries):
        lines.append("Every ovspec setting gave text identical to plain decoding's.")
    if not setup.chat_template:
        lines.append("The prompts ran without their chat template, which lowers acceptance. Add --apply_chat_template.")
    if not any(run.iteration for run in runs):
        lines.append("These figures are from iteration 0 alone. -n 3 gives steadier ones.")
    for size, best in recommend(summaries).items():
        if best is None:
            lines.append(f"Recommended for {size} at once: more prompts or a larger -n, since these runs cannot tell.")
            continue
        flags = {PLAIN: "--drafter none", "no drafter": "--drafter none", "schedule": "this --draft-schedule"}
        advice = flags.get(best.setting, f"--draft-tokens {best.setting.split()[0]}")
        lines.append(f"Recommended for {size} at once: {advice} ({best.speed_up:.2f}x).")
    return lines
