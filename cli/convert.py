"""`ovspec convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ovspec.errors import InputError

from . import terminal
from .options import integers


def convert(
    model: Annotated[str, Argument(help="A Hugging Face id or folder, a GGUF file, an adapter or an export.")],
    head: Annotated[
        str | None, Argument(help="With --eagle3 or --dflash: the head's id or folder. Default: the catalog's.")
    ] = None,
    eagle3: Annotated[bool, Option("--eagle3", help="Add an Eagle3 head.")] = False,
    dflash: Annotated[bool, Option("--dflash", help="Add a DFlash draft.")] = False,
    mtp: Annotated[bool, Option("--mtp", help="Add the MTP head that the model's own checkpoint has.")] = False,
    draft_model: Annotated[str | None, Option(metavar="MODEL", help="Add a small model that drafts.")] = None,
    lora: Annotated[str | None, Option(metavar="ADAPTER", help="Merge a PEFT adapter into the weights.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="DIR", help="Default: the cache.")] = None,
    weight_format: Annotated[str | None, Option(metavar="FORMAT", help="fp32, fp16, int8 (default) or int4.")] = None,
    sym: Annotated[bool, Option("--sym", help="Symmetric integer weights.")] = False,
    group_size: Annotated[int | None, Option(metavar="N", help="int4 weights for each scale; -1 is a row.")] = None,
    ratio: Annotated[float | None, Option(metavar="R", help="The share in int4; the rest is int8.")] = None,
    awq: Annotated[bool, Option("--awq", help="int4: activation-aware scaling.")] = False,
    scale_estimation: Annotated[bool, Option("--scale-estimation", help="int4: fit the scales to data.")] = False,
    dataset: Annotated[Path | None, Option(metavar="FILE", help="Your own text, for those two to fit to.")] = None,
    device: Annotated[str, Option("-d", "--device", metavar="DEVICE", help="NPU picks symmetric int4.")] = "CPU",
    hidden_layers: Annotated[str | None, Option(metavar="2,15,27", help="Tap the inputs of these layers.")] = None,
    rope_theta: Annotated[float | None, Option(metavar="BASE", help="Override the head's rope base.")] = None,
    head_embedding: Annotated[str | None, Option(metavar="target|own", help="Whose embedding the head reads.")] = None,
    force: Annotated[bool, Option("--force", help="Replace an existing bundle.")] = False,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the target's own code.")] = False,
) -> None:
    """Convert a model, with its head or draft model, into a bundle."""
    if head and not (eagle3 or dflash):
        raise InputError(
            f"{head} follows the model. If it is a head, add --eagle3 or --dflash; if a small model, --draft-model."
        )
    from ovspec.conversion.convert import convert as convert_model

    folder = convert_model(
        model,
        output,
        eagle3=eagle3 and (head or True),
        dflash=dflash and (head or True),
        mtp=mtp,
        draft_model=draft_model,
        lora=lora,
        weight_format=weight_format,
        sym=sym,
        group_size=group_size,
        ratio=ratio,
        awq=awq,
        scale_estimation=scale_estimation,
        dataset=dataset,
        device=device,
        hidden_layers=None if hidden_layers is None else integers(hidden_layers, "--hidden-layers", "2,15,27"),
        rope_theta=rope_theta,
        head_embedding=head_embedding,
        force=force,
        trust_remote_code=trust_remote_code,
    )
    terminal.write(f"{folder}\n")
    where = "" if device.upper() == "CPU" else f" --device {device}"
    terminal.note(f'Try it: ovspec generate -m "{folder if output else folder.name}"{where} "Why is the sky blue?"')
