"""`ovspec inspect`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ovspec import __version__
from ovspec.bundles import cache, catalog
from ovspec.pipelines.options import RunOptions
from ovspec.utils.files import folder_size, format_size, read_optional_json

from . import terminal


def inspect(
    model: Annotated[str | None, Argument(help="A bundle, export or converted model to describe.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the devices and the catalog, or what a bundle holds."""
    facts = _machine() if model is None else _model(model)
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    pairs = facts.pop("catalog", None)
    for name, value in _flattened(facts):
        terminal.write(f"{name + ':':<30} {format_size(value) if name.endswith('bytes') else value}\n")
    if pairs:
        terminal.write("\nCatalog\n")
        for pair in pairs:  # not a table, whose cells would break the names that users copy
            terminal.write(f"{pair['name']}{'' if pair['tested'] else ' (untested)'}\n")
            terminal.write(f"  target: {pair['target']}\n  head:   {pair['head']}\n")


def _machine() -> dict[str, Any]:
    import openvino as ov

    from ovspec.backends.devices import available_devices
    from ovspec.backends.kernels.backend import describe_default_route

    return {
        "ovspec": __version__,
        "openvino": ov.get_version(),
        "cache": str(cache.root()),
        "devices": available_devices(),
        "cpu_route": describe_default_route(None),
        "catalog": [asdict(pair) for pair in catalog.pairs()],
    }


def _model(model: str) -> dict[str, Any]:
    from ovspec.backends.kernels.backend import describe_default_route
    from ovspec.bundles.bundle import Bundle
    from ovspec.bundles.manifest import MANIFEST
    from ovspec.conversion.resolve import locate, weight_format

    found = locate(model, RunOptions())
    if not isinstance(found, Path):
        return {"source": found.target.name, "head": found.draft and found.draft.name, "converted": False}
    bundle = Bundle.open(found)
    config = bundle.config
    sizes = {"layers": config.layers, "hidden_size": config.hidden_size, "vocab_size": config.vocab_size}
    recorded = read_optional_json(found / MANIFEST)
    return {"path": str(found), **recorded, "weight_format": weight_format(bundle)} | {
        "target": {"type": config.model_type, **sizes, "max_context": config.max_context},
        "target_bytes": folder_size(bundle.target),
        "draft_bytes": folder_size(bundle.draft) if bundle.draft else 0,
        "cpu_route": describe_default_route(bundle),
    }


def _flattened(facts: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in facts.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value
