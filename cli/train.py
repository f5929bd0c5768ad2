"""`ovspec train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import terminal
from .options import integers


def train(
    model: Annotated[str, Argument(help="The target: a bundle, an export, or a Hugging Face id or folder.")],
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="Where the head goes.")],
    minutes: Annotated[float | None, Option(metavar="N", help="Half writes data, half trains. Default: 60.")] = None,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="Your own prompts, as JSON Lines.")] = None,
    from_head: Annotated[str | None, Option("--from", metavar="HEAD", help="Continue this head.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in DIR.")] = False,
    learning_rate: Annotated[float | None, Option(metavar="R", help="Default: 3e-3, or 3e-4 with --from.")] = None,
    disk_gb: Annotated[float | None, Option(metavar="N", help="The most that features may take. Default: 20.")] = None,
    hidden_layers: Annotated[str | None, Option(metavar="2,15,27", help="Tap the inputs of these layers.")] = None,
    draft_vocab_size: Annotated[int | None, Option(metavar="N", help="How many tokens the head can draft.")] = None,
) -> None:
    """Train an Eagle3 head for a model. It needs no dataset and no GPU."""
    from ovspec.training.run import train as train_head

    try:
        with terminal.progress_bar() as update:
            folder = train_head(
                model,
                output,
                resume=resume,
                on_progress=update,
                minutes=minutes,
                prompts=prompts,
                from_head=from_head,
                learning_rate=learning_rate,
                disk_gb=disk_gb,
                hidden_layers=None if hidden_layers is None else integers(hidden_layers, "--hidden-layers", "2,15,27"),
                draft_vocab_size=draft_vocab_size,
            )
    except KeyboardInterrupt:
        terminal.note("Stopped. Run the same command with --resume to go on.")
        raise
    terminal.write(f"{folder}\n")
    terminal.note(f'Use it: ovspec convert "{model}" --eagle3 "{folder}"')
