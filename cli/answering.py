"""Printing an answer as it is written, and the line that sums it up."""

import json
from pathlib import Path
from typing import Any

from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.results import Result
from ovspec.pipelines.sequence import Sequence
from ovspec.pipelines.stats import pooled_tokens_per_pass
from ovspec.utils import progress

from . import terminal


def open_images(files: list[Path]) -> list[dict[str, Any]]:
    """As parts of a message. A file that is no picture is refused now, before any model is loaded."""
    from ovspec.vision.pictures import PictureFile, check_count

    check_count(len(files))
    return [{"type": "image", "image": opened.decode()} for opened in [PictureFile(file, "") for file in files]]


def follow(engine: EngineCore, sequence: Sequence, *, prints: bool = True, colours_drafts: bool = False) -> Result:
    """Step until the request ends. Ctrl-C cancels it, and keeps what it has written."""
    try:
        with terminal.deferring_interrupts() as interrupted:
            if sequence.image_prompt:
                with progress.stage("Reading the images"):
                    while not (sequence.num_generated or sequence.finish_reason or interrupted.is_set()):
                        engine.step()
            while not sequence.finish_reason or (prints and sequence.chunks):
                engine.step()
                if interrupted.is_set():
                    engine.cancel(sequence)
                for chunk in sequence.take_chunks() if prints else ():
                    terminal.write(chunk.text, "green" if colours_drafts and chunk.from_draft else None)
    finally:
        engine.cancel(sequence)
        if prints:
            terminal.write("\n")
    return engine.result(sequence)


def call_lines(result: Result) -> str:
    """A line of JSON for each tool call, which the answer's text leaves out."""
    calls = ({"name": call.name, "arguments": call.arguments} for call in result.tool_calls)
    return "".join(json.dumps(call, ensure_ascii=False) + "\n" for call in calls)


def summary(results: list[Result], engine: EngineCore, seconds: float | None = None) -> str:
    """For one answer, or for several that took `seconds` together."""
    stats, tokens = [result.stats for result in results], sum(len(result.token_ids) for result in results)
    if seconds is None:
        cut = " (cut at the limit)" if results[0].finish_reason == "length" else ""
        parts = [
            f"{tokens} tokens{cut}",
            f"{stats[0].decode_tokens_per_s:.1f} tokens/s",
            f"first in {stats[0].ttft_ms:.0f} ms",
        ]
    else:
        parts = [f"{len(results)} answers", f"{tokens} tokens", f"{tokens / seconds:.1f} tokens/s in all"]
    if drafted := sum(s.drafted for s in stats):
        parts.append(f"{pooled_tokens_per_pass(stats):.2f} tokens per pass")
        parts.append(f"{sum(s.accepted for s in stats)} of {drafted} drafts accepted")
    if predicted := sum(s.accepted_prediction_tokens + s.rejected_prediction_tokens for s in stats):
        parts.append(f"{sum(s.accepted_prediction_tokens for s in stats)} of {predicted} predicted tokens used")
    return f"[{', '.join(parts)}; {engine.description}]"
