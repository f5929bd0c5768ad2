"""`ovspec eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from rich.text import Text
from typer import Option

from ovspec.pipelines.options import RunOptions
from ovspec.text.prompt_file import evaluation_prompts, read_prompts

from . import terminal
from .options import MODEL_ARGUMENT, RUN, Keywords, run_keywords, with_options

if TYPE_CHECKING:
    from ovspec.evaluation.run import Evaluation

_ROUTE_OPTIONS = ("device", "emulate_npu", "kernels", "ov_config")
_TAKEN = {"model", "threads", "weight_format", "lora", *_ROUTE_OPTIONS}


@with_options(without=RUN.keys() - _TAKEN, run=RUN)
def evaluate(
    run: Keywords,
    model_argument: MODEL_ARGUMENT = None,
    reference: Annotated[str | None, Option(metavar="MODEL", help="Default: the model's original.")] = None,
    prompt_file: Annotated[
        Path | None, Option(metavar="FILE", help="JSON Lines of prompts or conversations, or plain text.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure how far a model is from its original. With --device, that includes the device's own rounding."""
    entries = read_prompts(prompt_file) if prompt_file else evaluation_prompts()
    model, run = run_keywords(run, model_argument)

    from ovspec.evaluation.run import evaluate as evaluate_model

    measures_weights_alone = not run.keys() & set(_ROUTE_OPTIONS)
    options = RunOptions.parse(run | {"drafter": "none", "exact": measures_weights_alone})
    with terminal.progress_bar() as on_progress:
        evaluation = evaluate_model(model, reference, entries, options, on_progress)
    if as_json:
        partings = [asdict(parting) for parting in evaluation.partings]
        details = {"intervals": evaluation.intervals, "reference": evaluation.reference, "partings": partings}
        print(json.dumps(evaluation.figures | details))
    else:
        _print(evaluation)


def _print(evaluation: "Evaluation") -> None:
    figures = evaluation.figures

    def shown(name: str, style: str) -> str:
        ends = evaluation.intervals[name]
        return f"{figures[name]:{style}}" + (f" ({ends[0]:{style}} to {ends[1]:{style}})" if ends else "")

    has_intervals = any(evaluation.intervals.values())
    intervals = "with 95% intervals" if has_intervals else "which are too few passages for intervals"
    terminal.write(
        f"Against {terminal.harmless(evaluation.reference)}, on {figures['tokens']} tokens, {intervals}:\n"
        f"  Mean KL divergence  {shown('kl_divergence', '.4f')}\n"
        f"  Top-1 agreement     {shown('top1_agreement', '.1%')}\n"
        f"  Perplexity          {shown('perplexity', '.3f')}; the reference's: {shown('reference_perplexity', '.3f')}\n"
        f"  Bits per weight     {figures['bits_per_weight']:.2f}; "
        f"the reference's: {figures['reference_bits_per_weight']:.2f}\n"
    )
    for parting in evaluation.partings:
        before = " ".join(parting.before.split())
        terminal.write(terminal.harmless(f"\nThey part at token {parting.agreed_tokens + 1}, after: ...{before}\n"))
        table = Table(expand=True)
        table.add_column("Reference", ratio=1, overflow="fold")
        table.add_column("Model", ratio=1, overflow="fold")
        table.add_row(Text(terminal.harmless(parting.reference)), Text(terminal.harmless(parting.model)))
        terminal.output.print(table)
