"""Draws a benchmark: one bar for each setting, and one panel for each concurrency."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ovspec.bench.cases import PLAIN
from ovspec.bench.summary import Summary


def draw(summaries: Sequence[Summary], title: str, file: Path) -> None:
    sizes = sorted({summary.concurrency for summary in summaries})
    figure = Figure(figsize=(9, 0.5 + 0.9 * len(sizes) + 0.3 * len(summaries)), layout="constrained")
    figure.suptitle(title, parse_math=False, fontsize=11)
    for size, axes in zip(sizes, figure.subplots(len(sizes), squeeze=False)[:, 0], strict=True):
        shown = [summary for summary in summaries if summary.concurrency == size][::-1]
        labels = [s.setting if s.is_peer else f"ovspec {s.setting}" for s in shown]
        colours = ["#a8a8a8" if s.is_peer else "#8fb8de" if s.setting == PLAIN else "#1f6fb2" for s in shown]
        ranges = [s.speed_up_interval or (s.speed_up, s.speed_up) for s in shown]
        spreads = [[abs(s.speed_up - ends[side]) for s, ends in zip(shown, ranges, strict=True)] for side in (0, 1)]
        bars = axes.barh(labels, [s.speed_up for s in shown], xerr=spreads, color=colours)
        axes.bar_label(
            bars, [f"{s.speed_up:.2f}x, {s.tokens_per_s:.0f} tokens/s" for s in shown], padding=4, fontsize=9
        )
        axes.axvline(1, color="black", linewidth=0.6, zorder=0)
        axes.set_xlim(0, 1.3 * max(high for _, high in ranges))
        axes.set_xlabel(f"speed against ovspec's plain decoding, {size} at once (95% interval)")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)
