"""Makes the MTP head that optimum-intel exported beside a target into the bundle's draft."""

import gc
from pathlib import Path

from ovspec.bundles.config import ModelConfig
from ovspec.bundles.layout import GRAPH, MTP_GRAPH, is_exported, mtp_graph
from ovspec.bundles.sources import Source
from ovspec.errors import ModelError
from ovspec.transforms.reading import read_graph
from ovspec.transforms.weight_format import stored_weights


def check_has_mtp(source: Source) -> None:
    """As far as its small files show."""
    folder = source.small_files()
    if not ((folder / MTP_GRAPH).is_file() if is_exported(folder) else ModelConfig(folder).lists_mtp_head):
        raise no_mtp_head(source)


def no_mtp_head(source: Source) -> ModelError:
    return ModelError(
        f"{source.name} has no MTP head. Qwen3.5's original checkpoints have one, which fine-tunes and bundles drop. "
        "Convert such an original, or leave --mtp out."
    )


def move_mtp(target: Path, output: Path, weight_format: str) -> None:
    from ovspec.conversion.export.tracing import save_head

    file = target / MTP_GRAPH
    if stored_weights(read_graph(file)).name.startswith("int"):
        output.mkdir()
        for suffix in (".xml", ".bin"):
            file.with_suffix(suffix).rename((output / GRAPH).with_suffix(suffix))
        return
    save_head(read_graph(file), output, weight_format)
    drop_mtp(target)


def drop_mtp(target: Path) -> None:
    if file := mtp_graph(target):
        gc.collect()  # Windows cannot delete a file that is still mapped
        file.unlink()
        file.with_suffix(".bin").unlink()
