"""`ovspec train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ovspec.training.settings import TrainOptions

from . import terminal
from .options import Keywords, flags_of, with_hidden_layers, with_options


@with_options(options=flags_of(TrainOptions))
def train(
    options: Keywords,
    model: Annotated[str, Argument(help="The target: a bundle, an export, or a Hugging Face id or folder.")],
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="Where the head goes.")],
    from_head: Annotated[str | None, Option("--from", metavar="HEAD", help="Continue this head.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in DIR.")] = False,
) -> None:
    """Train an Eagle3 head for a model. It needs no dataset and no GPU."""
    from ovspec.training.run import train as train_head

    options = with_hidden_layers(options)
    try:
        with terminal.progress_bar() as update:
            folder = train_head(model, output, resume=resume, on_progress=update, from_head=from_head, **options)
    except KeyboardInterrupt:
        terminal.note("Stopped. Run the same command with --resume to go on.")
        raise
    terminal.write(f"{folder}\n")
    terminal.note(f'Use it: ovspec convert "{model}" --eagle3 "{folder}"')
