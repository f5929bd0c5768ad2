"""What `-m MODEL` means: a bundle or export to open, or something to convert once into the cache."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovspec.bundles import cache, catalog
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.manifest import MANIFEST
from ovspec.bundles.sources import Source
from ovspec.conversion.draft_search import with_found_draft
from ovspec.conversion.options import ConvertOptions
from ovspec.conversion.settings import Conversion
from ovspec.conversion.tokenizer_files import has_tokenizer_files
from ovspec.errors import InputError
from ovspec.pipelines.options import RunOptions
from ovspec.transforms.reading import read_stored_weights
from ovspec.utils import progress
from ovspec.utils.extras import require_converter
from ovspec.utils.files import PathLike
from ovspec.utils.validation import check_type


def locate(
    model: PathLike | None, run: RunOptions, *, with_head: bool = True, explains: bool = False
) -> Path | Conversion:
    """A folder that is ready to run, or the conversion that would make one. This touches no network."""
    check_type("model", model, str | os.PathLike, "a folder or a name")
    if model is not None:
        folder = cache.model_named(model) or Path(model).expanduser()
        if str(model).strip() and Bundle.is_runnable(folder):
            if run.lora:
                raise InputError(f"{model} is converted already. Give --lora with the original model.")
            is_bare_export = not (folder / MANIFEST).is_file()
            return (is_bare_export and cache.preferred(Source.find(folder).identity)) or folder
    name = catalog.starter().name if model is None else model
    pair = None if Path(name).is_dir() else catalog.find(str(name))

    def planned(**head: Any) -> Conversion:
        options = ConvertOptions(weight_format=run.weight_format, device=run.convert_device, lora=run.lora, **head)
        return replace(Conversion.plan(pair.target if pair else name, options), run=run)

    conversion = planned()
    if pair and with_head and pair.kind != "mtp":
        paired = planned(**{pair.kind: True})
        conversion = paired if _asks_for_head(str(name), pair, run) or paired.cached() else conversion
    if model is not None and (preferred := cache.preferred(conversion.origin.identity)):
        if not (obstacle := _obstacle(Bundle.open(preferred), run, pair)):
            return preferred
        if explains:
            progress.log.warning("Your bundle %s is not used, nor any draft in it, since %s.", preferred.name, obstacle)
    return conversion.cached() or conversion


def _asks_for_head(name: str, pair: catalog.Pair, run: RunOptions) -> bool:
    """Otherwise `auto` looks for it later, when a failed download does no harm."""
    if pair.head == catalog.STARTER_HEAD or run.drafter == pair.kind:
        return True
    return run.drafter == "auto" and name.lower() != pair.target.lower()


def _obstacle(bundle: Bundle, run: RunOptions, pair: catalog.Pair | None) -> str | None:
    """Why the bundle that the user converted last cannot serve this run."""
    if pair and pair.kind == "dflash" and bundle.draft_kind != pair.kind:
        return f"{pair.name} asks for DFlash"
    stored = weight_format(bundle)
    if run.weight_format not in (None, stored):
        return f"its weights are {stored}, and --weight-format asks for {run.weight_format}"
    may_be_asymmetric = stored not in ("fp32", "fp16", "int8") and not bundle.manifest.sym
    if may_be_asymmetric and run.device.startswith("NPU") and read_stored_weights(bundle.target).asymmetric_int4:
        return "the NPU cannot run its asymmetric int4 weights (convert it again with --device NPU)"
    return None


def open_model(model: PathLike | None, run: RunOptions, *, with_head: bool = True) -> Bundle:
    found = locate(model, run, with_head=with_head, explains=True)
    if isinstance(found, Conversion):
        require_converter()
        from ovspec.conversion.convert import convert_into_cache

        found = convert_into_cache(found)
    elif model is not None and found.parent == cache.models() and found.name != Path(model).name:
        progress.log.info("Using %s from the cache", found.name)
    bundle = Bundle.open(found)
    if run.weight_format and run.weight_format != (stored := weight_format(bundle)):
        raise InputError(
            f"{found} is converted already, with {stored} weights. Leave --weight-format out, or give the original."
        )
    wants_draft = with_head and bundle.draft is None and run.drafter == "auto" and run.draft_tokens != 0
    return with_found_draft(bundle, run) if wants_draft else bundle


def small_files(model: PathLike | None, run: RunOptions) -> Path:
    """A folder with the model's config and tokenizer, without converting it."""
    found = locate(model, run)
    if isinstance(found, Path):
        return Bundle.open(found).target
    require_converter()
    origin = found.origin.with_its_base()
    if origin.lora and has_tokenizer_files(origin.lora.small_files()):  # only the bundle has them merged
        return open_model(model, run, with_head=False).target
    return origin.source.small_files()


def weight_format(bundle: Bundle) -> str:
    return bundle.manifest.weight_format or read_stored_weights(bundle.target).name
