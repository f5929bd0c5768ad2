"""`ovspec cache`."""

from typing import Annotated

from typer import Argument, Typer

from ovspec.bundles import cache, staging
from ovspec.utils.files import format_size

from . import terminal

app = Typer(help="List or remove converted models.", no_args_is_help=True)


@app.command("list")
def list_entries() -> None:
    """List the converted models. `drafts` were found for them; `compiled` is packed weights, blobs and timings."""
    from ovspec.bundles.bundle import read_draft_check

    staging.sweep()
    entries = cache.entries()
    for entry in entries:
        draft = read_draft_check(entry.path)
        about = f"  {draft.source}, {draft.tokens_per_pass:.2f} tokens per pass" if draft else ""
        terminal.write(f"{entry.name:<60} {format_size(entry.size):>8}{about}\n")
    terminal.note(
        f"{format_size(sum(e.size for e in entries))} in {cache.root()}" if entries else f"{cache.root()} is empty."
    )


@app.command()
def remove(name: Annotated[str, Argument(help="A name from `ovspec cache list`.")]) -> None:
    """Remove one entry, with the packed weights and compiled blobs that only it uses."""
    entry = cache.remove(name)
    staging.sweep()
    terminal.note(f"Removed {entry.name}, which frees {format_size(entry.size)}.")
