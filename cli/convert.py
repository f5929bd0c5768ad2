"""`ovspec convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ovspec.bundles.manifest import PUBLISHED_HEADS
from ovspec.conversion.options import ConvertOptions
from ovspec.errors import InputError

from . import terminal
from .options import Keywords, flags_of, with_hidden_layers, with_options


@with_options(options=flags_of(ConvertOptions))
def convert(
    options: Keywords,
    model: Annotated[str, Argument(help="A Hugging Face id or folder, a GGUF file, an adapter or an export.")],
    head: Annotated[
        str | None, Argument(help="After its flag: the head's id, folder or GGUF file. Default: the catalog's.")
    ] = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="DIR", help="Default: the cache.")] = None,
) -> None:
    """Convert a model, with its head or draft model, into a bundle."""
    head_kinds = options.keys() & set(PUBLISHED_HEADS)
    if head and not head_kinds:
        raise InputError(
            f"{head} follows the model. If it is a head, add --eagle3 or --dflash; if a small model, --draft-model."
        )
    from ovspec.conversion.convert import convert as convert_model

    folder = convert_model(model, output, **with_hidden_layers(options) | dict.fromkeys(head_kinds, head or True))
    device = options.get("device", "CPU")
    terminal.write(f"{folder}\n")
    where = "" if device.upper() == "CPU" else f" --device {device}"
    terminal.note(f'Try it: ovspec generate -m "{folder if output else folder.name}"{where} "Why is the sky blue?"')
