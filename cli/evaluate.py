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
        print(json.dumps(evaluation.figures | {"reference": evaluation.reference, "partings": partings}))
    else:
        _print(evaluation)


def _print(evaluation: "Evaluation") -> None:
    figures = evaluation.figures
    terminal.write(
        f"Against {evaluation.reference}, on {figures['tokens']} tokens:\n"
        f"  Mean KL divergence  {figures['kl_divergence']:.4f}\n"
        f"  Top-1 agreement     {figures['top1_agreement']:.1%}\n"
        f"  Perplexity          {figures['perplexity']:.3f} (the reference's: {figures['reference_perplexity']:.3f})\n"
    )
    for parting in evaluation.partings:
        before = " ".join(parting.before.split())
        terminal.write(terminal.harmless(f"\nThey part at token {parting.agreed_tokens + 1}, after: ...{before}\n"))
        table = Table(expand=True)
        table.add_column("Reference", ratio=1, overflow="fold")
        table.add_column("Model", ratio=1, overflow="fold")
        table.add_row(Text(terminal.harmless(parting.reference)), Text(terminal.harmless(parting.model)))
        terminal.output.print(table)
