"""The learning curve and the model card that go beside a trained head."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

CURVE = "learning-curve.png"


def draw_curve(curve: Sequence[Mapping[str, Any]], file: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    by_depth, per_pass = figure.subplots(1, 2)
    minutes = [point["minutes"] for point in curve]
    for depth in range(len(curve[-1]["by_depth"])):
        by_depth.plot(minutes, [point["by_depth"][depth] for point in curve], marker=".", label=f"draft {depth + 1}")
    by_depth.set(xlabel="minutes of training", title="Held-out acceptance", ylim=(0, 1))
    by_depth.legend(frameon=False)
    per_pass.plot(minutes, [point["tokens_per_pass"] for point in curve], marker=".", color="black")
    per_pass.set(xlabel="minutes of training", title="Tokens per pass, with 3 drafts")
    figure.savefig(file, dpi=110)


def write_card(
    folder: Path, target: str, taps: Sequence[int], facts: Mapping[str, Any], last: Mapping[str, Any]
) -> None:
    card = f"""\
---
tags: [eagle3, speculative-decoding, ovspec]
---

# Eagle3 head for {target}

Made by `ovspec train`. It drafts for {target} alone, and reads the inputs of its layers {", ".join(map(str, taps))}.
The licence of that model may apply to it, since its `lm_head` starts from that model's.

    ovspec convert {target} --eagle3 THIS_FOLDER

## Training

- Data: {facts["conversations"]:,} conversations ({facts["tokens"]:,} tokens)
  that the target wrote, from {facts["prompts"]}.
- {last["minutes"]:.0f} minutes of training on {facts["device"]}, starting from {facts["start"]}.

## Held-out results

On {facts["held_out"]} greedy conversations of the same kind, with 3 drafts:
**{last["tokens_per_pass"]:.2f} tokens per pass**.
Acceptance by depth is {", ".join(f"{share:.2f}" for share in last["by_depth"])}. Other text will usually give less;
`ovspec bench` measures yours.

![Learning curve]({CURVE})
"""
    (folder / "README.md").write_text(card, encoding="utf-8")
